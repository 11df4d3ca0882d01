//! The tools with which the model searches, saves and forgets memories.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use super::{Scope, Work};
use crate::core::calls::Call;
use crate::core::tools::{ArgumentError, Definitions, Enabled, Handler, Source, Tool, typed};
use crate::core::{State, Turn, effect};

const SEARCH: &str = "memory_search";
pub(super) const SAVE: &str = "memory_save";
pub(super) const FORGET: &str = "memory_forget";

static TOOLS: LazyLock<Definitions> =
    LazyLock::new(|| Definitions::parse(include_str!("tools.json")));

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub enum MemoryCall {
    #[serde(rename = "memory_search")]
    Search { query: String },
    #[serde(rename = "memory_save")]
    Save { text: String },
    #[serde(rename = "memory_forget")]
    Forget { memory_id: String },
}

pub(super) fn all() -> Vec<Tool> {
    let tool = |name| Tool {
        enabled: Enabled::Always,
        read_only: name == SEARCH,
        takes_masked_arguments: true,
        ..TOOLS.tool(name, Source::handler(MemoryTools))
    };
    vec![tool(SEARCH), tool(SAVE), tool(FORGET)]
}

struct MemoryTools;

impl Handler for MemoryTools {
    fn is_available(&self, state: &State, _: &str) -> bool {
        state.agent.memory.is_some()
    }

    fn check(&self, tool: &Tool, arguments: &Value) -> Result<(), ArgumentError> {
        typed::<MemoryCall>(tool.name(), arguments).map(drop)
    }

    fn work(&self, state: &State, _: &Turn, call: &Call) -> Option<effect::Work> {
        let work = Work::Call {
            scope: Scope::of(state)?,
            execution_id: call.execution_id()?.into(),
            call: call.parse_masked()?,
        };
        Some(work.into())
    }
}
