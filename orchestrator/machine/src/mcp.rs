//! MCP servers' tools. Each server is asked once and its answer logged, so that a session's tools
//! do not change under it. One that fails is asked again in the next turn.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::mcp_server::Transport;
use berth_api::v1::{Agent, McpListingFinished, McpListingStarted, McpTool, ToolDefinition};

use crate::seams::{Ruling, notice};
use crate::tools::Source;
use crate::turn::Turn;
use crate::{Boot, Effect, EffectId, Events, State, Work};

const MAX_NAME_BYTES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Listings(BTreeMap<String, Listing>);

#[derive(Clone, Debug, PartialEq)]
enum Listing {
    Asked(EffectId, Option<Boot>),
    Listed(Vec<McpTool>),
    Failed,
}

impl Listings {
    pub fn apply(&mut self, kind: &Kind, id: EffectId, boot: impl FnOnce() -> Option<Boot>) {
        match kind {
            Kind::McpListingStarted(started) => {
                _ = self.0.insert(started.server.clone(), Listing::Asked(id, boot()))
            }
            Kind::McpListingFinished(finished) => {
                let listing = if finished.error.is_empty() {
                    Listing::Listed(finished.tools.clone())
                } else {
                    Listing::Failed
                };
                self.0.insert(finished.server.clone(), listing);
            }
            Kind::TurnEnded(_) => self.0.retain(|_, listing| matches!(listing, Listing::Listed(_))),
            _ => {}
        }
    }

    /// Each tool under a name that every provider accepts, and whether it is read-only.
    pub fn tools<'a>(
        &'a self,
        agent: &'a Agent,
    ) -> impl Iterator<Item = (ToolDefinition, Source, bool)> + 'a {
        agent.mcp_servers.iter().flat_map(|server| {
            let listed = match self.0.get(&server.name) {
                Some(Listing::Listed(tools)) => tools.as_slice(),
                _ => &[],
            };
            listed.iter().filter_map(|tool| {
                let definition = tool.definition.clone()?;
                let source = Source::Mcp { server: server.clone(), tool: definition.name.clone() };
                let mut name = format!("{}__{}", server.name, definition.name)
                    .replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
                name.truncate(MAX_NAME_BYTES);
                Some((ToolDefinition { name, ..definition }, source, tool.read_only))
            })
        })
    }
}

pub fn list(state: &State, turn: &Turn) -> Ruling {
    if let Some(server) =
        state.agent.mcp_servers.iter().find(|server| !state.mcp.0.contains_key(&server.name))
    {
        let has_begun = turn.threads.share_sandbox();
        if matches!(server.transport, Some(Transport::Command(_)))
            && state.sandbox.usable_boot(has_begun).is_none()
        {
            return Ruling::Emit(state.sandbox.request(has_begun).unwrap_or_default());
        }
        return Ruling::Emit(vec![Kind::McpListingStarted(McpListingStarted {
            server: server.name.clone(),
        })]);
    }
    if pending(state).next().is_some() { Ruling::WAIT } else { Ruling::Pass }
}

/// Whether the turn cannot go on without the sandbox.
pub fn needs_sandbox(state: &State) -> bool {
    let mut unlisted =
        state.agent.mcp_servers.iter().filter(|server| !state.mcp.0.contains_key(&server.name));
    unlisted.any(|server| matches!(server.transport, Some(Transport::Command(_))))
}

pub fn pending(state: &State) -> impl Iterator<Item = (EffectId, Effect)> {
    state.agent.mcp_servers.iter().filter_map(|server| {
        let Listing::Asked(id, boot) = state.mcp.0.get(&server.name)? else { return None };
        Some((
            *id,
            Effect {
                work: Work::ListMcpTools { server: server.clone(), boot: boot.clone() },
                cancelled: false,
            },
        ))
    })
}

pub fn listed(state: &State, id: EffectId, result: Result<Vec<McpTool>, String>) -> Events {
    let asked = state
        .mcp
        .0
        .iter()
        .find(|(_, listing)| matches!(listing, Listing::Asked(asked, _) if *asked == id));
    let Some((server, _)) = asked else { return Vec::new() };
    let (tools, error) =
        result.map_or_else(|error| (Vec::new(), error), |tools| (tools, String::new()));
    let warning = (!error.is_empty()).then(|| {
        notice("mcp", format!("The tools of {server:?} are unavailable in this turn: {error}"))
    });
    [Kind::McpListingFinished(McpListingFinished { server: server.clone(), tools, error })]
        .into_iter()
        .chain(warning)
        .collect()
}
