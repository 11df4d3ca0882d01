//! Every way that a call gets its one result.

use berth_api::v1::event::Kind;
use berth_api::v1::{
    CellCalledTool, CellYielded, HookPoint, Image, OutputMark, Role, StopReason, ToolCall,
    ToolCallCancelling, ToolCallFinished, ToolCallRequeued, ToolCallReturned, ToolOutcome,
    ToolResult, TurnStopping,
};
use prost::bytes::Bytes;

use super::{OpenCall, Stage, cell, session};
use crate::context::size;
use crate::hooks::{self, Review};
use crate::tools::Builtin;
use crate::turn::{Turn, stop_running};
use crate::{EffectId, Events, Rejection, SandboxFault, State, deliveries, limits, sandbox, tools};

/// How often a call may find its sandbox gone before the turn gives up.
const MAX_REQUEUES: u32 = 3;
/// A cell can sift more than the model could read.
pub const MAX_NESTED_RESULT_CHARACTERS: usize = 500_000;
const MIN_RESULT_CHARACTERS: usize = 500;
/// Over a command's two streams, and under what gRPC clients accept in an event.
const MAX_WHOLE_BYTES: usize = 2_500_000;

pub(super) const UNKNOWN: &str = "The outcome is unknown: contact was lost while this call was in flight. \
    It may have run in whole, in part or not at all, and it was not run again. Check before repeating it.";
const UNCONFIRMED: &str = "This call was cancelled, but there was no confirmation that it stopped. Its outcome is unknown.";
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
    /// A cell is still running, and has printed this since the model last looked.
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
    // Of calls that ran side by side, only the first to find a fault reports it.
    let is_news =
        run.boot.as_ref().is_some_and(|boot| state.sandbox.usable_boot(true) == Some(&boot.id));
    let fault = fault.filter(|fault| is_news || matches!(fault, SandboxFault::Broken(_)));
    let mut events = fault.as_ref().map(|fault| sandbox::faulted(state, fault)).unwrap_or_default();
    let fault = fault.as_ref();
    let result = |outcome, text: &str| finish(state, open, outcome, ToolOutput::error(text), fault);
    let call_id = open.call.call_id.clone();
    match end {
        CallEnd::Ran(output) => events.push(returned(state, open, ToolOutcome::Ran, output)),
        CallEnd::Cancelled(output) => {
            events.push(returned(state, open, ToolOutcome::Cancelled, output))
        }
        CallEnd::CancelUnconfirmed => {
            events.push(result(ToolOutcome::CancelUnconfirmed, UNCONFIRMED))
        }
        CallEnd::Unknown => events.push(result(ToolOutcome::Unknown, UNKNOWN)),
        // Only this leg of the cell went undelivered. Starting it again would run it twice.
        CallEnd::Undelivered | CallEnd::NotRun(_) if cell::has_begun(turn, run) => {
            events.push(result(ToolOutcome::Unknown, UNKNOWN))
        }
        CallEnd::NotRun(text) => {
            events.push(returned(state, open, ToolOutcome::NotRun, ToolOutput::error(text)))
        }
        CallEnd::Unanswered(known) => {
            events.push(returned(state, open, ToolOutcome::Unknown, ToolOutput::error(known)))
        }
        CallEnd::Undelivered if open.cancelled => events.push(unrun(state, open, CANCELLED, fault)),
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
                parent_call_id: call_id,
                call: Some(call),
                index,
                streamed: Some(streamed),
            }));
        }
        CallEnd::Yielded { mut output, shown } => {
            output.text =
                format!("{}\n{}", output.text.trim_end(), cell::STILL_RUNNING).trim_start().into();
            events.extend([
                Kind::CellYielded(CellYielded { shown: Some(shown) }),
                returned(state, open, ToolOutcome::Ran, output),
            ]);
        }
    }
    events
}

/// A result that a tool produced: final, unless hooks have to see it first.
pub(super) fn returned(
    state: &State,
    open: &OpenCall,
    outcome: ToolOutcome,
    output: ToolOutput,
) -> Kind {
    if !hooks::holds_result(state, &open.call.name) {
        return finish(state, open, outcome, output, None);
    }
    Kind::ToolCallReturned(ToolCallReturned {
        result: Some(clipped(state, open, output)),
        outcome: outcome.into(),
    })
}

/// Moves on the first held result that is not waiting for a hook.
pub(super) fn release_held(state: &State, turn: &Turn) -> Option<Events> {
    turn.calls.open.iter().find_map(|open| {
        let Stage::Returned(held) = &open.stage else { return None };
        let ToolResult { text, sealed_text, images, is_error, .. } = held.result.clone()?;
        Some(
            match hooks::review(state, HookPoint::AfterTool, &open.call.call_id, &open.call.name) {
                Review::Pending(events) => return Some(events).filter(|events| !events.is_empty()),
                Review::Passed => vec![finish(
                    state,
                    open,
                    held.outcome(),
                    ToolOutput { text, sealed: sealed_text, images, is_error },
                    None,
                )],
                Review::Denied { reason, .. } | Review::Ask(reason) => {
                    vec![withheld(state, open, &reason)]
                }
            },
        )
    })
}

