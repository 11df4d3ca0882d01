//! One turn: call the model, run its tools, repeat; then wind up and report.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    MessageReceived, ModelSettings, StopReason, ToolOutcome, ToolResult, TurnOptions, TurnResult,
    TurnStopping, Usage,
};

use crate::answer::Answer;
use crate::calls::Calls;
use crate::guards::nudges::Errors;
use crate::guards::repeats::Repeats;
use crate::model::Step;
use crate::outcome::{self, Judging};
use crate::round::Floor;
use crate::sandbox::checkpoints;
use crate::threads::Threads;
use crate::time::Stopwatch;
use crate::tools::{Catalog, SessionCall, Source};
use crate::{
    EffectId, Events, State, Time, calls, conversation, hooks, inbox, limits, model, seams,
    settings, usage,
};
use crate::{learning, memory};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    pub number: i32,
    pub request_id: String,
    pub traceparent: String,
    /// The model of the step in hand.
    pub model: ModelSettings,
    /// The model of the next step, unless a participant has its own.
    pub own_model: ModelSettings,
    /// Whether nothing that the epoch fixes can have changed since the last request.
    pub context_is_current: bool,
    pub options: TurnOptions,
    pub catalog: Catalog,
    start_time: Time,
    pub clock: Stopwatch,
    pub step: Step,
    pub calls: Calls,
    /// Set once the turn's end is decided. It then only winds up.
    pub stopping: Option<TurnStopping>,
    pub steps: i32,
    pub tool_calls: i32,
    /// Replies in a row whose every call was cut off.
    pub garbled_replies: u32,
    pub usage: Usage,
    pub answer: Answer,
    pub repeats: Repeats,
    pub errors: Errors,
    pub threads: Threads,
    /// Whether a checkpoint has started since the last call did anything.
    pub has_just_saved: bool,
    pub floor: Floor,
    pub judging: Judging,
    pub memory: memory::Access,
    /// Notices that hold for the whole turn.
    pub standing: Vec<String>,
    /// How many notices each topic has added.
    notices: BTreeMap<String, i32>,
    unconfirmed_cleanup: Option<String>,
    unsaved_files: Option<String>,
}

