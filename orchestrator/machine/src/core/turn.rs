//! One turn: call the model, run its tools and repeat, then finish what is in flight and report.
//!
//! [`advance`] is the loop, and reads from top to bottom. A turn stops in two stages: `TurnStopping`
//! fixes the reason, and `TurnEnded` follows once every call has its result.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    JobState, MessageReceived, ModelChangeReason, ModelFailure, ModelSettings, StopReason,
    ToolCallFinished, ToolCallRequeued, ToolCallStarted, ToolOutcome, TurnOptions, TurnResult,
    TurnStopping, Usage,
};

use super::answer::{self, Answer};
use super::calls::{self, Calls};
use super::derived::{Cached, Derived};
use super::fallback::{self, Fallback};
use super::feature::consult;
use super::model::{self, Step};
use super::retry::Attempts;
use super::time::Stopwatch;
use super::tools::Catalog;
use super::workspace::{Workspace, checkpoints};
use super::{Boundary, Entry, Events, State, Time, context, inbox, limits, settings, text_of};
use crate::usage;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    pub number: i32,
    pub request_id: String,
    pub traceparent: String,
    pub options: TurnOptions,
    /// Values that depend only on the options and the session's configuration.
    pub compiled: Derived,
    /// The model of the current step.
    pub model: ModelSettings,
    /// The model of the next step, unless a fallback or another author has taken over.
    pub own_model: ModelSettings,
    pub(super) fallback: Option<Fallback>,
    /// The current step's failed model calls.
    pub(super) attempts: Attempts,
    /// Who writes the replies, if not the session's agent.
    pub(super) author: Option<String>,
    /// Whether the model, system prompt and tools are certainly those of the last request.
    pub(super) context_is_current: bool,
    catalog: Cached<Catalog>,
    start_time: Time,
    pub clock: Stopwatch,
    pub step: Step,
    pub calls: Calls,
    /// Set once the turn's end is decided. It then starts nothing new.
    pub stopping: Option<TurnStopping>,
    pub steps: i32,
    pub tool_calls: i32,
    /// Consecutive replies in which every tool call was cut off.
    pub(super) garbled_replies: u32,
    /// Requests since the last reply that did not fit the context window.
    pub(super) overflows: u32,
    pub usage: Usage,
    pub answer: Answer,
    /// Notices that hold for the whole turn, and so are repeated beside a summary.
    pub standing_notices: Vec<String>,
    /// How many notices each topic has added.
    notices: BTreeMap<String, i32>,
    unconfirmed_cancel: Option<Cancelled>,
    unsaved_files: Option<checkpoints::Shortfall>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Cancelled {
    Cell,
    Command,
}

impl Turn {
    pub(super) fn new(number: i32, message: &MessageReceived, start_time: Time) -> Self {
        Self {
            number,
            request_id: message.request_id.clone(),
            traceparent: message.traceparent.clone(),
            model: message.model.clone().unwrap_or_default(),
            own_model: message.model.clone().unwrap_or_default(),
            options: message.options.clone().unwrap_or_default(),
            start_time,
            ..Self::default()
        }
    }

    /// The turn's tools. Never call this while applying an event.
    pub fn catalog(&self, state: &State) -> &Catalog {
        self.catalog.get(|| Catalog::new(state, self))
    }

    pub(super) fn refresh_tools(&mut self) {
        self.catalog = Cached::default();
        self.context_is_current = false;
    }

    /// The model that was chosen for the current step, whether or not a fallback stands in for it.
    pub fn chosen_model(&self) -> &ModelSettings {
        if self.author.is_none() && self.fallback.is_some() { &self.own_model } else { &self.model }
    }

    /// Has another author write the next replies, with its own model.
    pub fn hand_to(&mut self, author: String, model: ModelSettings) {
        self.author = Some(author);
        self.model = model;
        self.step.reopen();
        self.refresh_tools();
    }

    /// How many notices with this topic the turn has had.
    pub fn notices(&self, topic: &str) -> i32 {
        self.notices.get(topic).copied().unwrap_or(0)
    }

