//! The arguments of the file tools, as types.

use serde::Deserialize;
use serde_json::Value;

use super::SandboxTool;
use super::arguments::{ArgumentError, typed};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileCall {
    Read { file_path: String, view_range: Option<[i64; 2]> },
    Write { file_path: String, content: String },
    Edit { file_path: String, old_string: String, new_string: String, replace_all: Option<bool> },
    Glob { pattern: String, path: Option<String> },
    Grep { pattern: String, path: Option<String> },
}

impl FileCall {
    pub(super) fn parse(tool: SandboxTool, arguments: &Value) -> Result<Self, ArgumentError> {
        typed(tool.name(), arguments)
    }

    pub(super) fn tool(&self) -> SandboxTool {
        match self {
            Self::Read { .. } => SandboxTool::Read,
            Self::Write { .. } => SandboxTool::Write,
            Self::Edit { .. } => SandboxTool::Edit,
            Self::Glob { .. } => SandboxTool::Glob,
            Self::Grep { .. } => SandboxTool::Grep,
        }
    }

    /// The file or folder that the call names.
    pub fn path(&self) -> Option<&str> {
        match self {
            Self::Read { file_path, .. }
            | Self::Write { file_path, .. }
            | Self::Edit { file_path, .. } => Some(file_path),
            Self::Glob { path, .. } | Self::Grep { path, .. } => path.as_deref(),
        }
    }
}
