//! The built-in tools' arguments as types. Unknown ones are ignored, and `null` counts as absent.

use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Builtin, arguments};

/// The longest that the model may ask a command to run.
const MAX_TIMEOUT: Duration = Duration::from_secs(3_600);

/// A call that runs in the sandbox.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Invocation {
    Bash { command: Option<String>, restart: Option<bool>, timeout_ms: Option<u64> },
    Python { code: Option<String>, timeout_ms: Option<u64>, running_cell: Option<CellAction> },
    Read { file_path: String, view_range: Option<[i64; 2]> },
    Write { file_path: String, content: String },
    Edit { file_path: String, old_string: String, new_string: String, replace_all: Option<bool> },
    Glob { pattern: String, path: Option<String> },
    Grep { pattern: String, path: Option<String> },
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CellAction {
    Wait,
    Stop,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub enum WebCall {
    #[serde(rename = "web_fetch")]
    Fetch { url: String },
    #[serde(rename = "web_search")]
    Search { query: String },
}

impl Invocation {
    pub fn parse(tool: Builtin, json: &str) -> Result<Self, String> {
        let missing =
            |field| Err(format!("invalid arguments: {}: missing field `{field}`", tool.name()));
        match typed(tool, json)? {
            Self::Bash { command: None, restart: None | Some(false), .. } => missing("command"),
            Self::Python { code: None, running_cell: None, .. } => missing("code"),
            Self::Python { code: Some(code), running_cell: Some(_), .. }
                if !code.trim().is_empty() =>
            {
                Err("invalid arguments: python: give either `code` or `running_cell`".into())
            }
            invocation => Ok(invocation),
        }
    }

    pub fn tool(&self) -> Builtin {
        match self {
            Self::Bash { .. } => Builtin::Bash,
            Self::Python { .. } => Builtin::Python,
            Self::Read { .. } => Builtin::Read,
            Self::Write { .. } => Builtin::Write,
            Self::Edit { .. } => Builtin::Edit,
            Self::Glob { .. } => Builtin::Glob,
            Self::Grep { .. } => Builtin::Grep,
        }
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        let (Self::Bash { timeout_ms, .. } | Self::Python { timeout_ms, .. }) = self else {
            return None;
        };
        timeout_ms
            .filter(|millis| *millis > 0)
            .map(|millis| Duration::from_millis(millis).min(MAX_TIMEOUT))
    }
}

impl WebCall {
    pub fn parse(tool: Builtin, json: &str) -> Result<Self, String> {
        typed(tool, json)
    }
}

/// Reads the arguments as the variant that has the tool's name. The error is for the model.
pub(super) fn typed<T: DeserializeOwned>(tool: Builtin, json: &str) -> Result<T, String> {
    let tagged = json!({ tool.name(): arguments::parse(json)? });
    serde_path_to_error::deserialize(tagged).map_err(|error| format!("invalid arguments: {error}"))
}
