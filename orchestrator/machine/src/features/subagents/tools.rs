//! The `spawn_agent` and `check_agent` tools. Their calls have no effect of their own: they wait for
//! the sub-agent's reports.

use std::sync::LazyLock;

use berth_api::v1::ToolOutcome;
use berth_api::v1::event::Kind;
use serde::Deserialize;
use serde_json::Value;

use super::roster::{Roster, Subagent};
use super::spawn;
use crate::core::calls::{Call, ToolOutput};
use crate::core::tools::{ArgumentError, Definitions, Handler, Prepared, Source, Tool, typed};
use crate::core::{Events, State, Turn};

pub const SPAWN: &str = "spawn_agent";

static TOOLS: LazyLock<Definitions> =
    LazyLock::new(|| Definitions::parse(include_str!("tools.json")));

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Arguments {
    SpawnAgent(SpawnArguments),
    CheckAgent { handle: i32, action: Option<Action> },
}

#[derive(Deserialize)]
pub struct SpawnArguments {
    pub prompt: String,
    pub agent: Option<String>,
    pub tools: Option<String>,
    pub model: Option<String>,
    pub workspace: Option<Workspace>,
    pub background: Option<bool>,
    pub max_steps: Option<u16>,
    pub timeout_ms: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Workspace {
    Shared,
    Fork,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    #[default]
    Wait,
    Status,
    Cancel,
}

pub fn all() -> Vec<Tool> {
    let tool = |name| Tool {
        delegates: true,
        takes_masked_arguments: true,
        ..TOOLS.tool(name, Source::handler(SubagentTools))
    };
    vec![tool(SPAWN), Tool { companion_of: Some(SPAWN), ..tool("check_agent") }]
}

struct SubagentTools;

impl Handler for SubagentTools {
    fn check(&self, tool: &Tool, arguments: &Value) -> Result<(), ArgumentError> {
        match typed(tool.name(), arguments)? {
            Arguments::SpawnAgent(spawn) if spawn.prompt.trim().is_empty() => {
                Err(ArgumentError::Rule("spawn_agent.prompt: is blank"))
            }
            _ => Ok(()),
        }
    }

    fn prepare(&self, state: &State, turn: &Turn, call: &Call) -> Prepared {
        match call.parse_masked() {
            Some(Arguments::SpawnAgent(arguments)) => spawn::prepare(state, turn, call, arguments),
            _ => Prepared::Ready(Vec::new()),
        }
    }

    fn answer(&self, state: &State, _: &Turn, call: &Call) -> Option<Events> {
        let roster = state.get::<Roster>();
        let ran = |output| call.finish(state, ToolOutcome::Ran, output);
        let event = match call.parse_masked()? {
            Arguments::SpawnAgent(SpawnArguments { background: Some(true), .. }) => {
                ran(roster.started_by(call.id())?.describe())
            }
            Arguments::SpawnAgent(_) => {
                await_end(state, call, roster.started_by(call.id())?, call.open.cancelled)?
            }
            Arguments::CheckAgent { handle, action } => {
                match (roster.get(handle), action.unwrap_or_default()) {
                    (None, _) => {
                        let text = format!("No agent of this turn has the handle {handle}.");
                        ran(ToolOutput::error(text))
                    }
                    (Some(subagent), Action::Cancel) => await_end(state, call, subagent, true)?,
                    (Some(subagent), Action::Wait) if !call.open.cancelled => {
                        await_end(state, call, subagent, false)?
                    }
                    (Some(subagent), _) => ran(subagent.describe()),
                }
            }
        };
        Some(vec![event])
    }
}

/// The call's result once the sub-agent has ended. Until then, with `stop`, its interruption.
fn await_end(state: &State, call: &Call, subagent: &Subagent, stop: bool) -> Option<Kind> {
    if subagent.result.is_none() {
        return if stop { subagent.stop() } else { None };
    }
    let outcome = if subagent.is_stopping { ToolOutcome::Cancelled } else { ToolOutcome::Ran };
    Some(call.finish(state, outcome, subagent.describe()))
}