impl Turn {
    pub fn new(number: i32, message: &MessageReceived, start_time: Time) -> Self {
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

    pub fn notices(&self, topic: &str) -> i32 {
        self.notices.get(topic).copied().unwrap_or(0)
    }

    /// Whether the turn cannot go on without a client.
    pub fn is_waiting(&self) -> bool {
        let asks = self.calls.wait_for_client() || self.threads.pending_actions().next().is_some();
        self.stopping.is_none() && asks && self.calls.are_stalled(&self.catalog)
    }

    /// Whether a cell or a sub-agent is in the sandbox, which so cannot be left yet.
    pub fn holds_sandbox(&self) -> bool {
        self.calls.live_cell().is_some() || self.threads.share_sandbox()
    }

    /// An open call's arguments, if its tool works on the session.
    pub fn session_call(&self, call_id: &str) -> Option<SessionCall> {
        let open = self.calls.get(call_id)?;
        let Source::Session(builtin) = self.catalog.get(&open.call.name)?.source else {
            return None;
        };
        SessionCall::parse(builtin, &calls::checked_arguments(self, open).ok()?.1).ok()
    }

    /// Takes in a result that the model will see, while its call is still open.
    fn note_result(&mut self, result: &ToolResult, id: EffectId) {
        let Some(open) = self.calls.get(&result.call_id).filter(|open| open.parent.is_none())
        else {
            return;
        };
        self.repeats.note(&open.call, result);
        self.errors.note(result.is_error, id.0);
        if !result.is_error
            && self.catalog.get(&open.call.name).is_some_and(|tool| tool.settings.ends_turn)
        {
            self.answer = Answer {
                text: result.text.clone(),
                is_tool_result: true,
                sequence: id.0,
                ..self.answer
            };
            self.step = Step::Answered;
        }
    }

    pub fn apply(&mut self, state: &State, kind: &Kind, id: EffectId, time: Time) {
        if let Kind::ToolCallFinished(finished) = kind
            && let Some(result) = &finished.result
        {
            let required = self.speaker().and_then(|speaker| speaker.required_tool.as_ref());
            let is_required = required
                .zip(self.calls.get(&result.call_id))
                .is_some_and(|(tool, open)| tool.name == open.call.name);
            self.floor.called_required_tool |=
                is_required && finished.outcome() == ToolOutcome::Ran;
            self.note_result(result, id);
        }
        usage::add(&mut self.usage, kind);
        self.step.apply(kind, id, time);
        self.calls.apply(kind, id, time, state.sandbox.location());
        self.repeats.apply(kind);
        self.threads.apply(kind);
        self.has_just_saved = match kind {
            Kind::CheckpointStarted(_) => true,
            Kind::ModelCallFinished(_) | Kind::ToolCallFinished(_) => false,
            _ => self.has_just_saved,
        };
        self.floor.apply(kind);
        self.memory.apply(kind, id);
        self.judging.apply(kind, id, self.answer.sequence, || Some(state.sandbox.boot()?.sandbox));
        self.follow_context(state, kind);
        match kind {
            Kind::TurnStopping(stopping) => self.stopping = Some(stopping.clone()),
            Kind::ModelCallFinished(reply) => {
                self.steps += 1;
                self.answer = Answer {
                    text: conversation::text_of(&reply.content),
                    is_tool_result: false,
                    sequence: id.0,
                    is_public: !reply.held,
                };
                self.garbled_replies =
                    if self.calls.are_all_cut_off() { self.garbled_replies + 1 } else { 0 };
            }
            Kind::OutputReleased(released) => {
                (self.answer.text, self.answer.is_public) = (released.text.clone(), true)
            }
            Kind::NoticeAdded(notice) => {
                *self.notices.entry(notice.topic.clone()).or_default() += 1;
                if [memory::PROFILE, outcome::TOPIC, crate::answer::SCHEMA]
                    .contains(&notice.topic.as_str())
                {
                    self.standing.push(notice.text.clone());
                }
            }
            Kind::CellStopped(stopped) if !stopped.confirmed => {
                self.unconfirmed_cleanup = Some("a Python cell may still be running".into())
            }
            Kind::ToolCallStarted(_) | Kind::ToolCallDeferred(_) => self.tool_calls += 1,
            // Or a cell could retry a refused call without end.
            Kind::ToolCallFinished(finished)
                if finished.start_sequence == 0 && !finished.parent_call_id.is_empty() =>
            {
                self.tool_calls += 1
            }
            Kind::ToolCallRequeued(_) => self.tool_calls -= 1,
            Kind::ToolCallFinished(finished)
                if finished.outcome() == ToolOutcome::CancelUnconfirmed =>
            {
                self.unconfirmed_cleanup = Some("a cancelled command may still be running".into());
            }
            Kind::CheckpointFinished(checkpoint) => {
                self.unsaved_files = checkpoints::shortfall(checkpoint)
            }
            _ => {}
        }
        self.clock.mark(time, !self.is_waiting());
    }

    /// Keeps the model and the tools in step with what the event changed.
    fn follow_context(&mut self, state: &State, kind: &Kind) {
        match kind {
            Kind::ModelCallStarted(_) => self.context_is_current = true,
            Kind::ModelChanged(changed) => {
                self.own_model = settings::overlay(
                    changed.model.clone().unwrap_or_default(),
                    self.own_model.clone(),
                )
            }
            Kind::SpeechStarted(speech) => self.model = speech.model.clone().unwrap_or_default(),
            _ => {}
        }
        if matches!(
            kind,
            Kind::TurnStarted(_)
                | Kind::McpListingFinished(_)
                | Kind::GoalChanged(_)
                | Kind::SpeechStarted(_)
        ) {
            (self.catalog, self.context_is_current) = (Catalog::new(state, self), false);
        }
        // A call in flight is priced by the model that it went to.
        let is_between_steps = !matches!(self.step, Step::InFlight { .. });
        if is_between_steps && self.options.round_robin.is_none() && self.model != self.own_model {
            (self.model, self.context_is_current) = (self.own_model.clone(), false);
        }
    }

    fn result(&self, stopping: &TurnStopping, now: Time) -> TurnResult {
        let cleanup = self.unsaved_files.as_ref().or(self.unconfirmed_cleanup.as_ref());
        let (stop_reason, error) = match (stopping.stop_reason(), cleanup) {
            (reason, None) => (reason, stopping.error.clone()),
            (StopReason::Completed, Some(cleanup)) => {
                (StopReason::CleanupUnconfirmed, cleanup.clone())
            }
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
            memory: self.memory.diagnostics.clone(),
            evaluation: self.judging.evaluation.clone(),
            round: self.round(),
        }
    }
}

pub fn advance(state: &State, turn: &Turn, now: Time) -> Option<Events> {
    if let Some(stopping) = &turn.stopping {
        return wind_up(state, turn, stopping, now);
    }
    if let Some(timeout) = limits::time(state, turn, now) {
        return Some(timeout);
    }
    if !turn.calls.is_empty() {
        return calls::advance(state, turn, now);
    }
    match turn.step {
        Step::InFlight { .. } => None,
        Step::Due { retry_at: Some(time), .. } if now < time => None,
        Step::Due { failures, .. } => seams::consult(seams::BEFORE_MODEL_CALL, state, turn)
            .or_else(|| Some(model::start(turn, failures))),
        Step::Answered => seams::consult(seams::BEFORE_FINISHING, state, turn)
            .or_else(|| Some(vec![stop(StopReason::Completed, "")])),
    }
}

/// When a failed model call is due again. While a rule holds it back, the time alone changes nothing.
pub fn retry_at(state: &State, turn: &Turn) -> Option<Time> {
    turn.step.retry_at().filter(|_| {
        seams::consult(seams::BEFORE_MODEL_CALL, state, turn)
            .is_none_or(|events| !events.is_empty())
    })
}

/// Ends the turn once nothing is in flight and every call has its result.
fn wind_up(state: &State, turn: &Turn, stopping: &TurnStopping, now: Time) -> Option<Events> {
    if let Some(stop) = turn.threads.stop() {
        return Some(stop);
    }
    if !turn.calls.is_empty() {
        return calls::wind_up(state, turn, stopping);
    }
    if let Some(stop) = calls::stop_cell(turn) {
        return Some(stop);
    }
    let is_in_flight = matches!(turn.step, Step::InFlight { .. }) || turn.judging.is_inspecting();
    if is_in_flight || turn.threads.running().next().is_some() {
        return None;
    }
    if let Some(saving) = checkpoints::wind_up(state, stopping) {
        return Some(saving);
    }
    memory::remember(state, turn, stopping).or_else(|| {
        let result = turn.result(stopping, now);
        let lesson = learning::start(state, &result);
        Some(inbox::miss_steers(state).chain([Kind::TurnEnded(result)]).chain(lesson).collect())
    })
}

pub fn stop(reason: StopReason, error: impl Into<String>) -> Kind {
    Kind::TurnStopping(TurnStopping { stop_reason: reason.into(), error: error.into() })
}

/// Stops the turn in flight, unless there is none or its end is already decided.
pub fn stop_running(state: &State, reason: StopReason, error: impl Into<String>) -> Option<Kind> {
    state.turn.as_ref().filter(|turn| turn.stopping.is_none()).map(|_| stop(reason, error))
}

pub fn interrupt(state: &State, number: i32) -> Events {
    let Some(turn) = state.turn.as_ref().filter(|turn| [0, turn.number].contains(&number)) else {
        return Vec::new();
    };
    // A completed turn may be waiting for its checkpoint, which can take long.
    let is_waiting_for_files = |stopping: &TurnStopping| {
        stopping.stop_reason() == StopReason::Completed && !state.sandbox.files.are_saved()
    };
    if turn.stopping.as_ref().is_none_or(is_waiting_for_files) {
        vec![stop(StopReason::Interrupted, "the turn was interrupted")]
    } else {
        Vec::new()
    }
}

/// Settles everything in flight after a panic, so that whatever caused it is not tried again.
pub fn abort(state: &State) -> Events {
    const ERROR: &str =
        "Berth hit an internal error; see the orchestrator's log, and send the message again";
    // With no turn, the cause may be the first decision of the next, which so ends at once.
    let begun = inbox::start_turn(state)
        .filter(|_| state.turn.is_none())
        .map(|begun| [begun, vec![stop(StopReason::InternalError, ERROR)]].concat());
    let stop = begun
        .unwrap_or_else(|| Vec::from_iter(stop_running(state, StopReason::InternalError, ERROR)));
    let settled = [
        model::abandon(state),
        calls::abandon(state, ERROR),
        hooks::abandon(state, ERROR),
        state.sandbox.abandon(ERROR),
    ];
    let supporting = state
        .pending()
        .into_iter()
        .filter_map(|(id, effect)| Some(state.settle(id, effect.work.failure(ERROR.into())?)));
    stop.into_iter().chain(settled.into_iter().chain(supporting).flatten()).collect()
}
