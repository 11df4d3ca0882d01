//! The frozen reader of format 1: events that do not record the decisions that replay depends on.
//!
//! Berth 0.1.0 made those decisions again on every replay. This module makes them exactly as that
//! release did, and writes them into a copy of the event, so the rest of the machine sees only the
//! current format. Stored events are never rewritten, and one log may mix both formats.
//! (`keeps_baseline`, which 0.1.0 also lacked, needs no reader: unset is one of its two meanings.)
//!
//! **Do not update this file when tools, texts or defaults change.** It has its own copy of every
//! such fact, and uses nothing of the core's but the recorded state.

#[cfg(test)]
mod tests;
mod tools;

use std::collections::BTreeMap;
use std::time::Duration;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    Event, HookCalled, HookPoint, ModelCallFailed, ModelFailure, ThreadParent, ThreadStarted,
    ThreadTask, ToolCallFinished,
};
use serde_json::Value;

use self::tools::{Catalog, Source};
use crate::core::model::Step;
use crate::core::slots::slot;
use crate::core::{State, Time};

/// The facts that a turn's tools depended on, besides the session's configuration.
#[derive(Clone, Debug, Default, PartialEq)]
struct Seen {
    has_had_goal: bool,
    /// By MCP server: each tool's own name, and whether it is read-only.
    listings: BTreeMap<String, Vec<(String, bool)>>,
    /// How many speeches the turn has started.
    speeches: usize,
}
slot!(Seen, Lineage);

/// Takes every event, of any format. Returns a replacement if the event lacks something.
pub fn upgrade(state: &mut State, event: &Event) -> Option<Event> {
    let kind = event.kind.as_ref()?;
    observe(state, kind);
    if event.format != 0 {
        return None;
    }
    let kind = complete(state, kind, event.time.unwrap_or_default().into())?;
    Some(Event { kind: Some(kind), ..*event })
}

fn observe(state: &mut State, kind: &Kind) {
    match kind {
        Kind::GoalChanged(_) => state.get_mut::<Seen>().has_had_goal = true,
        Kind::McpListingFinished(finished) if finished.error.is_empty() => {
            let tools = finished.tools.iter();
            let tools =
                tools.filter_map(|it| Some((it.definition.as_ref()?.name.clone(), it.read_only)));
            state.get_mut::<Seen>().listings.insert(finished.server.clone(), tools.collect());
        }
        Kind::TurnStarted(_) => state.get_mut::<Seen>().speeches = 0,
        Kind::SpeechStarted(_) => state.get_mut::<Seen>().speeches += 1,
        _ => {}
    }
}

fn complete(state: &State, kind: &Kind, time: Time) -> Option<Kind> {
    let catalog = Catalog::of(state, state.get());
    Some(match kind {
        Kind::ModelCallFinished(reply) => {
            let ids = reply.content.iter().filter_map(|part| match &part.block {
                Some(Block::ToolCall(call)) if catalog.overlaps(&call.name) => {
                    Some(call.call_id.clone())
                }
                _ => None,
            });
            let ids = Vec::from_iter(ids);
            if ids.is_empty() {
                return None;
            }
            let mut reply = reply.clone();
            reply.concurrent_call_ids = ids;
            Kind::ModelCallFinished(reply)
        }
        Kind::CellCalledTool(called) => {
            let mut called = called.clone();
            called.concurrent = catalog.overlaps(&called.call.as_ref()?.name);
            Kind::CellCalledTool(called)
        }
        Kind::ModelCallFailed(failed) => Kind::ModelCallFailed(ModelCallFailed {
            backoff: backoff(state, failed, time)?.try_into().ok(),
            ..failed.clone()
        }),
        Kind::ToolCallStarted(started) => {
            let mut started = started.clone();
            started.only_reads_files = ["read", "glob", "grep"].contains(&&*started.name);
            started.delegated = ["spawn_agent", "check_agent"].contains(&&*started.name);
            Kind::ToolCallStarted(started)
        }
        Kind::ToolCallFinished(finished) => {
            Kind::ToolCallFinished(result(state, &catalog, finished)?)
        }
        Kind::HookCalled(called) => {
            if !matches!(called.point(), HookPoint::BeforeTool | HookPoint::AfterTool) {
                return None;
            }
            let call = &state.open_call(&called.subject)?.call;
            let arguments_json = catalog.arguments(&call.name, &call.arguments_json)?.to_string();
            Kind::HookCalled(HookCalled { arguments_json, ..called.clone() })
        }
        Kind::ResultsPruned(pruned) => {
            let mut pruned = pruned.clone();
            pruned.note = "[This old result was removed to save room.]".into();
            pruned.min_bytes = 200;
            Kind::ResultsPruned(pruned)
        }
        Kind::ThreadStarted(started) => Kind::ThreadStarted(ThreadStarted {
            task: Some(task(state, &catalog, started)?),
            ..started.clone()
        }),
        _ => return None,
    })
}

