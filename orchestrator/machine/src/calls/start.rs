//! Taking a call through the gate and starting it.

use berth_api::v1::event::Kind;
use berth_api::v1::{ApprovalRequested, Skill, ToolCallDeferred, ToolCallStarted, ToolOutcome};

use super::finish::{self, ToolOutput, finish};
use super::{OpenCall, Run, cell, sealed, session};
use crate::memory::{self, MemoryCall};
use crate::seams::{self, Verdict};
use crate::threads::{self, Prepared};
use crate::tools::{Builtin, Invocation, SessionCall, Source, Tool, WebCall};
use crate::turn::Turn;
use crate::{Effect, EffectId, Events, McpCall, State, Time, ToolRun, Work, hooks, limits};
use crate::{deliveries, skills};

pub fn advance(state: &State, turn: &Turn, now: Time) -> Option<Events> {
    finish::release_held(state, turn)
        .or_else(|| cell::advance(state, turn))
        .or_else(|| session::advance(state, turn))
        .or_else(|| start_next(state, turn, now))
}

fn start_next(state: &State, turn: &Turn, now: Time) -> Option<Events> {
    let open = turn.calls.next(&turn.catalog)?;
    if let Some(limit) = limits::tool_calls(state, turn) {
        return Some(limit);
    }
    let refuse = |outcome, reason: String| {
        Some(vec![finish(state, open, outcome, ToolOutput::error(reason), None)])
    };
    let (call_id, name) = (open.call.call_id.clone(), open.call.name.clone());
    let (tool, arguments_json) = match checked_arguments(turn, open) {
        Ok(checked) => checked,
        Err(problem) => return refuse(ToolOutcome::NotRun, problem),
    };
    let exact = match sealed::exact_arguments(tool, open) {
        Ok(exact) => exact,
        Err(problem) => return refuse(ToolOutcome::NotRun, problem),
    };
    match seams::gate(state, turn, open, &exact) {
        Verdict::Refuse(reason) => return refuse(ToolOutcome::NotRun, reason),
        Verdict::Deny(reason) => {
            return refuse(
                ToolOutcome::PolicyViolation,
                format!("Not run (POLICY_VIOLATION): {reason}"),
            );
        }
        Verdict::Consult(events) => return Some(events).filter(|events| !events.is_empty()),
        Verdict::Ask(reason) if !open.approved => {
            return Some(vec![Kind::ApprovalRequested(ApprovalRequested {
                call_id,
                name,
                arguments_json,
                reason,
            })]);
        }
        Verdict::Ask(_) | Verdict::Allow => {}
    }
    let thread = match turn.session_call(&call_id) {
        Some(SessionCall::SpawnAgent(spawn)) => {
            match threads::prepare(state, turn, &call_id, &arguments_json, &spawn) {
                Prepared::Ready(started) => Some(Kind::ThreadStarted(*started)),
                Prepared::Wait(events) => return Some(events),
                Prepared::Refused(why) => {
                    return refuse(ToolOutcome::NotRun, format!("Not run: {why}."));
                }
            }
        }
        Some(SessionCall::LoadSkill { name }) => match wanted_skill(state, turn, &call_id, &name) {
            Ok(_) => None,
            Err(problem) => return refuse(ToolOutcome::NotRun, problem),
        },
        _ => None,
    };
    let (boot_id, execution_id) = match (&tool.source, cell::addressed(turn, open)) {
        (Source::Client, _) => {
            // A question is only shown.
            let sealed_arguments = if name == Builtin::AskUser.name() {
                Default::default()
            } else {
                sealed::for_client_tool(state, open, &exact)
            };
            return Some(vec![Kind::ToolCallDeferred(ToolCallDeferred {
                sealed_arguments,
                call_id,
                name,
                arguments_json,
            })]);
        }
        (_, Some(cell)) => (cell.boot.id.clone(), cell.execution_id.clone()),
        (source, None) if source.needs_sandbox() => {
            let has_begun = turn.holds_sandbox();
            let Some(boot_id) = state.sandbox.usable_boot(has_begun) else {
                return state.sandbox.request(has_begun);
            };
            if let Some(delivery) = deliveries::first(state) {
                return Some(delivery);
            }
            (boot_id.into(), state.mint(now))
        }
        _ => (String::new(), state.mint(now)),
    };
    let started = Kind::ToolCallStarted(ToolCallStarted { call_id, name, boot_id, execution_id });
    Some([started].into_iter().chain(thread).collect())
}

