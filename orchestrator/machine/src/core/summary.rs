//! A session's status: what the store keeps beside the log, and whether it needs a driver.

use berth_api::v1::{CloseReason, ModelWait, Session, SessionState};

use super::model::Step;
use super::{State, calls, side_calls, workspace};

impl State {
    pub fn summary(&self) -> Session {
        let state = match self.session.closed {
            Some(CloseReason::Expired) => SessionState::Expired,
            Some(CloseReason::Archived | CloseReason::Unspecified) => SessionState::Archived,
            None if self.is_waiting() => SessionState::Waiting,
            None if self.has_turns_to_run() => SessionState::Running,
            None => SessionState::Idle,
        };
        let own = &self.session;
        let update_time = own.active_time.max(own.update_time);
        let in_turn = self.turn.as_ref().map(|turn| turn.clock.worked()).unwrap_or_default();
        let mut session = Session {
            session_id: self.created.session_id.clone(),
            title: self.created.title.clone(),
            labels: self.created.labels.clone(),
            state: state.into(),
            agent_id: self.agent.agent_id.clone(),
            agent_version: self.agent.version,
            environment_id: self.environment.environment_id.clone(),
            turns: self.lineage.turns,
            usage: Some(self.session.usage),
            last_stop_reason: self.lineage.last_stop_reason.into(),
            last_sequence: self.head,
            sandbox: self.workspace.summary(),
            create_time: Some(self.session.create_time.into()),
            active_time: Some(self.session.active_time.into()),
            pending_actions: calls::pending_actions(self),
            model_wait: self.model_wait(),
            schedule_id: self.created.schedule_id.clone(),
            schedule_run_id: self.created.schedule_run_id.clone(),
            user_id: self.created.user_id.clone(),
            correlation_id: self.created.correlation_id.clone(),
            update_time: Some(own.close_time.unwrap_or(update_time).into()),
            close_time: own.close_time.map(Into::into),
            running_time: own.worked.saturating_add(in_turn).try_into().ok(),
            agent_sequence: self.lineage.agent_sequence,
            ..Default::default()
        };
        for feature in self.features() {
            feature.describe(self, &mut session);
        }
        session
    }

    fn model_wait(&self) -> Option<ModelWait> {
        match &self.turn {
            Some(turn) if turn.stopping.is_none() => turn.attempts.wait(&turn.model.name),
            _ => None,
        }
        .or_else(|| side_calls::wait(self))
    }

    /// Whether the session needs a driver even with an empty inbox.
    pub fn is_busy(&self) -> bool {
        // Work on a sandbox that other sessions are using waits for them too.
        let has_work =
            (self.has_turns_to_run() && !self.is_waiting()) || self.workspace.is_settling();
        (has_work && !self.awaits_delegates())
            || workspace::wake_at(self).is_some()
            || self.activity().needs_driver
            || self.session.side_calls.are_in_flight()
            || side_calls::retries(self).next().is_some()
    }

    /// Whether the turn has nothing to do until another session reports. That session's time limit
    /// lies within the turn's own, so the turn needs no timer.
    pub(super) fn awaits_delegates(&self) -> bool {
        let Some(turn) = &self.turn else { return false };
        let is_blocked = turn.stopping.is_some()
            || (turn.step == Step::Answered && turn.calls.is_empty())
            || turn.calls.are_stalled();
        is_blocked && self.activity().has_delegates && self.pending().is_empty()
    }

    /// Whether neither the session nor any that works for it can go on without a client.
    pub(super) fn is_at_rest(&self) -> bool {
        match &self.turn {
            Some(turn) => turn.is_waiting(self) && !self.activity().has_working_delegates,
            None => !self.has_turns_to_run(),
        }
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.is_waiting(self))
    }

    /// The number of the running turn.
    pub fn running_turn(&self) -> Option<i32> {
        self.turn.as_ref().map(|turn| turn.number)
    }

    /// The request id and trace context of the message that began the running turn.
    pub fn origin(&self) -> Option<(&str, &str)> {
        self.turn.as_ref().map(|turn| (turn.request_id.as_str(), turn.traceparent.as_str()))
    }

    /// Whether it works in another session's sandbox.
    pub fn shares_sandbox(&self) -> bool {
        self.workspace.is_borrowed()
    }

    pub fn agent_id(&self) -> &str {
        &self.agent.agent_id
    }

    pub(super) fn has_turns_to_run(&self) -> bool {
        self.turn.is_some() || !self.session.queue.is_empty()
    }
}