fn backoff(state: &State, failed: &ModelCallFailed, time: Time) -> Option<Duration> {
    let Step::InFlight { failures, .. } = state.turn.as_ref()?.step else { return None };
    if matches!(failed.failure(), ModelFailure::Abandoned | ModelFailure::ContextOverflow) {
        return None;
    }
    let base = Duration::from_millis(500) * (1 << failures.clamp(0, 8));
    let usual = base + base * time.0.rem_euclid(250) as u32 / 1_000;
    let asked = failed.retry_after.filter(|span| span.seconds >= 0 && span.nanos >= 0);
    let asked = asked.and_then(|span| Duration::try_from(span).ok()).filter(|it| !it.is_zero());
    Some(asked.unwrap_or(usual).min(Duration::from_secs(60)))
}

fn result(state: &State, catalog: &Catalog, old: &ToolCallFinished) -> Option<ToolCallFinished> {
    let result = old.result.as_ref()?;
    let open = state.open_call(&result.call_id)?;
    let name = &open.call.name;
    let ends_turn = !result.is_error && open.parent.is_none() && catalog.ends_turn(name);
    let loads_skill = !result.is_error && name == "load_skill";
    if !ends_turn && !loads_skill && old.whole_text.is_empty() {
        return None;
    }
    let mut new = ToolCallFinished { ends_turn, ..old.clone() };
    if loads_skill && catalog.source(name) == Some(Source::BuiltIn) {
        let json = open.written().unwrap_or(&open.call.arguments_json);
        new.record = catalog.arguments(name, json).map(|it| text(&it, "name"))?;
    }
    if !old.whole_text.is_empty() {
        let own =
            if state.workspace.is_borrowed() { format!("{}/", state.id) } else { String::new() };
        new.whole_text_path = format!("/home/user/.berth/results/{own}{}.txt", result.call_id);
    }
    Some(new)
}

fn task(state: &State, catalog: &Catalog, started: &ThreadStarted) -> Option<ThreadTask> {
    let arguments: Value = serde_json::from_str(&started.arguments_json).ok()?;
    let agent_id = text(&arguments, "agent");
    let written = state.open_call(&started.call_id).and_then(|open| open.written());
    let exact = written.and_then(|json| catalog.arguments("spawn_agent", json));
    let exact_agent_id = exact.map(|exact| text(&exact, "agent")).filter(|it| *it != agent_id);

    let scope = text(&arguments, "tools");
    let profile = match state.created.policy.as_str() {
        "" => "default",
        name => name,
    };
    let above = state.created.parent.as_ref();
    let mut policies = above.map(|parent| parent.policies.clone()).unwrap_or_default();
    policies.extend(state.agent.policies.get(profile).cloned());
    if !["read_only", "full", ""].contains(&scope.as_str()) {
        policies.extend(state.agent.policies.get(&scope).cloned());
    }
    let parent = ThreadParent {
        session_id: state.created.session_id.clone(),
        thread: started.thread,
        depth: above.map_or(0, |parent| parent.depth) + 1,
        sandbox: if started.shares_workspace { state.workspace.placement().cloned() } else { None },
        allowed_tools: catalog.names(scope == "read_only"),
        policies,
    };
    Some(ThreadTask {
        prompt: text(&arguments, "prompt"),
        agent_id,
        sealed_agent_id: exact_agent_id.map(|it| state.seal(&it)).unwrap_or_default(),
        tool_scope: scope,
        model_name: text(&arguments, "model"),
        parent: Some(parent),
    })
}

fn text(arguments: &Value, name: &str) -> String {
    arguments[name].as_str().unwrap_or_default().into()
}
