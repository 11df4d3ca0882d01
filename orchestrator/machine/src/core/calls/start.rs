//! Takes a call through the gate, starts it, and derives the work of the calls that are running.

use berth_api::v1::event::Kind;
use berth_api::v1::{ApprovalRequested, ToolCallDeferred, ToolCallStarted, ToolOutcome};
use prost::bytes::Bytes;

use super::finish::{self, ToolOutput, UNKNOWN, finish};
use super::{Call, OpenCall, Run, cell, job, truncation, waiting};
use crate::core::effect::ToolRun;
use crate::core::feature::{Verdict, consult};
use crate::core::tools::{CellAction, Invocation, Prepared, Source};
use crate::core::{Boundary, Effect, EffectId, Events, State, Time, Turn, Work, limits};

/// The next events for the turn's open calls.
pub fn advance(state: &State, turn: &Turn, now: Time) -> Option<Events> {
    finish::release_held(state, turn)
        .or_else(|| cell::advance(state, turn))
        .or_else(|| answer_running(state, turn))
        .or_else(|| start_next(state, turn, now))
}

/// Moves on the first running call whose handler can answer it with no effect.
pub(super) fn answer_running(state: &State, turn: &Turn) -> Option<Events> {
    turn.calls.running().find_map(|(open, _)| {
        let tool = turn.catalog(state).get(&open.call.name)?;
        // The key was lost with an earlier driver, so there is nothing to re-attach with.
        if open.written().is_none() && !tool.takes_masked_arguments {
            let output = ToolOutput::error(UNKNOWN);
            return Some(vec![finish(state, open, ToolOutcome::Unknown, output, None)]);
        }
        let Source::Feature(handler) = &tool.source else { return None };
        handler.answer(state, turn, &Call::check(state, turn, open).ok()?)
    })
}

/// Ends the running calls that this build cannot run, because the one that started them had another
/// tool or other rules for its arguments. They would otherwise never get a result.
pub fn abandon_unrunnable(state: &State) -> Events {
    let Some(turn) = &state.turn else { return Vec::new() };
    let unrunnable =
        turn.calls.running().filter(|(open, _)| Call::check(state, turn, open).is_err());
    let unknown =
        |open| finish(state, open, ToolOutcome::Unknown, ToolOutput::error(UNKNOWN), None);
    unrunnable.map(|(open, _)| unknown(open)).collect()
}

fn start_next(state: &State, turn: &Turn, now: Time) -> Option<Events> {
    let open = turn.calls.next()?;
    // A call that returns with an answer has been counted and allowed, and has run in part.
    let is_new = open.exchange.is_none();
    if is_new && let Some(limit) = limits::tool_calls(state, turn) {
        return Some(limit);
    }
    let refuse = |outcome, reason: String| {
        let (outcome, reason) =
            if is_new { (outcome, reason) } else { (ToolOutcome::Unknown, UNKNOWN.into()) };
        Some(vec![finish(state, open, outcome, ToolOutput::error(reason), None)])
    };

    // 1. The tool exists and the arguments fit it.
    let checked = Call::check(state, turn, open).and_then(|call| Ok((call.exact()?, call)));
    let (exact, call) = match checked {
        Ok((exact, call)) => (exact.to_string(), call),
        Err(problem) => return refuse(ToolOutcome::NotRun, problem.to_string()),
    };

    // 2. The gate allows it. A person is asked last, and so approves exactly what will run.
    let invocation = call.invocation();
    let own = match &invocation {
        Some(Invocation::Bash(bash)) => job::gate(state, bash),
        Some(Invocation::Python { running_cell, .. }) => cell::gate(turn, *running_cell),
        Some(Invocation::File(_)) | None => Verdict::Allow,
    };
    let verdicts = state.features().map(|feature| feature.gate(state, turn, open, &exact));
    let verdicts = [own].into_iter().chain(verdicts);
    match if is_new { Verdict::strictest(verdicts) } else { Verdict::Allow } {
        Verdict::Refuse(reason) => return refuse(ToolOutcome::NotRun, reason),
        Verdict::Deny(reason) => {
            let text = format!("Not run (POLICY_VIOLATION): {reason}");
            return refuse(ToolOutcome::PolicyViolation, text);
        }
        Verdict::Consult(events) => return Some(events),
        Verdict::Ask(reason) if !open.approved => return Some(vec![ask(&call, reason)]),
        Verdict::Ask(_) | Verdict::Allow => {}
    }

    // 3. Whatever runs it is ready.
    let prepared = match &call.tool.source {
        Source::Client => return Some(vec![defer(state, &call, &exact)]),
        Source::Sandbox(_) => Prepared::Ready(Vec::new()),
        Source::Feature(handler) => handler.prepare(state, turn, &call),
    };
    let following = match prepared {
        Prepared::Ready(events) => events,
        Prepared::Wait(events) => return Some(events),
        Prepared::Refused(text) => return refuse(ToolOutcome::NotRun, text),
    };

    // 4. So is the sandbox, if the call needs it.
    let cell = invocation.and_then(|invocation| cell::addressed(turn, &invocation));
    let (boot_id, execution_id) = if let Some(cell) = cell {
        (cell.boot.id.clone(), cell.execution_id.clone())
    } else if call.tool.needs_sandbox() {
        let has_begun = turn.holds_sandbox(state);
        let Some(boot_id) = state.workspace.usable_boot(has_begun) else {
            return state.workspace.request(has_begun);
        };
        if let Some(events) = consult(Boundary::BeforeSandboxCall, state, turn) {
            return Some(events);
        }
        (boot_id.into(), state.unique_id(now))
    } else {
        (String::new(), state.unique_id(now))
    };

    let started = Kind::ToolCallStarted(ToolCallStarted {
        call_id: call.id().into(),
        name: call.tool.name().into(),
        boot_id,
        execution_id,
        only_reads_files: call.tool.sandbox_tool().is_some_and(|tool| tool.is_read_only()),
        delegated: call.tool.delegates,
    });
    Some([started].into_iter().chain(following).collect())
}

