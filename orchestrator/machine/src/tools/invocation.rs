//! A built-in tool's arguments, checked once.

use std::time::Duration;

use berth_api::v1::ToolCall;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Builtin;

/// The longest that the model may ask a command to run.
const MAX_TIMEOUT: Duration = Duration::from_secs(3_600);

/// Arguments that are unknown are ignored, and `null` counts as absent: models send both.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Invocation {
    Bash { command: Option<String>, restart: Option<bool>, timeout_ms: Option<u64> },
    Python { code: String, timeout_ms: Option<u64> },
    Read { file_path: String, view_range: Option<[i64; 2]> },
    Write { file_path: String, content: String },
    Edit { file_path: String, old_string: String, new_string: String, replace_all: Option<bool> },
    Glob { pattern: String, path: Option<String> },
    Grep { pattern: String, path: Option<String> },
}

/// Worded for the model, which is expected to try again.
#[derive(Debug, thiserror::Error)]
pub enum BadArguments {
    #[error("Not run: the arguments are not a JSON object: {0}.")]
    NotAnObject(serde_json::Error),
    #[error("Not run: invalid arguments: {0}.")]
    Mismatch(String),
}

impl Invocation {
    pub fn parse(call: &ToolCall) -> Result<Self, BadArguments> {
        let text =
            Some(call.arguments_json.trim()).filter(|text| !text.is_empty()).unwrap_or("null");
        let arguments: Option<Map<String, Value>> =
            serde_json::from_str(text).map_err(BadArguments::NotAnObject)?;
        let tagged = json!({ &call.name: arguments.unwrap_or_default() });
        match serde_path_to_error::deserialize(tagged)
            .map_err(|error| BadArguments::Mismatch(error.to_string()))?
        {
            Self::Bash { command: None, restart: None | Some(false), .. } => {
                Err(BadArguments::Mismatch("bash: missing field `command`".into()))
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
