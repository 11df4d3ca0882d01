//! Tools: which a turn has, what the model is told of them, and what arguments they take.

mod arguments;
mod catalog;
mod invocation;
mod portable;
mod session_call;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use berth_api::v1::ToolDefinition;
use serde_json::Value;

pub use self::arguments::parse as parse_arguments;
pub use self::catalog::{Catalog, Source, Tool};
pub use self::invocation::{CellAction, Invocation, WebCall};
pub use self::session_call::{AgentAction, GoalStatus, SessionCall, SpawnArguments, Workspace};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Builtin {
    Bash,
    Python,
    Read,
    Write,
    Edit,
    Glob,
    Grep,
    WebFetch,
    WebSearch,
    AskUser,
    SpawnAgent,
    CheckAgent,
    UpdateGoal,
    LoadSkill,
    MemorySearch,
    MemorySave,
    MemoryForget,
}

/// Made once, since every turn in a log that is replayed asks for them.
static DEFINITIONS: LazyLock<BTreeMap<String, ToolDefinition>> = LazyLock::new(|| {
    let all: BTreeMap<String, Value> =
        serde_json::from_str(include_str!("definitions.json")).expect("definitions.json is JSON");
    let define = |(name, definition): (String, Value)| {
        let description = definition["description"].as_str().unwrap_or_default().into();
        let input_schema_json = definition["schema"].to_string();
        (name.clone(), ToolDefinition { name, description, input_schema_json })
    };
    all.into_iter().map(define).collect()
});

impl Builtin {
    pub const ALL: [Self; 17] = [
        Self::Bash,
        Self::Python,
        Self::Read,
        Self::Write,
        Self::Edit,
        Self::Glob,
        Self::Grep,
        Self::WebFetch,
        Self::WebSearch,
        Self::AskUser,
        Self::SpawnAgent,
        Self::CheckAgent,
        Self::UpdateGoal,
        Self::LoadSkill,
        Self::MemorySearch,
        Self::MemorySave,
        Self::MemoryForget,
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|tool| tool.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Bash => "bash",
            Self::Python => "python",
            Self::Read => "read",
            Self::Write => "write",
            Self::Edit => "edit",
            Self::Glob => "glob",
            Self::Grep => "grep",
            Self::WebFetch => "web_fetch",
            Self::WebSearch => "web_search",
            Self::AskUser => "ask_user",
            Self::SpawnAgent => "spawn_agent",
            Self::CheckAgent => "check_agent",
            Self::UpdateGoal => "update_goal",
            Self::LoadSkill => "load_skill",
            Self::MemorySearch => "memory_search",
            Self::MemorySave => "memory_save",
            Self::MemoryForget => "memory_forget",
        }
    }

    /// A read-only call changes no file, and is simply repeated after a crash.
    pub fn is_read_only(self) -> bool {
        matches!(
            self,
            Self::Read
                | Self::Glob
                | Self::Grep
                | Self::WebFetch
                | Self::WebSearch
                | Self::LoadSkill
                | Self::MemorySearch
        )
    }

    fn source(self) -> Source {
        match self {
            Self::Bash
            | Self::Python
            | Self::Read
            | Self::Write
            | Self::Edit
            | Self::Glob
            | Self::Grep => Source::Sandbox(self),
            Self::WebFetch | Self::WebSearch => Source::Web(self),
            Self::AskUser => Source::Client,
            Self::SpawnAgent
            | Self::CheckAgent
            | Self::UpdateGoal
            | Self::LoadSkill
            | Self::MemorySearch
            | Self::MemorySave
            | Self::MemoryForget => Source::Session(self),
        }
    }

    pub fn definition(self) -> ToolDefinition {
        DEFINITIONS[self.name()].clone()
    }
}

/// Keeps the head and tail of a long result, since errors and totals tend to come last.
pub fn clip(text: String, max_characters: usize) -> String {
    let characters = text.chars().count();
    if characters <= max_characters {
        return text;
    }
    let head: String = text.chars().take(max_characters / 2).collect();
    let tail: String = text.chars().skip(characters - max_characters.div_ceil(2)).collect();
    format!("{head}\n[... {} characters left out ...]\n{tail}", characters - max_characters)
}

/// The same, to about this many bytes.
pub(crate) fn clip_bytes(text: String, max_bytes: usize) -> String {
    let characters = text.chars().count() * max_bytes.min(text.len()) / text.len().max(1);
    clip(text, characters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_result_keeps_whole_characters_from_both_ends() {
        assert_eq!(clip("αβγδε".into(), 5), "αβγδε");
        assert_eq!(clip("αβγδεζ".into(), 5), "αβ\n[... 1 characters left out ...]\nδεζ");
    }
}