fn ask(call: &Call, reason: String) -> Kind {
    Kind::ApprovalRequested(ApprovalRequested {
        call_id: call.id().into(),
        name: call.tool.name().into(),
        arguments_json: call.masked.to_string(),
        reason,
        is_client_tool: matches!(call.tool.source, Source::Client),
    })
}

/// Hands a call to the client, which gets the exact arguments if it is to run them.
fn defer(state: &State, call: &Call, exact: &str) -> Kind {
    let needs_exact = call.open.is_sealed() && !call.tool.takes_masked_arguments;
    Kind::ToolCallDeferred(ToolCallDeferred {
        call_id: call.id().into(),
        name: call.tool.name().into(),
        arguments_json: call.masked.to_string(),
        sealed_arguments: if needs_exact { state.seal(exact) } else { Bytes::new() },
    })
}

pub fn pending(state: &State) -> impl Iterator<Item = (EffectId, Effect)> {
    state.turn.iter().flat_map(move |turn| {
        let calls = turn.calls.running().filter_map(move |(open, run)| {
            let work = work(state, turn, open, run)?;
            let stops_cell = matches!(&work, Work::RunTool(run) if run.invocation.cell_action() == Some(CellAction::Stop));
            let cancelled = open.cancelled || turn.stopping.is_some() || stops_cell;
            Some((run.id, Effect { work, cancelled }))
        });
        calls.chain(cell::pending(turn))
    })
}

fn work(state: &State, turn: &Turn, open: &OpenCall, run: &Run) -> Option<Work> {
    let call = Call::check(state, turn, open).ok()?;
    let tool = match &call.tool.source {
        Source::Sandbox(tool) => *tool,
        Source::Feature(handler) => return handler.work(state, turn, &call),
        Source::Client => return None,
    };
    let invocation = Invocation::parse(tool, &call.exact().ok()?).ok()?;
    let job = job::addressed(state, &invocation);
    let shown = match job {
        Some(job) => job.record.shown,
        None => cell::begun(turn, run).map(|cell| cell.shown),
    };
    let boot = run.boot.clone()?;
    Some(Work::RunTool(ToolRun {
        call_id: call.id().into(),
        cell: cell::plan(state, turn, open, run),
        job: job.map(job::Job::plan),
        shown: shown.unwrap_or_default(),
        yield_at: waiting::yield_at(state, &call, &invocation, run),
        timeout: waiting::timeout(state, &invocation),
        is_live: !finish::is_held(state, open) && open.parent.is_none(),
        is_nested: open.parent.is_some(),
        start_sequence: open.start_sequence,
        max_result_characters: truncation::max_characters(state, open),
        sandbox: boot.sandbox,
        boot_id: boot.id,
        execution_id: run.execution_id.clone(),
        invocation,
    }))
}
