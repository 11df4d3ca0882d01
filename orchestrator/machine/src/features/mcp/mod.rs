//! The tools of the agent's MCP servers.
//!
//! Each server is asked for its tools once and the answer is logged, so a session's tools do not
//! change under it. A server that fails is asked again in the next turn.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::mcp_server::Transport;
use berth_api::v1::{McpListingFinished, McpListingStarted, McpServer, McpTool, ToolDefinition};

use crate::core::calls::Call;
use crate::core::effect::{self, Completion, Recoverable};
use crate::core::notice::notice;
use crate::core::slots::slot;
use crate::core::tools::{Handler, Source, Tool};
use crate::core::workspace::Boot;
use crate::core::{Activity, Boundary, Entry, Feature, Ruling, State, Turn, limits};
use crate::core::{Effect, EffectId, EffectResult, Events};

const MAX_NAME_BYTES: usize = 64;

pub(crate) struct Mcp;

#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// Retried. `boot` is where a stdio server runs.
    List { server: McpServer, boot: Option<Boot> },
    /// Retried if it is read-only. Otherwise its result is unknown. It ends as `ToolEnded`.
    Call(McpCall),
}

#[derive(Clone, Debug, PartialEq)]
pub struct McpCall {
    pub call_id: String,
    pub server: McpServer,
    /// Where a stdio server runs.
    pub boot: Option<Boot>,
    /// The server's own name for the tool.
    pub tool: String,
    pub arguments_json: String,
    pub read_only: bool,
    /// Whether a cell made the call.
    pub is_nested: bool,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum WorkResult {
    Listed(Vec<McpTool>),
    NotListed { error: String },
}

impl Recoverable for Work {
    fn is_worth_finishing(&self) -> bool {
        matches!(self, Self::Call(call) if !call.read_only)
    }

    fn failure(&self, _: String) -> Option<EffectResult> {
        None
    }
}

impl Completion for WorkResult {}

/// Each server's tools, by its name.
#[derive(Clone, Debug, Default, PartialEq)]
struct Listed(BTreeMap<String, Vec<McpTool>>);
slot!(Listed, Lineage);

/// The servers that this turn has asked, and that have given no tools.
#[derive(Clone, Debug, Default, PartialEq)]
struct Asked(BTreeMap<String, Request>);
slot!(Asked, Turn);

#[derive(Clone, Debug, PartialEq)]
enum Request {
    InFlight(EffectId, Option<Boot>),
    Failed,
}

impl Feature for Mcp {
    fn apply(&self, state: &mut State, entry: Entry) {
        match entry.kind {
            Kind::McpListingStarted(started) => {
                let request = Request::InFlight(entry.id, state.workspace.boot());
                state.get_mut::<Asked>().0.insert(started.server.clone(), request);
            }
            Kind::McpListingFinished(McpListingFinished { server, tools, error }) => {
                if error.is_empty() {
                    state.get_mut::<Asked>().0.remove(server);
                    state.get_mut::<Listed>().0.insert(server.clone(), tools.clone());
                } else {
                    state.get_mut::<Asked>().0.insert(server.clone(), Request::Failed);
                }
                state.refresh_tools();
            }
            _ => {}
        }
    }

    fn rule(&self, at: Boundary, state: &State, _: &Turn) -> Ruling {
        if at != Boundary::PrepareStep {
            return Ruling::Pass;
        }
        let Some(server) = unasked(state).next() else {
            return if in_flight(state).next().is_some() { Ruling::WAIT } else { Ruling::Pass };
        };
        if runs_in_sandbox(server)
            && let Some(events) = state.workspace.await_running(state.activity().shares_sandbox)
        {
            return Ruling::Emit(events);
        }
        let server = server.name.clone();
        Ruling::Emit(vec![Kind::McpListingStarted(McpListingStarted { server })])
    }

    fn pending(&self, state: &State, effects: &mut Vec<(EffectId, Effect)>) {
        for (id, server, boot) in in_flight(state) {
            let work = Work::List { server: server.clone(), boot: boot.clone() };
            effects.push((id, Effect::new(work)));
        }
    }

    fn settle(&self, state: &State, id: EffectId, result: EffectResult) -> Events {
        let Some((_, server, _)) = in_flight(state).find(|(asked, ..)| *asked == id) else {
            return Vec::new();
        };
        let server = server.name.clone();
        match result.get().cloned() {
            Some(WorkResult::Listed(tools)) => {
                let finished = McpListingFinished { server, tools, error: String::new() };
                vec![Kind::McpListingFinished(finished)]
            }
            Some(WorkResult::NotListed { error }) => {
                let text = format!("The tools of {server:?} are unavailable in this turn: {error}");
                let finished = McpListingFinished { server, tools: Vec::new(), error };
                vec![Kind::McpListingFinished(finished), notice("mcp", text)]
            }
            None => Vec::new(),
        }
    }

    fn activity(&self, state: &State, activity: &mut Activity) {
        activity.needs_sandbox |= unasked(state).any(runs_in_sandbox);
    }

    fn discovered_tools(&self, state: &State) -> Vec<Tool> {
        let Listed(listed) = state.get();
        let tools = state.agent.mcp_servers.iter().flat_map(|server| {
            listed.get(&server.name).into_iter().flatten().filter_map(|it| tool(server, it))
        });
        tools.collect()
    }
}

/// The tool, under a name that every provider accepts.
fn tool(server: &McpServer, listed: &McpTool) -> Option<Tool> {
    let definition = listed.definition.clone()?;
    let mut name = format!("{}__{}", server.name, definition.name)
        .replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    name.truncate(MAX_NAME_BYTES);
    let source = Source::handler(Remote { server: server.clone(), tool: definition.name.clone() });
    let definition = ToolDefinition { name, ..definition };
    Some(Tool { read_only: listed.read_only, ..Tool::external(definition, source) })
}

struct Remote {
    server: McpServer,
    tool: String,
}

impl Handler for Remote {
    fn needs_sandbox(&self) -> bool {
        runs_in_sandbox(&self.server)
    }

    fn work(&self, state: &State, _: &Turn, call: &Call) -> Option<effect::Work> {
        let call = McpCall {
            call_id: call.id().into(),
            server: self.server.clone(),
            boot: call.boot().cloned(),
            tool: self.tool.clone(),
            arguments_json: call.exact().ok()?.to_string(),
            read_only: call.tool.read_only,
            is_nested: call.open.parent.is_some(),
            timeout: limits::request_timeout(state),
        };
        Some(Work::Call(call).into())
    }
}

fn runs_in_sandbox(server: &McpServer) -> bool {
    matches!(server.transport, Some(Transport::Command(_)))
}

fn unasked(state: &State) -> impl Iterator<Item = &McpServer> {
    state.agent.mcp_servers.iter().filter(|McpServer { name, .. }| {
        !state.get::<Listed>().0.contains_key(name) && !state.get::<Asked>().0.contains_key(name)
    })
}

fn in_flight(state: &State) -> impl Iterator<Item = (EffectId, &McpServer, &Option<Boot>)> {
    state.agent.mcp_servers.iter().filter_map(|server| {
        let Request::InFlight(id, boot) = state.get::<Asked>().0.get(&server.name)? else {
            return None;
        };
        Some((*id, server, boot))
    })
}
