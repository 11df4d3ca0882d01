//! Tool calls. Each gets exactly one result: on success, denial, interrupt and crash alike.

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    Image, ModelCallFinished, StopReason, ToolCall, ToolCallCancelling, ToolCallFinished,
    ToolCallRequeued, ToolCallStarted, ToolOutcome, ToolResult, TurnStopping,
};

use crate::seams::{self, Verdict};
use crate::tools::{self, Invocation};
use crate::turn::{Turn, stop_running};
use crate::{
    Effect, EffectId, Events, Rejection, SandboxFault, State, Time, ToolRun, Work, limits, sandbox,
};

/// How often a call may find its sandbox gone before the turn gives up.
const MAX_REQUEUES: u32 = 3;

const UNKNOWN: &str = "The outcome is unknown: the sandbox was lost while this call was in flight. \
    It may have run in whole, in part or not at all, and it was not run again. Check before repeating it.";
const UNCONFIRMED: &str = "This call was cancelled, but the sandbox did not confirm that it stopped. Its outcome is unknown.";

/// The calls of the last reply that have no result yet, in the model's order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Calls(Vec<OpenCall>);

#[derive(Clone, Debug, PartialEq)]
struct OpenCall {
    call: ToolCall,
    run: Option<Run>,
    requeues: u32,
}