/// `shown` is the name in the masked arguments.
fn wanted_skill<'a>(
    state: &'a State,
    turn: &Turn,
    call_id: &str,
    shown: &str,
) -> Result<&'a Skill, String> {
    if let Some(SessionCall::LoadSkill { name }) = sealed::exact_session_call(turn, call_id)
        && let Ok(skill) = skills::named(state, &name)
    {
        return Ok(skill);
    }
    skills::named(state, shown)
}

/// The call's tool, and the arguments that it would run with, masked. The error is for the model.
pub fn checked_arguments<'a>(
    turn: &'a Turn,
    open: &OpenCall,
) -> Result<(&'a Tool, String), String> {
    complete(open)?;
    let reachable = || turn.catalog.reachable(open.parent.is_some());
    let Some(tool) = reachable().find(|tool| tool.name() == open.call.name) else {
        let names: Vec<&str> = reachable().map(Tool::name).collect();
        return Err(format!(
            "The tool {:?} does not exist. Your tools are: [{}].",
            open.call.name,
            names.join(", ")
        ));
    };
    let json = &open.call.arguments_json;
    // It is the exact arguments that must fit, except for the tools that take the masked ones.
    let checked = if open.is_sealed() && !matches!(tool.source, Source::Session(_)) {
        tool.constrained(json).map(|arguments| arguments.to_string())
    } else {
        tool.arguments(json)
    };
    Ok((tool, checked.map_err(|problem| format!("Not run: {problem}."))?))
}

fn complete(open: &OpenCall) -> Result<(), String> {
    if open.call.incomplete {
        return Err("Not run: your reply reached its length limit and the arguments were cut off. Do the work in smaller calls.".into());
    }
    Ok(())
}

pub fn pending(state: &State) -> impl Iterator<Item = (EffectId, Effect)> {
    state.turn.iter().flat_map(move |turn| {
        let calls = turn.calls.running().filter_map(move |(open, run)| {
            let cancelled = open.cancelled || turn.stopping.is_some() || cell::is_stop(open);
            Some((run.id, Effect { work: work(state, turn, open, run)?, cancelled }))
        });
        calls.chain(cell::pending(turn))
    })
}

fn work(state: &State, turn: &Turn, open: &OpenCall, run: &Run) -> Option<Work> {
    let (call_id, timeout) = (open.call.call_id.clone(), limits::command_timeout(state));
    let tool =
        turn.catalog.reachable(open.parent.is_some()).find(|it| it.name() == open.call.name)?;
    if let Source::Session(_) = tool.source {
        return session_work(state, turn, &call_id, run);
    }
    let arguments_json = sealed::exact_arguments(tool, open).ok()?;
    Some(match &tool.source {
        Source::Sandbox(builtin) => {
            let invocation = Invocation::parse(*builtin, &arguments_json).ok()?;
            let (boot, timeout) = (run.boot.clone()?, invocation.timeout().unwrap_or(timeout));
            Work::RunTool(ToolRun {
                cell: cell::plan(state, turn, open, run, timeout),
                is_live: !hooks::holds_result(state, &open.call.name) && open.parent.is_none(),
                is_nested: open.parent.is_some(),
                start_sequence: open.start_sequence,
                sandbox: boot.sandbox,
                boot_id: boot.id,
                execution_id: run.execution_id.clone(),
                call_id,
                invocation,
                timeout,
            })
        }
        Source::Web(builtin) => {
            Work::UseWeb { call: WebCall::parse(*builtin, &arguments_json).ok()?, call_id, timeout }
        }
        Source::Mcp { server, tool: name } => Work::CallMcp(McpCall {
            server: server.clone(),
            boot: run.boot.clone(),
            tool: name.clone(),
            read_only: tool.read_only,
            is_nested: open.parent.is_some(),
            call_id,
            arguments_json,
            timeout,
        }),
        Source::Session(_) | Source::Client => return None,
    })
}

fn session_work(state: &State, turn: &Turn, call_id: &str, run: &Run) -> Option<Work> {
    let call = match turn.session_call(call_id)? {
        SessionCall::LoadSkill { name } => {
            let skill = wanted_skill(state, turn, call_id, &name).ok()?.clone();
            let folder = turn.catalog.uses_sandbox().then(|| skills::folder(state, &skill));
            return Some(Work::LoadSkill { skill, folder });
        }
        SessionCall::MemorySearch { query } => MemoryCall::Search { query },
        SessionCall::MemorySave { text } => MemoryCall::Save { text },
        SessionCall::MemoryForget { memory_id } => MemoryCall::Forget { memory_id },
        SessionCall::SpawnAgent(_)
        | SessionCall::CheckAgent { .. }
        | SessionCall::UpdateGoal { .. } => return None,
    };
    Some(Work::UseMemory {
        scope: memory::scope(state)?,
        execution_id: run.execution_id.clone(),
        call,
    })
}
