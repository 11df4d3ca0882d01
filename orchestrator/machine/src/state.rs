//! The fold of a session's log, and the five questions that a driver asks of it.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    Agent, CheckpointPurpose, CloseReason, Environment, Event, ModelSettings, SessionClosed,
    SessionCreated, StopReason, Usage,
};

use crate::compaction::{self, Compaction};
use crate::context::Context;
use crate::context::sources::{self, Sources};
use crate::deliveries::{self, Deliveries};
use crate::frame::{self, Frame};
use crate::goal::{self, Pursuit};
use crate::guards::inbound;
use crate::hooks::Hooks;
use crate::mcp::Listings;
use crate::outcome::{baseline, copy};
use crate::sandbox::{Sandbox, checkpoints, holds};
use crate::side::{self, SideCalls};
use crate::threads::child::{self, Child};
use crate::threads::mail::{self, Outbox};
use crate::turn::Turn;
use crate::{Command, Conversation, Effect, EffectId, Input, Outcome, Rejection, Time};
use crate::{calls, hooks, inbox, limits, mcp, model, sandbox, settings, turn, usage};
use crate::{held, history, learning, memory, skills, threads};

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
    pub(crate) sealing: calls::sealed::Sealing,
    pub(crate) mcp: Listings,
    /// The last turn's model, with any change since.
    pub(crate) last_model: ModelSettings,
    /// What clients have changed of the agent's model.
    pub(crate) chosen_model: ModelSettings,
    pub(crate) sources: Sources,
    pub(crate) side_calls: SideCalls,
    pub(crate) compaction: Compaction,
    pub(crate) pursuit: Pursuit,
    pub(crate) frame: Frame,
    pub(crate) deliveries: Deliveries,
    pub(crate) skills: skills::Loaded,
    pub(crate) threads_started: i32,
    pub(crate) outbox: Outbox,
    pub(crate) child: Child,
    pub(crate) baseline: baseline::Baseline,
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
        frame::apply(self, kind);
        skills::apply(self, kind);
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
                self.last_model = self.turn.take().map(|turn| turn.own_model).unwrap_or_default();
                self.last_stop_reason = result.stop_reason();
                self.active_time = time;
            }
            Kind::ModelChanged(changed) => {
                let change = changed.model.clone().unwrap_or_default();
                self.last_model = settings::overlay(change.clone(), self.last_model.clone());
                self.chosen_model = settings::overlay(change, self.chosen_model.clone());
            }
            Kind::ThreadStarted(started) => self.threads_started = started.thread,
            // What the source had in flight, had spent or had ended stays with the source.
            Kind::SessionForked(_) => {
                (self.closed, self.usage, self.hooks, self.outbox) = Default::default();
                (self.side_calls, self.compaction) = Default::default();
                (self.create_time, self.active_time) = (time, time);
            }
            Kind::SandboxRequested(_)
            | Kind::WorkspaceChanged(_)
            | Kind::WorkspaceReleased(_)
            | Kind::SessionRewound(_)
            | Kind::ThreadWaiting(_)
            | Kind::ApprovalRequested(_)
            | Kind::ToolCallDeferred(_) => self.active_time = time,
            _ => {}
        }
        usage::add(&mut self.usage, kind);
        self.mcp.apply(kind, id, || self.sandbox.boot());
        self.pursuit.apply(kind);
        if let Some(mut turn) = self.turn.take() {
            turn.apply(self, kind, id, time);
            self.turn = Some(turn);
        }
        hooks::apply(self, event, kind);
        calls::sealed::apply(self, kind);
        mail::apply(self, kind, id);
        deliveries::apply(self, kind, id);
        self.child.apply(kind);
        baseline::apply(self, kind, id);
        self.sources.apply(kind);
        self.side_calls.apply(kind, id, time);
        self.compaction.apply(kind);
        self.sandbox.apply(kind, id, time, self.turns);
        self.conversation.apply(event);
        self.context.apply(kind, id, self.conversation.tokens());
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
            None => compaction::tend(self).or_else(|| inbox::start_turn(self)),
        };
        let next = inbox::screen(self).or_else(|| hooks::notify_observers(self)).or_else(advance);
        next.or_else(|| side::retry(self, now))
            .or_else(|| learning::give_up(self))
            .or_else(|| sandbox::tend(self, now))
            .or_else(|| child::tend(self))
            .unwrap_or_default()
    }

    /// The effects that are started and not settled.
    pub fn pending(&self) -> BTreeMap<EffectId, Effect> {
        model::pending(self)
            .into_iter()
            .chain(calls::pending(self))
            .chain(sandbox::pending(self))
            .chain(hooks::pending(self))
            .chain(mcp::pending(self))
            .chain(memory::pending(self))
            .chain(copy::pending(self))
            .chain(self.background())
            .collect()
    }

    /// The effects that go on whether or not a turn is running.
    pub(crate) fn background(&self) -> impl Iterator<Item = (EffectId, Effect)> {
        side::pending(self)
            .chain(mail::pending(self))
            .chain(deliveries::pending(self))
            .chain(learning::pending(self))
    }

    /// When `decide` will have something to say without further input.
    pub fn wake_at(&self) -> Option<Time> {
        let working =
            |turn: &&Turn| turn.stopping.is_none() && !turn.is_waiting() && !self.awaits_threads();
        let of_turn = self
            .turn
            .iter()
            .filter(working)
            .flat_map(|turn| [limits::deadline(self, turn), turn::retry_at(self, turn)]);
        let retries = side::retries(self).map(|(_, time)| time);
        of_turn.flatten().chain(retries).chain(sandbox::wake_at(self)).min()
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

    /// The running turn's model, or else the last one's.
    pub(crate) fn model(&self) -> &ModelSettings {
        self.turn.as_ref().map_or(&self.last_model, |turn| &turn.model)
    }

    /// The user's messages in the running turn.
    pub(crate) fn requests(&self) -> impl Iterator<Item = &std::sync::Arc<berth_api::v1::Message>> {
        self.turn.iter().flat_map(|turn| self.conversation.requests(turn.number))
    }

    /// The text that began the running turn.
    pub(crate) fn request(&self) -> String {
        self.requests().next().map(|message| crate::text_of(&message.content)).unwrap_or_default()
    }

    /// A name for something that the next event starts in a sandbox. The time keeps it unique even
    /// when a database restored from a backup uses a sequence again.
    pub(crate) fn mint(&self, now: Time) -> String {
        format!("{}-{}-{:x}", self.id, self.head + 1, now.0)
    }

    fn obey(&self, command: Command) -> Result<Events, Rejection> {
        let idle_since =
            |micros| !self.is_busy() && self.is_at_rest() && self.active_time <= Time(micros);
        let close = |reason: CloseReason| {
            self.sandbox.check_releasable()?;
            Ok(vec![Kind::SessionClosed(SessionClosed { reason: reason.into() })])
        };
        match command {
            Command::Archive(_) | Command::Expire(_) if self.closed.is_some() => Ok(Vec::new()),
            Command::Send(_)
            | Command::OpenWorkspace(_)
            | Command::HoldWorkspace(_)
            | Command::ChangeWorkspace(_)
            | Command::SetContext(_)
            | Command::SetModel(_)
            | Command::Compact(_)
            | Command::ChangeGoal(_)
            | Command::Rewind(_)
                if self.closed.is_some() =>
            {
                Err(Rejection::Closed)
            }
            _ if child::refuses(self, &command) => Err(Rejection::Thread),
            Command::Send(send) => Ok(inbox::receive(self, send)),
            Command::Withdraw(withdraw) => inbox::withdraw(self, &withdraw.request_id),
            Command::Interrupt(interrupt) if self.turn.is_none() && interrupt.turn == 0 => {
                Ok(inbox::withdraw_first(self))
            }
            Command::Interrupt(interrupt) => Ok(turn::interrupt(self, interrupt.turn)),
            Command::CancelCall(cancel) => calls::cancel(self, &cancel.call_id),
            Command::SubmitResult(result) => calls::submit_result(self, result),
            Command::ResolveApproval(answer) => calls::resolve_approval(self, answer),
            Command::Archive(_) if !self.has_turns_to_run() => close(CloseReason::Archived),
            // The files come first, and a later sweep asks again.
            Command::Expire(_) if self.sandbox.files.have_failed() => {
                checkpoints::save(self, CheckpointPurpose::Unspecified)
            }
            Command::Expire(idle) if idle_since(idle.micros) && !self.has_turns_to_run() => {
                close(CloseReason::Expired)
            }
            Command::Park(idle) if idle_since(idle.micros) => Ok(checkpoints::save_and_park(self)),
            Command::Archive(_) | Command::Expire(_) | Command::Park(_) => Err(Rejection::Busy),
            Command::Move(from) => Ok(self.sandbox.leave(&from.node)),
            Command::Save(request) => checkpoints::save(self, request.purpose()),
            Command::OpenWorkspace(open) => {
                Ok(open.hold.map(holds::hold).into_iter().chain(self.sandbox.open()).collect())
            }
            Command::HoldWorkspace(hold) => Ok(vec![holds::hold(hold)]),
            Command::ReleaseWorkspace(release) => Ok(self.sandbox.holds.release(&release.hold_id)),
            Command::ChangeWorkspace(change) => holds::changed(self, change),
            Command::SetContext(set) => sources::set(self, set),
            Command::SetModel(changed) => Ok(vec![Kind::ModelChanged(*changed)]),
            Command::Compact(request) => Ok(vec![Kind::CompactionRequested(request)]),
            Command::ChangeGoal(change) => goal::change(self, change),
            Command::Rewind(rewound) => history::rewind(self, *rewound),
            Command::Report(report) => Ok(threads::reported(self, *report)),
        }
    }

    pub(crate) fn settle(&self, id: EffectId, mut outcome: Outcome) -> Events {
        held::screen(self, id, &mut outcome);
        match outcome {
            _ if copy::has(self, id) => copy::settle(self, outcome),
            _ if self.side_calls.has(id) => side::settle(self, id, outcome),
            Outcome::Replied(reply) => model::replied(self, id, reply),
            Outcome::ModelFailed(failure) => model::failed(self, id, failure),
            Outcome::ToolEnded { end, fault } => {
                calls::ended(self, id, end, fault.map(|fault| self.sandbox.judge(fault)))
            }
            Outcome::CellStopped { confirmed } => calls::cell_stopped(confirmed),
            Outcome::McpListed(result) => mcp::listed(self, id, result),
            Outcome::HookAnswered(answer) => hooks::answered(id, answer),
            Outcome::Placed(placed) => vec![Kind::SandboxPlaced(placed)],
            Outcome::Started { boot_id } => sandbox::started(boot_id),
            Outcome::NotStarted(fault) => sandbox::not_started(self, self.sandbox.judge(fault)),
            Outcome::Parked { confirmed, lost_paths } => sandbox::parked(confirmed, lost_paths),
            Outcome::Checkpointed(result) => checkpoints::finished(self, result),
            Outcome::Delivered { error } => deliveries::delivered(error),
            Outcome::Posted(result) => mail::posted(self, id, result),
            // Only the copy's effects end so.
            Outcome::Inspected(_) => Vec::new(),
            Outcome::Recalled { diagnostics, mut profile, mut memories } => {
                inbound::screen_recalled(&self.agent.input_guardrails, &mut profile, &mut memories);
                memory::recalled(self, diagnostics, &profile, &memories)
            }
            Outcome::Remembered(result) => memory::remembered(self, result),
            Outcome::SkillProposed(result) => learning::proposed(result),
        }
    }
}