    /// Whether the turn cannot go on without a client.
    pub fn is_waiting(&self, state: &State) -> bool {
        let feature_asks = || state.features().any(|it| !it.pending_actions(state).is_empty());
        self.stopping.is_none()
            && self.calls.are_stalled()
            && (self.calls.wait_for_client() || feature_asks())
    }

    /// Whether a cell, a job or another session is in the sandbox, so that it cannot be released yet.
    pub fn holds_sandbox(&self, state: &State) -> bool {
        self.calls.live_cell().is_some()
            || calls::job::is_in_use(state, self)
            || state.activity().shares_sandbox
    }

    pub(super) fn apply(&mut self, entry: Entry, workspace: &Workspace) {
        let Entry { kind, id, time, .. } = entry;
        usage::add(&mut self.usage, kind);
        self.step.apply(entry);
        self.calls.apply(entry, workspace);
        match kind {
            Kind::TurnStopping(stopping) => self.stopping = Some(stopping.clone()),
            Kind::ModelCallStarted(_) => self.context_is_current = true,
            Kind::ModelChanged(changed) => {
                self.fallback = Fallback::after(changed, time);
                if changed.reason() == ModelChangeReason::Unspecified {
                    let change = changed.model.clone().unwrap_or_default();
                    self.own_model = settings::overlay(change, self.own_model.clone());
                    self.attempts.reconsider(&self.own_model.name);
                } else {
                    self.overflows = 0;
                }
                if !changed.error.is_empty() {
                    let (model, kind) = (&self.model.name, ModelFailure::Permanent);
                    self.attempts.record(model, kind, &changed.error, None, time);
                }
            }
            Kind::ModelCallFinished(reply) => {
                self.steps += 1;
                self.overflows = 0;
                self.attempts = Attempts::default();
                self.answer = Answer {
                    text: text_of(&reply.content),
                    is_tool_result: false,
                    sequence: id.0,
                    is_public: !reply.held,
                };
                self.garbled_replies =
                    if self.calls.are_all_cut_off() { self.garbled_replies + 1 } else { 0 };
            }
            Kind::ModelCallFailed(failed) if failed.failure() == ModelFailure::ContextOverflow => {
                self.overflows += 1
            }
            Kind::ModelCallFailed(failed) => {
                let retry = model::retry_of(failed, time);
                self.attempts.record(&self.model.name, failed.failure(), &failed.error, retry, time)
            }
            Kind::OutputReleased(released) => {
                self.answer.text = released.text.clone();
                self.answer.is_public = true;
            }
            Kind::NoticeAdded(notice) => {
                *self.notices.entry(notice.topic.clone()).or_default() += 1
            }
            Kind::CellStopped(stopped) if !stopped.confirmed => {
                self.unconfirmed_cancel = Some(Cancelled::Cell)
            }
            // With no call to see it running, this is a kill that was not confirmed.
            Kind::JobChanged(job) if job.state() == JobState::Running && job.call_id.is_empty() => {
                self.unconfirmed_cancel = Some(Cancelled::Command)
            }
            // A call that has asked for input was counted when it first started.
            Kind::ToolCallStarted(ToolCallStarted { call_id, .. })
            | Kind::ToolCallRequeued(ToolCallRequeued { call_id })
                if self.calls.get(call_id).is_some_and(|open| open.exchange.is_some()) => {}
            Kind::ToolCallStarted(_) | Kind::ToolCallDeferred(_) => self.tool_calls += 1,
            Kind::ToolCallRequeued(_) => self.tool_calls -= 1,
            Kind::ToolCallFinished(finished) => self.finish_call(finished, id.0),
            Kind::CheckpointFinished(finished) => {
                self.unsaved_files = checkpoints::Shortfall::of(finished)
            }
            _ => {}
        }
        // A call in flight is priced by the model that it went to.
        let is_between_steps = !matches!(self.step, Step::InFlight { .. });
        let next_model = self.fallback.as_ref().map_or(&self.own_model, |it| &it.model);
        if is_between_steps && self.author.is_none() && self.model != *next_model {
            self.model = next_model.clone();
            self.context_is_current = false;
        }
    }

