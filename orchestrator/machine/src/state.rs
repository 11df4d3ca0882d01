//! The fold of a session's log, and the five questions that a driver asks of it.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    Agent, CloseReason, Environment, Event, SessionClosed, SessionCreated, StopReason, Usage,
};

use crate::context::Context;
use crate::hooks::Hooks;
use crate::mcp::Listings;
use crate::sandbox::Sandbox;
use crate::tools::Catalog;
use crate::turn::Turn;
use crate::{Command, Conversation, Effect, EffectId, Input, Outcome, Rejection, Time};
use crate::{calls, hooks, inbox, limits, mcp, model, sandbox, turn};

/// Events that have no sequence or time yet.
pub type Events = Vec<Kind>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// The id that the store minted: never reused, unlike the name that clients see.
    pub(crate) id: String,
    pub(crate) head: i64,
    pub(crate) created: SessionCreated,
    pub(crate) agent: Agent,
    pub(crate) environment: Environment,
    pub(crate) create_time: Time,
    pub(crate) active_time: Time,
    pub(crate) closed: Option<CloseReason>,
    pub(crate) conversation: Conversation,
    pub(crate) context: Context,
    pub(crate) turn: Option<Turn>,
    pub(crate) turns: i32,
    pub(crate) last_stop_reason: StopReason,
    pub(crate) usage: Usage,
    pub(crate) sandbox: Sandbox,
    pub(crate) hooks: Hooks,
    pub(crate) mcp: Listings,
}

impl State {
    /// The state before the first event.
    pub fn new(id: impl Into<String>) -> Self {
        Self { id: id.into(), ..Self::default() }
    }

    pub fn apply(&mut self, event: &Event) {
        self.head = event.sequence;
        let Some(kind) = &event.kind else { return };
        let time = Time::from(event.time.unwrap_or_default());
        let id = EffectId(event.sequence);
        match kind {
            Kind::SessionCreated(created) => {
                self.created = created.clone();
                self.agent = self.created.agent.take().unwrap_or_default();
                self.environment = self.created.environment.take().unwrap_or_default();
                (self.create_time, self.active_time) = (time, time);
            }
            Kind::SessionClosed(closed) => self.closed = Some(closed.reason()),
            Kind::TurnStarted(started) => {
                self.turns = started.turn;
                let message = self.conversation.queued(&started.request_id);
                self.turn = message.map(|message| Turn::new(started.turn, message, time));
                self.active_time = time;
            }
            Kind::TurnEnded(result) => {
                self.turn = None;
                self.last_stop_reason = result.stop_reason();
                self.active_time = time;
            }
            Kind::SandboxRequested(_)
            | Kind::WorkspaceChanged(_)
            | Kind::ApprovalRequested(_)
            | Kind::ToolCallDeferred(_) => self.active_time = time,
            _ => {}
        }
        model::add_usage(&mut self.usage, kind);
        self.mcp.apply(kind, id, || self.sandbox.boot());
        if let Some(mut turn) = self.turn.take() {
            if matches!(kind, Kind::TurnStarted(_) | Kind::McpListingFinished(_)) {
                turn.catalog = Catalog::new(self, &turn.options);
            }
            turn.apply(kind, id, time, self.sandbox.location());
            self.turn = Some(turn);
        }
        hooks::apply(self, event, kind);
        self.context.apply(kind, id);
        self.sandbox.apply(kind, id, self.turns);
        self.conversation.apply(event);
    }

    pub fn admit(&self, input: Input) -> Result<Events, Rejection> {
        match input {
            Input::Command(command) => self.obey(command),
            Input::Outcome(id, outcome) if self.pending().contains_key(&id) => {
                Ok(self.settle(id, outcome))
            }
            Input::Outcome(..) => Err(Rejection::Late),
            Input::Resumed => Ok(model::abandon(self)),
            Input::Panicked => Ok(turn::abort(self)),
        }
    }

    /// The next thing to do at the head of the log. Empty when the session can only wait.
    pub fn decide(&self, now: Time) -> Events {
        let advance = || match &self.turn {
            Some(turn) => turn::advance(self, turn, now).filter(|events| !events.is_empty()),
            None => inbox::start_turn(self),
        };
        let next = inbox::screen(self).or_else(|| hooks::notify_observers(self)).or_else(advance);
        next.or_else(|| sandbox::tend(self, now)).unwrap_or_default()
    }

