//! Every way in which a call gets its one result.

use berth_api::v1::event::Kind;
use berth_api::v1::{
    CellCalledTool, CellYielded, Image, InputRequested, JobState, OutputMark, StopReason, ToolCall,
    ToolCallCancelling, ToolCallFinished, ToolCallRequeued, ToolCallReturned, ToolOutcome,
    ToolResult, TurnStopping,
};
use prost::bytes::Bytes;

use super::truncation::max_characters;
use super::{Call, OpenCall, Run, Stage, cell, input, job, start, waiting};
use crate::command::Rejection;
use crate::core::feature::Review;
use crate::core::text::clip;
use crate::core::tools::{Invocation, JobAction, Source};
use crate::core::turn::stop_running;
use crate::core::workspace::{self, SandboxFault};
use crate::core::{EffectId, Events, State, Turn};

/// How often a call may find its sandbox gone before the turn gives up.
const MAX_REQUEUES: u32 = 3;
/// More than a command's two streams hold, and less than gRPC clients accept in an event.
const MAX_FULL_TEXT_BYTES: usize = 2_500_000;

pub(super) const UNKNOWN: &str = "The outcome is unknown: contact was lost while this call was in flight. \
    It may have run in whole, in part or not at all, and it was not run again. Check before repeating it.";
const UNCONFIRMED: &str = "This call was cancelled, but there was no confirmation that it stopped. Its outcome is unknown.";
const OVERTAKES: &str = "an earlier command in the same reply is still running. Wait for it, or make \
    this call again if it does not depend on that one";
const CANCELLED: &str = "the user cancelled this call";

#[derive(Clone, Debug, PartialEq)]
pub enum CallEnd {
    Ran(ToolOutput),
    /// Killed, with what it had printed.
    Cancelled(ToolOutput),
    CancelUnconfirmed,
    /// It certainly had no effect, so it may start again.
    Undelivered,
    Unknown,
    /// It was refused or could not be sent, and is not tried again. With the text for the model.
    NotRun(String),
    /// It was sent, and no result came. With what is known.
    Unanswered(String),
    /// A cell has called a tool, and waits.
    Asked {
        index: i32,
        name: String,
        arguments_json: String,
        /// The exact arguments, where masking has changed them.
        sealed: Bytes,
        streamed: OutputMark,
    },
    /// Its server has a question for a person. The machine fills in the ids and the name.
    NeedsInput(Box<InputRequested>),
    /// A cell or command is still running, and has printed this since the model last looked.
    Yielded {
        output: ToolOutput,
        shown: OutputMark,
    },
}