    fn finish_call(&mut self, finished: &ToolCallFinished, sequence: i64) {
        if finished.start_sequence == 0 && !finished.parent_call_id.is_empty() {
            // A refused call counts too, or a cell could retry it forever.
            self.tool_calls += 1;
        } else if finished.outcome() == ToolOutcome::CancelUnconfirmed {
            self.unconfirmed_cancel = Some(Cancelled::Command);
        }
        if let Some(result) = &finished.result
            && finished.ends_turn
        {
            self.answer =
                Answer { text: result.text.clone(), is_tool_result: true, sequence, ..self.answer };
            self.step = Step::Answered;
        }
    }

    /// What the turn may have left undone, for its result.
    fn unconfirmed_cleanup(&self) -> Option<String> {
        if let Some(shortfall) = &self.unsaved_files {
            return Some(shortfall.to_string());
        }
        Some(match self.unconfirmed_cancel? {
            Cancelled::Cell => "a Python cell may still be running".into(),
            Cancelled::Command => "a cancelled command may still be running".into(),
        })
    }

    fn result(&self, stopping: &TurnStopping, now: Time) -> TurnResult {
        let (stop_reason, error) = match (stopping.stop_reason(), self.unconfirmed_cleanup()) {
            (reason, None) => (reason, stopping.error.clone()),
            (StopReason::Completed, Some(cleanup)) => (StopReason::CleanupUnconfirmed, cleanup),
            (reason, Some(cleanup)) => (reason, format!("{}; {cleanup}", stopping.error)),
        };
        TurnResult {
            turn: self.number,
            request_id: self.request_id.clone(),
            success: stop_reason == StopReason::Completed,
            output: if self.answer.is_public { self.answer.text.clone() } else { String::new() },
            stop_reason: stop_reason.into(),
            error,
            usage: Some(self.usage),
            execution_time: now.since(self.start_time).try_into().ok(),
            steps: self.steps,
            tool_calls: self.tool_calls,
            ..Default::default()
        }
    }
}

/// Runs the turn's clock, except while the turn waits for a client.
pub(super) fn mark_clock(state: &mut State, time: Time) {
    let is_waiting = state.turn.as_ref().is_some_and(|turn| turn.is_waiting(state));
    if let Some(turn) = &mut state.turn {
        turn.clock.mark(time, !is_waiting);
    }
}

/// The turn's next events. `None`, or no events, while it waits.
pub(super) fn advance(state: &State, turn: &Turn, now: Time) -> Option<Events> {
    if let Some(stopping) = &turn.stopping {
        return finish(state, turn, stopping, now);
    }
    if let Some(timeout) = limits::time(state, turn, now) {
        return Some(timeout);
    }
    if !turn.calls.is_empty() {
        return calls::advance(state, turn, now);
    }
    match turn.step {
        Step::InFlight { .. } => None,
        Step::Due { failures } => fallback::choose_model(state, turn, now).or_else(|| {
            if turn.attempts.due(&turn.model.name).is_some_and(|time| now < time) {
                return None;
            }
            Some(match before_model_call(state, turn) {
                Some(events) => fallback::instead_of_stopping(turn, events),
                None => model::start(turn, failures),
            })
        }),
        Step::Answered => {
            after_answer(state, turn).or_else(|| Some(vec![stop(StopReason::Completed, "")]))
        }
    }
}

/// What must happen before the model is called. Limits come first, so that nothing is prepared for
/// a call that will not be made.
fn before_model_call(state: &State, turn: &Turn) -> Option<Events> {
    calls::await_cell_stop(turn)
        .or_else(|| limits::steps(state, turn))
        .or_else(|| limits::spending(state, turn))
        .or_else(|| limits::garbled_replies(turn))
        .or_else(|| limits::overflows(turn))
        .or_else(|| inbox::steer(state, turn))
        .or_else(|| consult(Boundary::PrepareStep, state, turn))
        .or_else(|| context::open(state, turn))
        .or_else(|| consult(Boundary::BeforeModelCall, state, turn))
}

