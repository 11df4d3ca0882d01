//! One turn: call the model, run its tools, repeat; then wind up and report.

use berth_api::v1::event::Kind;
use berth_api::v1::{
    MessageReceived, ModelSettings, StopReason, ToolOutcome, TurnResult, TurnStopping, Usage,
};

use crate::calls::Calls;
use crate::model::Step;
use crate::{EffectId, Events, State, Time, calls, conversation, inbox, limits, model, seams};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    pub number: i32,
    pub request_id: String,
    pub traceparent: String,
    pub model: ModelSettings,
    pub start_time: Time,
    pub step: Step,
    pub calls: Calls,
    /// Set once the turn's end is decided. It then only winds up.
    pub stopping: Option<TurnStopping>,
    pub steps: i32,
    pub tool_calls: i32,
    /// Replies in a row whose every call was cut off.
    pub garbled_replies: u32,
    usage: Usage,
    output: String,
    unconfirmed_cleanup: Option<String>,
}

impl Turn {
    pub fn new(number: i32, message: &MessageReceived, start_time: Time) -> Self {
        Self {
            number,
            request_id: message.request_id.clone(),
            traceparent: message.traceparent.clone(),
            model: message.model.clone().unwrap_or_default(),
            start_time,
            ..Self::default()
        }
    }

    pub fn apply(&mut self, kind: &Kind, id: EffectId, time: Time) {
        model::add_usage(&mut self.usage, kind);
        self.step.apply(kind, id, time);
        self.calls.apply(kind, id);
        match kind {
            Kind::TurnStopping(stopping) => self.stopping = Some(stopping.clone()),
            Kind::ModelCallFinished(reply) => {
                self.steps += 1;
                self.output = conversation::text_of(&reply.content);
                self.garbled_replies =
                    if self.calls.are_all_cut_off() { self.garbled_replies + 1 } else { 0 };
            }
            Kind::ToolCallStarted(_) => self.tool_calls += 1,
            Kind::ToolCallRequeued(_) => self.tool_calls -= 1,
            Kind::ToolCallFinished(finished)
                if finished.outcome() == ToolOutcome::CancelUnconfirmed =>
            {
                self.unconfirmed_cleanup = Some("a cancelled command may still be running".into());
            }
            Kind::CheckpointFinished(checkpoint)
                if self.stopping.is_some()
                    && self.tool_calls > 0
                    && !checkpoint.error.is_empty() =>
            {
                self.unconfirmed_cleanup =
                    Some(format!("the turn's files were not saved: {}", checkpoint.error));
            }
            _ => {}
        }
    }

    fn result(&self, stopping: &TurnStopping, now: Time) -> Kind {
        let (stop_reason, error) = match (stopping.stop_reason(), &self.unconfirmed_cleanup) {
            (reason, None) => (reason, stopping.error.clone()),
            (StopReason::Completed, Some(cleanup)) => {
                (StopReason::CleanupUnconfirmed, cleanup.clone())
            }
            (reason, Some(cleanup)) => (reason, format!("{}; {cleanup}", stopping.error)),
        };
        Kind::TurnEnded(TurnResult {
            turn: self.number,
            request_id: self.request_id.clone(),
            success: stop_reason == StopReason::Completed,
            output: self.output.clone(),
            stop_reason: stop_reason.into(),
            error,
            usage: Some(self.usage),
            execution_time: now.since(self.start_time).try_into().ok(),
            steps: self.steps,
            tool_calls: self.tool_calls,
        })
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

/// Ends the turn once nothing is in flight, every call has its result and the files are saved.
fn wind_up(state: &State, turn: &Turn, stopping: &TurnStopping, now: Time) -> Option<Events> {
    if !turn.calls.is_empty() {
        return calls::skip_next(state, turn, stopping);
    }
    if matches!(turn.step, Step::InFlight { .. }) || state.sandbox.files.is_saving() {
        return None;
    }
    Some(inbox::miss_steers(state).chain([turn.result(stopping, now)]).collect())
}

pub fn stop(reason: StopReason, error: impl Into<String>) -> Kind {
    Kind::TurnStopping(TurnStopping { stop_reason: reason.into(), error: error.into() })
}

/// Stops the turn in flight, unless there is none or its end is already decided.
pub fn stop_running(state: &State, reason: StopReason, error: impl Into<String>) -> Option<Kind> {
    state.turn.as_ref().filter(|turn| turn.stopping.is_none()).map(|_| stop(reason, error))
}

pub fn interrupt(state: &State, number: i32) -> Events {
    let stop = stop_running(state, StopReason::Interrupted, "the turn was interrupted");
    stop.filter(|_| [0, state.turns].contains(&number)).into_iter().collect()
}

/// Settles everything in flight after a panic, so that whatever caused it is not tried again.
pub fn abort(state: &State) -> Events {
    const ERROR: &str =
        "Berth hit an internal error; see the orchestrator's log, and send the message again";
    let stop = stop_running(state, StopReason::InternalError, ERROR);
    let settled = [model::abandon(state), calls::abandon(state), state.sandbox.abandon(ERROR)];
    stop.into_iter().chain(settled.into_iter().flatten()).collect()
}