    /// The effects that are started and not settled.
    pub fn pending(&self) -> BTreeMap<EffectId, Effect> {
        model::pending(self)
            .into_iter()
            .chain(calls::pending(self))
            .chain(sandbox::pending(self))
            .chain(hooks::pending(self))
            .chain(mcp::pending(self))
            .collect()
    }

    /// When `decide` will have something to say without further input.
    pub fn wake_at(&self) -> Option<Time> {
        let turn =
            self.turn.as_ref().filter(|turn| turn.stopping.is_none() && !turn.is_waiting())?;
        limits::deadline(self, turn).into_iter().chain(turn::retry_at(self, turn)).min()
    }

    /// Numbers and applies `events`, and adds them to `batch`.
    pub fn record(&mut self, events: Events, now: Time, batch: &mut Vec<Event>) {
        for kind in events {
            let event = Event { sequence: self.head + 1, time: Some(now.into()), kind: Some(kind) };
            self.apply(&event);
            batch.push(event);
        }
    }

    /// Records decisions until there is none, or `may` refuses one.
    pub fn run(&mut self, now: Time, batch: &mut Vec<Event>, may: impl Fn(&Kind) -> bool) {
        loop {
            let events = self.decide(now);
            if events.is_empty() || !events.iter().all(&may) {
                return;
            }
            self.record(events, now, batch);
        }
    }

    pub fn head(&self) -> i64 {
        self.head
    }

    /// What the session was created with, less its agent and environment.
    pub fn created(&self) -> &SessionCreated {
        &self.created
    }

    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    /// A name for something that the next event starts in a sandbox. The time keeps it unique even
    /// when a database restored from a backup uses a sequence again.
    pub(crate) fn mint(&self, now: Time) -> String {
        format!("{}-{}-{:x}", self.id, self.head + 1, now.0)
    }

    fn obey(&self, command: Command) -> Result<Events, Rejection> {
        let idle_since = |micros| !self.is_busy() && self.active_time <= Time(micros);
        let close = |reason: CloseReason| {
            vec![Kind::SessionClosed(SessionClosed { reason: reason.into() })]
        };
        match command {
            Command::Archive(_) | Command::Expire(_) if self.closed.is_some() => Ok(Vec::new()),
            Command::Send(_) | Command::OpenWorkspace(_) | Command::ChangeWorkspace(_)
                if self.closed.is_some() =>
            {
                Err(Rejection::Closed)
            }
            Command::Send(send) => Ok(inbox::receive(self, send)),
            Command::Withdraw(withdraw) => inbox::withdraw(self, &withdraw.request_id),
            Command::Interrupt(interrupt) => Ok(turn::interrupt(self, interrupt.turn)),
            Command::CancelCall(cancel) => calls::cancel(self, &cancel.call_id),
            Command::SubmitResult(result) => calls::submit_result(self, result),
            Command::ResolveApproval(answer) => calls::resolve_approval(self, answer),
            Command::Archive(_) if !self.has_turns_to_run() => Ok(close(CloseReason::Archived)),
            Command::Expire(idle) if idle_since(idle.micros) && !self.has_turns_to_run() => {
                Ok(close(CloseReason::IdleTtl))
            }
            Command::Park(idle) if idle_since(idle.micros) => Ok(self.sandbox.park()),
            Command::Archive(_) | Command::Expire(_) | Command::Park(_) => Err(Rejection::Busy),
            Command::Move(from) => Ok(self.sandbox.leave(&from.node)),
            Command::OpenWorkspace(_) => Ok(self.sandbox.open()),
            Command::ChangeWorkspace(change) => self.sandbox.changed(&change.sandbox_id),
        }
    }

    fn settle(&self, id: EffectId, outcome: Outcome) -> Events {
        match outcome {
            Outcome::Replied(reply) => model::replied(self, id, reply),
            Outcome::ModelFailed(failure) => model::failed(self, id, failure),
            Outcome::ToolEnded { end, fault } => calls::ended(self, id, end, fault),
            Outcome::CellStopped { confirmed } => calls::cell_stopped(confirmed),
            Outcome::McpListed(result) => mcp::listed(self, id, result),
            Outcome::HookAnswered(answer) => hooks::answered(id, answer),
            Outcome::Placed(placed) => vec![Kind::SandboxPlaced(placed)],
            Outcome::Started { boot_id } => sandbox::started(boot_id),
            Outcome::NotStarted(fault) => sandbox::not_started(self, fault),
            Outcome::Parked { confirmed } => sandbox::parked(confirmed),
            Outcome::Checkpointed { error } => self.sandbox.files.finish_checkpoint(error),
        }
    }
}