#[derive(Clone, Debug, PartialEq)]
struct Run {
    id: EffectId,
    boot_id: String,
    execution_id: String,
    cancelled: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CallEnd {
    Ran(ToolOutput),
    /// Killed, with what it had printed.
    Cancelled(ToolOutput),
    CancelUnconfirmed,
    /// It certainly had no effect, so it may start again.
    Undelivered,
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolOutput {
    pub text: String,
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

impl Calls {
    pub fn apply(&mut self, kind: &Kind, id: EffectId) {
        match kind {
            Kind::ModelCallFinished(reply) => {
                self.0.extend(of(reply).map(|call| OpenCall {
                    call: call.clone(),
                    run: None,
                    requeues: 0,
                }));
            }
            Kind::ToolCallStarted(started) => self.change(&started.call_id, |open| {
                open.run = Some(Run {
                    id,
                    boot_id: started.boot_id.clone(),
                    execution_id: started.execution_id.clone(),
                    cancelled: false,
                });
            }),
            Kind::ToolCallCancelling(cancelling) => self.change(&cancelling.call_id, |open| {
                open.run.iter_mut().for_each(|run| run.cancelled = true);
            }),
            Kind::ToolCallRequeued(requeued) => self.change(&requeued.call_id, |open| {
                open.run = None;
                open.requeues += 1;
            }),
            Kind::ToolCallFinished(ToolCallFinished { result: Some(result), .. }) => {
                self.0.retain(|open| open.call.call_id != result.call_id);
            }
            _ => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn are_all_cut_off(&self) -> bool {
        !self.is_empty() && self.0.iter().all(|open| open.call.incomplete)
    }

    pub fn is_running(&self) -> bool {
        self.running().next().is_some()
    }

    fn running(&self) -> impl Iterator<Item = (&OpenCall, &Run)> {
        self.0.iter().filter_map(|open| Some((open, open.run.as_ref()?)))
    }

    /// Calls run one at a time, since each may depend on the one before.
    fn next(&self) -> Option<&OpenCall> {
        self.0.first().filter(|open| open.run.is_none())
    }

    fn change(&mut self, call_id: &str, change: impl FnOnce(&mut OpenCall)) {
        self.0.iter_mut().find(|open| open.call.call_id == call_id).map(change);
    }
}

pub fn of(reply: &ModelCallFinished) -> impl Iterator<Item = &ToolCall> {
    reply.content.iter().filter_map(|part| match &part.block {
        Some(Block::ToolCall(call)) => Some(call),
        _ => None,
    })
}

pub fn advance(state: &State, turn: &Turn, now: Time) -> Option<Events> {
    let open = turn.calls.next()?;
    let refuse = |reason: String| {
        Some(vec![finish(state, open, ToolOutcome::NotRun, ToolOutput::error(reason), None)])
    };
    if let Verdict::Deny(reason) = seams::gate(state, turn, &open.call) {
        return refuse(reason);
    }
    if let Err(problem) = Invocation::parse(&open.call) {
        return refuse(problem.to_string());
    }
    if let Some(limit) = limits::tool_calls(state, turn) {
        return Some(limit);
    }
    let Some(boot_id) = state.sandbox.usable_boot() else { return state.sandbox.request() };
    let (call_id, name) = (open.call.call_id.clone(), open.call.name.clone());
    Some(vec![Kind::ToolCallStarted(ToolCallStarted {
        call_id,
        name,
        boot_id: boot_id.into(),
        execution_id: state.mint(now),
    })])
}

/// Gives the next call its result without running it, because the turn is stopping.
pub fn skip_next(state: &State, turn: &Turn, stopping: &TurnStopping) -> Option<Events> {
    let output = ToolOutput::error(format!("Not run: {}.", stopping.error));
    Some(vec![finish(state, turn.calls.next()?, ToolOutcome::NotRun, output, None)])
}

pub fn cancel(state: &State, call_id: &str) -> Result<Events, Rejection> {
    let mut calls = state.turn.iter().flat_map(|turn| &turn.calls.0);
    let open = calls.find(|open| open.call.call_id == call_id).ok_or(Rejection::NoSuchOpenCall)?;
    Ok(match &open.run {
        None => vec![cancelled_unrun(state, open, None)],
        Some(run) if run.cancelled => Vec::new(),
        Some(_) => vec![Kind::ToolCallCancelling(ToolCallCancelling { call_id: call_id.into() })],
    })
}

pub fn pending(state: &State) -> impl Iterator<Item = (EffectId, Effect)> {
    state.turn.iter().flat_map(move |turn| {
        turn.calls.running().filter_map(move |(open, run)| {
            let invocation = Invocation::parse(&open.call).ok()?;
            let work = Work::RunTool(ToolRun {
                call_id: open.call.call_id.clone(),
                timeout: invocation.timeout().unwrap_or(limits::command_timeout(state)),
                invocation,
                sandbox: state.sandbox.location()?,
                boot_id: run.boot_id.clone(),
                execution_id: run.execution_id.clone(),
            });
            Some((run.id, Effect { work, cancelled: run.cancelled || turn.stopping.is_some() }))
        })
    })
}

pub fn ended(state: &State, id: EffectId, end: CallEnd, fault: Option<SandboxFault>) -> Events {
    let mut running = state.turn.iter().flat_map(|turn| turn.calls.running());
    let Some((open, run)) = running.find(|(_, run)| run.id == id) else { return Vec::new() };
    let mut events = fault.as_ref().map(|fault| sandbox::faulted(state, fault)).unwrap_or_default();
    let result = |outcome, output| finish(state, open, outcome, output, fault.as_ref());
    let is_requeued = end == CallEnd::Undelivered;
    events.push(match end {
        CallEnd::Ran(output) => result(ToolOutcome::Ran, output),
        CallEnd::Cancelled(output) => result(ToolOutcome::Cancelled, output),
        CallEnd::CancelUnconfirmed => {
            result(ToolOutcome::CancelUnconfirmed, ToolOutput::error(UNCONFIRMED))
        }
        CallEnd::Unknown => result(ToolOutcome::Unknown, ToolOutput::error(UNKNOWN)),
        CallEnd::Undelivered if run.cancelled => cancelled_unrun(state, open, fault.as_ref()),
        CallEnd::Undelivered => {
            Kind::ToolCallRequeued(ToolCallRequeued { call_id: open.call.call_id.clone() })
        }
    });
    if open.requeues >= MAX_REQUEUES
        && is_requeued
        && !matches!(fault, Some(SandboxFault::Broken(_)))
    {
        let error = "the sandbox keeps stopping; see the sandbox service's log";
        events.extend(stop_running(state, StopReason::SandboxError, error));
    }
    events
}

/// Gives up on the running calls without hearing how they ended.
pub fn abandon(state: &State) -> Events {
    let running = state.turn.iter().flat_map(|turn| turn.calls.running());
    running
        .map(|(open, _)| {
            finish(
                state,
                open,
                ToolOutcome::CancelUnconfirmed,
                ToolOutput::error(UNCONFIRMED),
                None,
            )
        })
        .collect()
}

pub fn complete(_: &State, _: &Turn, call: &ToolCall) -> Verdict {
    if !call.incomplete {
        return Verdict::Allow;
    }
    Verdict::Deny("Not run: your reply reached its length limit and the arguments were cut off. Do the work in smaller calls.".into())
}

pub fn offered(state: &State, _: &Turn, call: &ToolCall) -> Verdict {
    let names: Vec<&str> =
        state.context.opened.tools.iter().map(|tool| tool.name.as_str()).collect();
    if names.contains(&call.name.as_str()) {
        return Verdict::Allow;
    }
    Verdict::Deny(format!(
        "The tool {:?} does not exist. Your tools are: [{}].",
        call.name,
        names.join(", ")
    ))
}

fn cancelled_unrun(state: &State, open: &OpenCall, fault: Option<&SandboxFault>) -> Kind {
    finish(
        state,
        open,
        ToolOutcome::NotRun,
        ToolOutput::error("Not run: the user cancelled this call."),
        fault,
    )
}

/// Every result also carries any loss of the sandbox that the model has not heard of.
fn finish(
    state: &State,
    open: &OpenCall,
    outcome: ToolOutcome,
    output: ToolOutput,
    fault: Option<&SandboxFault>,
) -> Kind {
    let mut text = tools::clip(output.text, limits::result_characters(state));
    if let Some(notice) = state.sandbox.loss_notice(fault) {
        text = format!("{}\n\n{notice}", text.trim_end());
    }
    let result = ToolResult {
        call_id: open.call.call_id.clone(),
        text,
        images: output.images,
        is_error: output.is_error,
    };
    Kind::ToolCallFinished(ToolCallFinished {
        start_sequence: open.run.as_ref().map_or(0, |run| run.id.0),
        result: Some(result),
        outcome: outcome.into(),
    })
}
