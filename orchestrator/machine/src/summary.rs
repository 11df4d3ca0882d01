//! What the store and the API keep of a session beside its log.

use berth_api::v1::{CloseReason, Session, SessionState};

use crate::State;
use crate::model::Step;

impl State {
    pub fn summary(&self) -> Session {
        let state = match self.closed {
            Some(CloseReason::Expired) => SessionState::Expired,
            Some(CloseReason::Archived | CloseReason::Unspecified) => SessionState::Archived,
            None if self.is_waiting() => SessionState::Waiting,
            None if self.has_turns_to_run() => SessionState::Running,
            None => SessionState::Idle,
        };
        Session {
            session_id: self.created.session_id.clone(),
            title: self.created.title.clone(),
            labels: self.created.labels.clone(),
            state: state.into(),
            agent_id: self.agent.agent_id.clone(),
            agent_version: self.agent.version,
            environment_id: self.environment.environment_id.clone(),
            turns: self.turns,
            usage: Some(self.usage),
            last_stop_reason: self.last_stop_reason.into(),
            last_sequence: self.head,
            sandbox: self.sandbox.summary(),
            create_time: Some(self.create_time.into()),
            active_time: Some(self.active_time.into()),
            policy: Some(self.created.policy.clone())
                .filter(|name| !name.is_empty())
                .unwrap_or("default".into()),
            pending_actions: crate::calls::pending_actions(self),
            parent_session_id: self
                .created
                .parent
                .as_ref()
                .map(|parent| parent.session_id.clone())
                .unwrap_or_default(),
            user_id: self.created.user_id.clone(),
            correlation_id: self.created.correlation_id.clone(),
        }
    }

    /// Whether the session needs a driver even with an empty inbox.
    pub fn is_busy(&self) -> bool {
        // What is due for a sandbox that sub-agents are using waits for them too.
        let has_work =
            (self.has_turns_to_run() && !self.is_waiting()) || self.sandbox.is_settling();
        (has_work && !self.awaits_threads())
            || crate::sandbox::wake_at(self).is_some()
            || self.hooks.is_busy()
            || self.background().next().is_some()
            || crate::side::retries(self).next().is_some()
    }

    /// Whether the turn has nothing to do until a sub-agent reports. Each has a time limit within
    /// the turn's own, so the turn needs no alarm.
    pub(crate) fn awaits_threads(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| {
            turn.threads.running().next().is_some()
                && (turn.stopping.is_some()
                    || turn.step == Step::Answered && turn.calls.is_empty()
                    || turn.calls.are_stalled(&turn.catalog))
                && self.pending().is_empty()
        })
    }

    /// Whether no turn and no sub-agent can go on without a client.
    pub(crate) fn is_at_rest(&self) -> bool {
        match &self.turn {
            Some(turn) => turn.is_waiting() && !turn.threads.are_working(),
            None => !self.has_turns_to_run(),
        }
    }

    fn is_waiting(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.is_waiting())
    }

    /// The number of the turn in flight.
    pub fn running_turn(&self) -> Option<i32> {
        self.turn.as_ref().map(|turn| turn.number)
    }

    /// The request id and trace context of the message that began the turn in flight.
    pub fn origin(&self) -> Option<(&str, &str)> {
        self.turn.as_ref().map(|turn| (turn.request_id.as_str(), turn.traceparent.as_str()))
    }

    /// Whether it is a sub-agent that works in its parent's sandbox.
    pub fn shares_sandbox(&self) -> bool {
        self.sandbox.is_borrowed()
    }

    pub fn agent_id(&self) -> &str {
        &self.agent.agent_id
    }

    pub(crate) fn has_turns_to_run(&self) -> bool {
        self.turn.is_some() || self.conversation.queue().next().is_some()
    }
}