/// What must happen before an answer completes the turn.
fn after_answer(state: &State, turn: &Turn) -> Option<Events> {
    consult(Boundary::BeforeSteering, state, turn)
        .or_else(|| inbox::steer(state, turn))
        .or_else(|| consult(Boundary::CheckAnswer, state, turn))
        .or_else(|| consult(Boundary::JudgeAnswer, state, turn))
        .or_else(|| answer::release(state, turn))
        .or_else(|| consult(Boundary::AfterAnswer, state, turn))
}

/// Ends a stopping turn once nothing is in flight and every call has its result.
fn finish(state: &State, turn: &Turn, stopping: &TurnStopping, now: Time) -> Option<Events> {
    if let Some(events) = consult(Boundary::Stopping, state, turn) {
        return Some(events);
    }
    if !turn.calls.is_empty() {
        return calls::drain(state, turn, stopping);
    }
    if let Some(events) = calls::stop_cell(turn) {
        return Some(events);
    }
    if matches!(turn.step, Step::InFlight { .. }) || state.activity().keeps_turn_open {
        return None;
    }
    if let Some(events) = checkpoints::before_turn_ends(state, stopping) {
        return Some(events);
    }
    if let Some(events) = consult(Boundary::BeforeTurnEnds, state, turn) {
        return Some(events);
    }
    let result = turn.result(stopping, now);
    let later: Events = state.features().flat_map(|it| it.after_turn(state, &result)).collect();
    Some(inbox::drop_missed_steers(state).chain([Kind::TurnEnded(result)]).chain(later).collect())
}

/// When a failed model call is due again. `None` while the turn waits for something else, since the
/// time alone then changes nothing.
pub(super) fn retry_at(state: &State, turn: &Turn) -> Option<Time> {
    let Step::Due { .. } = turn.step else { return None };
    let time = turn.attempts.due(&turn.model.name)?;
    let is_blocked = before_model_call(state, turn).is_some_and(|events| events.is_empty());
    (!is_blocked).then_some(time)
}

/// The event that stops the running turn.
pub fn stop(reason: StopReason, error: impl Into<String>) -> Kind {
    Kind::TurnStopping(TurnStopping { stop_reason: reason.into(), error: error.into() })
}

/// Stops the running turn, unless there is none or it is already stopping.
pub(super) fn stop_running(
    state: &State,
    reason: StopReason,
    error: impl Into<String>,
) -> Option<Kind> {
    let turn = state.turn.as_ref()?;
    turn.stopping.is_none().then(|| stop(reason, error))
}

pub(super) fn interrupt(state: &State, number: i32) -> Events {
    let Some(turn) = state.turn.as_ref().filter(|turn| [0, turn.number].contains(&number)) else {
        return Vec::new();
    };
    // A completed turn may be waiting for its checkpoint, which can take long.
    let is_waiting_for_files = |stopping: &TurnStopping| {
        stopping.stop_reason() == StopReason::Completed && !state.workspace.files.are_saved()
    };
    if turn.stopping.as_ref().is_none_or(is_waiting_for_files) {
        vec![stop(StopReason::Interrupted, "the turn was interrupted")]
    } else {
        Vec::new()
    }
}

/// Ends everything in flight after a panic, so that whatever caused it is not tried again.
pub(super) fn abort(state: &State, now: Time) -> Events {
    const ERROR: &str =
        "Berth hit an internal error; see the orchestrator's log, and send the message again";
    let mut events = Vec::new();
    if state.turn.is_some() {
        events.extend(stop_running(state, StopReason::InternalError, ERROR));
    } else if let Some(start) = inbox::start_turn(state) {
        // The cause may be the next turn's first decision, so that turn starts and stops at once.
        events.extend(start);
        events.push(stop(StopReason::InternalError, ERROR));
    }
    events.extend(model::abandon(state, now));
    events.extend(calls::abandon(state, ERROR));
    events.extend(state.workspace.abandon(ERROR));
    for (id, effect) in state.pending() {
        if let Some(failure) = effect.work.failure(ERROR.into()) {
            events.extend(state.settle(id, failure, now).into_iter().flatten());
        }
    }
    events
}