impl CallEnd {
    pub fn not_run(why: impl std::fmt::Display) -> Self {
        Self::NotRun(format!("Not run: {why}"))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolOutput {
    pub text: String,
    /// For a cell: the exact text, where masking has changed it.
    pub sealed: Bytes,
    pub images: Vec<Image>,
    pub is_error: bool,
}

impl ToolOutput {
    pub fn ok(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn error(text: impl Into<String>) -> Self {
        Self { is_error: true, ..Self::ok(text) }
    }
}

pub fn ended(state: &State, id: EffectId, end: CallEnd, fault: Option<SandboxFault>) -> Events {
    let Some(turn) = &state.turn else { return Vec::new() };
    let Some((open, run)) = turn.calls.running().find(|(_, run)| run.id == id) else {
        return Vec::new();
    };
    // Of calls that ran concurrently, only the first to find a fault reports it.
    let is_first =
        run.boot.as_ref().is_some_and(|boot| state.workspace.usable_boot(true) == Some(&boot.id));
    let fault = fault.filter(|fault| is_first || matches!(fault, SandboxFault::Broken(_)));
    let mut events =
        fault.as_ref().map(|fault| workspace::faulted(state, fault)).unwrap_or_default();
    let fault = fault.as_ref();
    let result = |outcome, text: &str| finish(state, open, outcome, ToolOutput::error(text), fault);
    let call_id = open.call.call_id.clone();
    let invocation = Call::check(state, turn, open).ok().and_then(|call| call.invocation());
    let job = invocation.as_ref().and_then(|invocation| job::addressed(state, invocation));
    if let (Some(job), CallEnd::Ran(_) | CallEnd::Cancelled(_)) = (job, &end) {
        events.push(job.changed(JobState::Ended, &call_id));
    }
    match end {
        CallEnd::Ran(output) => events.push(returned(state, open, ToolOutcome::Ran, output)),
        CallEnd::Cancelled(output) => {
            events.push(returned(state, open, ToolOutcome::Cancelled, output))
        }
        CallEnd::CancelUnconfirmed => {
            events.push(result(ToolOutcome::CancelUnconfirmed, UNCONFIRMED))
        }
        CallEnd::Unknown => {
            let text = match (job, &invocation) {
                (Some(job), Some(Invocation::Bash(bash))) if bash.action() == JobAction::Wait => {
                    job::unreadable(job)
                }
                _ => UNKNOWN.into(),
            };
            events.push(result(ToolOutcome::Unknown, &text))
        }
        // Only this segment of the cell went undelivered. Starting it again would run it twice.
        CallEnd::Undelivered | CallEnd::NotRun(_) if cell::begun(turn, run).is_some() => {
            events.push(result(ToolOutcome::Unknown, UNKNOWN))
        }
        // The call has already run as far as its question.
        CallEnd::NotRun(_) if open.exchange.is_some() => {
            events.push(result(ToolOutcome::Unknown, UNKNOWN))
        }
        CallEnd::NotRun(text) => {
            events.push(returned(state, open, ToolOutcome::NotRun, ToolOutput::error(text)))
        }
        CallEnd::Unanswered(known) => {
            events.push(returned(state, open, ToolOutcome::Unknown, ToolOutput::error(known)))
        }
        CallEnd::Undelivered if open.cancelled => {
            events.push(not_run(state, open, CANCELLED, fault))
        }
        CallEnd::Undelivered => {
            events.push(Kind::ToolCallRequeued(ToolCallRequeued { call_id }));
            if open.requeues >= MAX_REQUEUES && !matches!(fault, Some(SandboxFault::Broken(_))) {
                events.extend(stop_running(
                    state,
                    StopReason::SandboxError,
                    "the sandbox keeps stopping; see the sandbox service's log",
                ));
            }
        }
        CallEnd::Asked { index, name, arguments_json, sealed, streamed } => {
            let call = ToolCall {
                call_id: format!("call_{}_0", state.head + 1),
                name,
                arguments_json,
                sealed_arguments: sealed,
                ..Default::default()
            };
            events.push(Kind::CellCalledTool(CellCalledTool {
                concurrent: super::may_run_concurrently(state, &call.name),
                parent_call_id: call_id,
                call: Some(call),
                index,
                streamed: Some(streamed),
            }));
        }
        CallEnd::NeedsInput(question) => events.push(input::requested(state, open, *question)),
        CallEnd::Yielded { output, shown } => {
            events.extend(yielded(state, turn, open, run, output, shown))
        }
    }
    events
}

/// Records that the cell or command goes on, and answers its call with the output so far.
fn yielded(
    state: &State,
    turn: &Turn,
    open: &OpenCall,
    run: &Run,
    mut output: ToolOutput,
    shown: OutputMark,
) -> Events {
    let mut job = None;
    let mut is_unexpected = false;
    if let Ok(call) = Call::check(state, turn, open)
        && let Some(invocation) = call.invocation()
    {
        output.is_error |= waiting::needs_final_result(&call, &invocation);
        job = job::yielded(state, &call, &invocation, run, shown);
        is_unexpected = open.parent.is_none() && waiting::expects_command_to_end(&invocation);
    }
    let (goes_on, note) = job.unwrap_or_else(|| {
        (Kind::CellYielded(CellYielded { shown: Some(shown) }), cell::STILL_RUNNING.into())
    });
    let with_note = |text: &str| match text.trim_end() {
        "" => note.clone(),
        text => format!("{text}\n{note}"),
    };
    output.text = with_note(&output.text);
    if let Some(exact) = state.unseal(&output.sealed) {
        output.sealed = state.seal(&with_note(&exact));
    }
    let mut events = vec![goes_on, returned(state, open, ToolOutcome::Ran, output)];
    if is_unexpected {
        // The reply's later calls were written to follow this one, perhaps in a folder that it enters.
        let later = turn.calls.open.iter().filter(|later| later.stage == Stage::Queued);
        events.extend(later.map(|later| not_run(state, later, OVERTAKES, None)));
    }
    events
}

/// A result that a tool produced: final, unless a feature has to review it first.
pub(super) fn returned(
    state: &State,
    open: &OpenCall,
    outcome: ToolOutcome,
    output: ToolOutput,
) -> Kind {
    if !is_held(state, open) {
        return finish(state, open, outcome, output, None);
    }
    Kind::ToolCallReturned(ToolCallReturned {
        result: Some(truncated(state, open, output)),
        outcome: outcome.into(),
    })
}

/// Whether the call's result must be reviewed before anyone sees it.
pub(super) fn is_held(state: &State, open: &OpenCall) -> bool {
    state.features().any(|feature| feature.holds_results(state, &open.call.name))
}

/// Moves on the first held result that is not waiting for its review.
pub(super) fn release_held(state: &State, turn: &Turn) -> Option<Events> {
    turn.calls.open.iter().find_map(|open| {
        let Stage::Returned(held) = &open.stage else { return None };
        match Review::all(state.features().map(|feature| feature.review_result(state, open))) {
            Review::Pending(events) => (!events.is_empty()).then_some(events),
            Review::Denied(reason) => Some(vec![withheld(state, open, &reason)]),
            Review::Passed => {
                let ToolResult { text, sealed_text, images, is_error, .. } = held.result.clone()?;
                let output = ToolOutput { text, sealed: sealed_text, images, is_error };
                Some(vec![finish(state, open, held.outcome(), output, None)])
            }
        }
    })
}

pub fn cancel(state: &State, call_id: &str) -> Result<Events, Rejection> {
    let open = state
        .turn
        .as_ref()
        .and_then(|turn| turn.calls.get(call_id))
        .ok_or(Rejection::NoSuchOpenCall)?;
    Ok(match open.stage {
        Stage::Running(_) | Stage::Suspended(_) | Stage::AwaitingInput(Some(_)) => {
            if open.cancelled {
                return Ok(Vec::new());
            }
            vec![Kind::ToolCallCancelling(ToolCallCancelling { call_id: call_id.into() })]
        }
        _ => dismiss(state, open, CANCELLED).into_iter().collect(),
    })
}

/// Ends the calls of a stopping turn, in order, and waits for those that are running.
pub fn drain(state: &State, turn: &Turn, stopping: &TurnStopping) -> Option<Events> {
    let first = turn.calls.open.first()?;
    dismiss(state, first, &stopping.error)
        .map(|finished| vec![finished])
        .or_else(|| cell::advance(state, turn))
        .or_else(|| start::answer_running(state, turn))
}

/// The result of a call that is abandoned while nothing is running for it.
pub(super) fn dismiss(state: &State, open: &OpenCall, why: &str) -> Option<Kind> {
    match open.stage {
        Stage::Queued | Stage::Asking(_) => Some(not_run(state, open, why, None)),
        Stage::Deferred(_) | Stage::AwaitingInput(None) => Some(no_result(state, open, why, None)),
        Stage::Returned(_) => Some(withheld(state, open, why)),
        Stage::Running(_) | Stage::Suspended(_) | Stage::AwaitingInput(Some(_)) => None,
    }
}

/// Abandons every call without waiting to learn how it ended.
pub fn abandon(state: &State, why: &str) -> Events {
    let unconfirmed = |open| {
        finish(state, open, ToolOutcome::CancelUnconfirmed, ToolOutput::error(UNCONFIRMED), None)
    };
    let open = state.turn.iter().flat_map(|turn| &turn.calls.open);
    open.map(|open| dismiss(state, open, why).unwrap_or_else(|| unconfirmed(open))).collect()
}

fn not_run(state: &State, open: &OpenCall, why: &str, fault: Option<&SandboxFault>) -> Kind {
    if open.exchange.is_some() {
        return no_result(state, open, why, fault);
    }
    finish(state, open, ToolOutcome::NotRun, ToolOutput::error(format!("Not run: {why}.")), fault)
}

fn no_result(state: &State, open: &OpenCall, why: &str, fault: Option<&SandboxFault>) -> Kind {
    let output = ToolOutput::error(format!("No result, and the outcome is unknown: {why}."));
    finish(state, open, ToolOutcome::Unknown, output, fault)
}

fn withheld(state: &State, open: &OpenCall, why: &str) -> Kind {
    let what = match &open.stage {
        Stage::Returned(held) if held.outcome() == ToolOutcome::NotRun => "Not run, and the reason",
        Stage::Returned(held) if held.outcome() == ToolOutcome::Unknown => {
            "The outcome is unknown, and the error"
        }
        _ => "The call ran, but its result",
    };
    let output = ToolOutput::error(format!("{what} is withheld (POLICY_VIOLATION): {why}"));
    finish(state, open, ToolOutcome::PolicyViolation, output, None)
}

/// The call's final result. One for the model also reports any loss of the sandbox that the model has
/// not been told of.
pub(super) fn finish(
    state: &State,
    open: &OpenCall,
    outcome: ToolOutcome,
    output: ToolOutput,
    fault: Option<&SandboxFault>,
) -> Kind {
    let mut finished = ToolCallFinished {
        start_sequence: open.start_sequence,
        outcome: outcome.into(),
        parent_call_id: open.parent.clone().unwrap_or_default(),
        ..Default::default()
    };
    let full_text_path = full_text_path(state, open, &output.text);
    if full_text_path.is_some() {
        let end = output.text.floor_char_boundary(MAX_FULL_TEXT_BYTES);
        finished.whole_text = output.text[..end].into();
    }
    let mut result = truncated(state, open, output);
    if let Some(path) = full_text_path {
        result.text = format!("[This result is cut; the whole is in {path}]\n{}", result.text);
        finished.whole_text_path = path;
    }
    if open.parent.is_none() {
        if let Some(notice) = state.workspace.loss_notice(fault) {
            result.text = format!("{}\n\n{notice}", result.text.trim_end());
        }
        let tool = state.turn.as_ref().and_then(|turn| turn.catalog(state).get(&open.call.name));
        finished.ends_turn = !result.is_error && tool.is_some_and(|tool| tool.settings.ends_turn);
    }
    if !result.is_error {
        finished.record = record(state, open).unwrap_or_default();
    }
    Kind::ToolCallFinished(ToolCallFinished { result: Some(result), ..finished })
}

fn record(state: &State, open: &OpenCall) -> Option<String> {
    let turn = state.turn.as_ref()?;
    let Source::Feature(handler) = &turn.catalog(state).get(&open.call.name)?.source else {
        return None;
    };
    handler.record(state, &Call::check(state, turn, open).ok()?)
}

/// Where the model can read the rest of `text`, if it is too long and there is such a place.
fn full_text_path(state: &State, open: &OpenCall, text: &str) -> Option<String> {
    // Don't save the full text of a held result: its review covered only the truncated text.
    if open.parent.is_some() || matches!(open.stage, Stage::Returned(_)) {
        return None;
    }
    let is_too_long = text.chars().nth(max_characters(state, open)).is_some();
    if !is_too_long || !state.turn.as_ref()?.catalog(state).uses_sandbox() {
        return None;
    }
    state.features().find_map(|feature| feature.full_result_path(state, &open.call.call_id))
}

fn truncated(
    state: &State,
    open: &OpenCall,
    ToolOutput { text, sealed, images, is_error }: ToolOutput,
) -> ToolResult {
    ToolResult {
        call_id: open.call.call_id.clone(),
        text: clip(text, max_characters(state, open)),
        images,
        is_error,
        sealed_text: sealed,
    }
}