pub fn cancel(state: &State, call_id: &str) -> Result<Events, Rejection> {
    let open = state
        .turn
        .as_ref()
        .and_then(|turn| turn.calls.get(call_id))
        .ok_or(Rejection::NoSuchOpenCall)?;
    Ok(match open.stage {
        Stage::Running(_) | Stage::Suspended(_) if open.cancelled => Vec::new(),
        Stage::Running(_) | Stage::Suspended(_) => {
            vec![Kind::ToolCallCancelling(ToolCallCancelling { call_id: call_id.into() })]
        }
        _ => dismiss(state, open, CANCELLED).into_iter().collect(),
    })
}

/// Settles the calls of a stopping turn, in order. Those that are running are waited for.
pub fn wind_up(state: &State, turn: &Turn, stopping: &TurnStopping) -> Option<Events> {
    let first = turn.calls.open.first()?;
    dismiss(state, first, &stopping.error)
        .map(|finished| vec![finished])
        .or_else(|| cell::advance(state, turn))
        .or_else(|| session::advance(state, turn))
}

/// The result of a call that is given up while nothing runs for it.
pub(super) fn dismiss(state: &State, open: &OpenCall, why: &str) -> Option<Kind> {
    match open.stage {
        Stage::Queued | Stage::Asking(_) => Some(unrun(state, open, why, None)),
        Stage::Deferred(_) => {
            let output =
                ToolOutput::error(format!("No result, and the outcome is unknown: {why}."));
            Some(finish(state, open, ToolOutcome::Unknown, output, None))
        }
        Stage::Returned(_) => Some(withheld(state, open, why)),
        Stage::Running(_) | Stage::Suspended(_) => None,
    }
}

/// Gives up on every call without hearing how it ended.
pub fn abandon(state: &State, why: &str) -> Events {
    let unconfirmed = |open| {
        finish(state, open, ToolOutcome::CancelUnconfirmed, ToolOutput::error(UNCONFIRMED), None)
    };
    let open = state.turn.iter().flat_map(|turn| &turn.calls.open);
    let cell = state.turn.iter().filter_map(cell::pending).flat_map(|_| cell::stopped(false));
    open.map(|open| dismiss(state, open, why).unwrap_or_else(|| unconfirmed(open)))
        .chain(cell)
        .collect()
}

fn unrun(state: &State, open: &OpenCall, why: &str, fault: Option<&SandboxFault>) -> Kind {
    finish(state, open, ToolOutcome::NotRun, ToolOutput::error(format!("Not run: {why}.")), fault)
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

/// A result for the model also carries any loss of the sandbox that it has not heard of.
pub(super) fn finish(
    state: &State,
    open: &OpenCall,
    outcome: ToolOutcome,
    output: ToolOutput,
    fault: Option<&SandboxFault>,
) -> Kind {
    let is_cut = output.text.chars().nth(max_characters(state, open)).is_some();
    let can_read = state.turn.as_ref().is_some_and(|turn| turn.catalog.uses_sandbox());
    // What was held for hooks has been cut already, and the rest is nothing that they have passed.
    let is_saved =
        is_cut && can_read && open.parent.is_none() && !matches!(open.stage, Stage::Returned(_));
    let whole = if is_saved {
        &output.text[..output.text.floor_char_boundary(MAX_WHOLE_BYTES)]
    } else {
        ""
    };
    let whole_text = whole.to_owned();
    let mut result = clipped(state, open, output);
    if is_saved {
        let path = deliveries::result_path(state, &open.call.call_id);
        result.text = format!("[This result is cut; the whole is in {path}]\n{}", result.text);
    }
    if let Some(notice) = state.sandbox.loss_notice(fault).filter(|_| open.parent.is_none()) {
        result.text = format!("{}\n\n{notice}", result.text.trim_end());
    }
    Kind::ToolCallFinished(ToolCallFinished {
        start_sequence: open.start_sequence,
        result: Some(result),
        outcome: outcome.into(),
        parent_call_id: open.parent.clone().unwrap_or_default(),
        whole_text,
    })
}

fn clipped(
    state: &State,
    open: &OpenCall,
    ToolOutput { text, sealed, images, is_error }: ToolOutput,
) -> ToolResult {
    ToolResult {
        call_id: open.call.call_id.clone(),
        text: tools::clip(text, max_characters(state, open)),
        images,
        is_error,
        sealed_text: sealed,
    }
}

fn max_characters(state: &State, open: &OpenCall) -> usize {
    if open.parent.is_some() {
        return MAX_NESTED_RESULT_CHARACTERS;
    }
    let usual = limits::result_characters(state);
    match share_of_step(state) {
        // Instructions with their middle cut out would mislead.
        (share, _) if open.call.name == Builtin::LoadSkill.name() => share,
        (_, 1) => usual,
        (share, _) => share.min(usual),
    }
}

/// One step's results fit in half the room, or they would be pruned before the model saw them.
/// Gives the next one's share, and how many the step has in all.
fn share_of_step(state: &State) -> (usize, usize) {
    let messages = state.conversation.messages().iter().rev();
    let results = messages.take_while(|message| message.role() != Role::Assistant);
    let (count, used) = results
        .filter(|message| message.role() == Role::Tool)
        .fold((0, 0), |(count, used), message| (count + 1, used + size::of_message(message)));
    let open =
        state.turn.iter().flat_map(|turn| &turn.calls.open).filter(|open| open.parent.is_none());
    let open = open.count().max(1);
    let left = (size::room(state.model()) / 2 - used).max(0) as usize * size::BYTES_PER_TOKEN;
    ((left / open).max(MIN_RESULT_CHARACTERS), count + open)
}
