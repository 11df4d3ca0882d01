//! The tools, resources and instructions of the agent's MCP servers.
//!
//! Each server is asked for its tools once and the answer is logged, so a session's tools do not
//! change under it. A server that fails is asked again in the next turn.

mod listing;
mod names;
#[cfg(test)]
mod tests;
mod tools;

use std::collections::BTreeMap;
use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::mcp_server::Transport;
use berth_api::v1::{McpListingFinished, McpListingStarted, McpServer, SessionUpdated};

use crate::core::calls::input::Exchange;
use crate::core::effect::{Completion, Recoverable};
use crate::core::feature::Sections;
use crate::core::notice::notice;
use crate::core::slots::slot;
use crate::core::tools::Tool;
use crate::core::workspace::Boot;
use crate::core::{Activity, Boundary, Entry, Feature, Ruling, State, Turn};
use crate::core::{Effect, EffectId, EffectResult, Events};

pub(crate) struct Mcp;

#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// Retried. `boot` is where a stdio server runs.
    List { server: McpServer, boot: Option<Boot> },
    /// Retried if it is read-only. Otherwise its result is unknown. It ends as `ToolEnded`.
    /// A call that asks for input has one of these for each segment.
    Call(Box<McpCall>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct McpCall {
    pub call_id: String,
    /// The model's name for the tool.
    pub name: String,
    pub server: McpServer,
    /// The revision of the protocol that the server spoke when it was listed, if that is known.
    pub listed_version: String,
    /// Where a stdio server runs.
    pub boot: Option<Boot>,
    pub operation: Operation,
    pub arguments_json: String,
    /// The question that ended the call's last segment. With no answer, this one only watches.
    pub exchange: Option<Exchange>,
    pub read_only: bool,
    /// Whether a cell made the call.
    pub is_nested: bool,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operation {
    CallTool {
        /// The server's own name for it.
        name: String,
        /// Whether its schema asks for arguments to be repeated in HTTP headers.
        uses_headers: bool,
    },
    ListResources,
    ReadResource,
}

#[derive(Clone, Debug, PartialEq)]
pub enum WorkResult {
    /// The machine fills in the server's name and the tools' exposed names.
    Listed(McpListingFinished),
    NotListed {
        error: String,
    },
}

impl Recoverable for Work {
    fn is_worth_finishing(&self) -> bool {
        let Self::Call(call) = self else { return false };
        let waits_for_person = call.exchange.as_ref().is_some_and(|it| it.answer.is_none());
        !call.read_only && !waits_for_person
    }

    fn failure(&self, _: String) -> Option<EffectResult> {
        None
    }
}

impl Completion for WorkResult {}

/// Each server's listing, by its name.
#[derive(Clone, Debug, Default, PartialEq)]
struct Listed(BTreeMap<String, McpListingFinished>);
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
            Kind::McpListingFinished(listing @ McpListingFinished { server, error, .. }) => {
                if error.is_empty() {
                    state.get_mut::<Asked>().0.remove(server);
                    state.get_mut::<Listed>().0.insert(server.clone(), listing.clone());
                } else {
                    state.get_mut::<Asked>().0.insert(server.clone(), Request::Failed);
                }
                state.refresh_tools();
            }
            // A server that is replaced under the same name is asked again.
            Kind::SessionUpdated(SessionUpdated { agent: Some(agent), .. }) => {
                let servers = state.agent.mcp_servers.iter();
                let gone = servers.filter(|server| !agent.mcp_servers.contains(server));
                for name in Vec::from_iter(gone.map(|server| server.name.clone())) {
                    state.get_mut::<Listed>().0.remove(&name);
                }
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
            Some(WorkResult::Listed(listed)) => {
                listing::finished(state, McpListingFinished { server, ..listed })
            }
            Some(WorkResult::NotListed { error }) => {
                let text = format!("The tools of {server:?} are unavailable in this turn: {error}");
                let finished = McpListingFinished { server, error, ..Default::default() };
                vec![Kind::McpListingFinished(finished), notice("mcp", text)]
            }
            None => Vec::new(),
        }
    }

    fn activity(&self, state: &State, activity: &mut Activity) {
        activity.needs_sandbox |= unasked(state).any(runs_in_sandbox);
        activity.needs_driver |= state.turn.iter().any(|turn| turn.calls.hold_connection());
    }

    fn system_prompt(&self, state: &State, turn: &Turn, sections: &mut Sections) {
        for (server, listing) in listed(state).filter(|(_, it)| !it.instructions.is_empty()) {
            let prefix = format!("{}__", server.name);
            let is_offered = turn.catalog(state).all().any(|tool| tool.name().starts_with(&prefix));
            // An agent that has turned off all of a server's tools has no use for them.
            if is_offered || listing.tools.is_empty() {
                sections.main.push(listing::instructions(listing));
            }
        }
    }

    fn discovered_tools(&self, state: &State) -> Vec<Tool> {
        listed(state).flat_map(|(server, listing)| tools::of(server, listing)).collect()
    }
}

fn listed(state: &State) -> impl Iterator<Item = (&McpServer, &McpListingFinished)> {
    let Listed(listings) = state.get();
    state.agent.mcp_servers.iter().filter_map(|server| Some((server, listings.get(&server.name)?)))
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
