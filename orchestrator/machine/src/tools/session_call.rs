//! The arguments of the built-in tools that work on the session and what it remembers.

use serde::Deserialize;

use super::Builtin;
use super::invocation::typed;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SessionCall {
    SpawnAgent(SpawnArguments),
    CheckAgent { handle: i32, action: Option<AgentAction> },
    UpdateGoal { status: GoalStatus, note: Option<String> },
    LoadSkill { name: String },
    MemorySearch { query: String },
    MemorySave { text: String },
    MemoryForget { memory_id: String },
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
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

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Workspace {
    Shared,
    Fork,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AgentAction {
    #[default]
    Wait,
    Status,
    Cancel,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GoalStatus {
    Completed,
    Blocked,
    Paused,
}

impl SessionCall {
    pub fn parse(tool: Builtin, json: &str) -> Result<Self, String> {
        match typed(tool, json)? {
            Self::SpawnAgent(arguments) if arguments.prompt.trim().is_empty() => {
                Err("invalid arguments: spawn_agent.prompt: is blank".into())
            }
            call => Ok(call),
        }
    }
}
