//! The tools that run in the sandbox, and their arguments as types.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::arguments::{ArgumentError, typed};
use super::files::FileCall;

/// The longest that the model may ask a command to run.
const MAX_TIMEOUT: Duration = Duration::from_secs(3_600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SandboxTool {
    Bash,
    Python,
    Read,
    Write,
    Edit,
    Glob,
    Grep,
}

/// A call to a [`SandboxTool`].
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Invocation {
    Bash {
        command: Option<String>,
        restart: Option<bool>,
        timeout_ms: Option<u64>,
    },
    Python {
        code: Option<String>,
        timeout_ms: Option<u64>,
        running_cell: Option<CellAction>,
    },
    #[serde(skip)]
    File(FileCall),
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CellAction {
    Wait,
    Stop,
}

impl SandboxTool {
    pub(super) const ALL: [Self; 7] =
        [Self::Bash, Self::Python, Self::Read, Self::Write, Self::Edit, Self::Glob, Self::Grep];

    pub fn name(self) -> &'static str {
        match self {
            Self::Bash => "bash",
            Self::Python => "python",
            Self::Read => "read",
            Self::Write => "write",
            Self::Edit => "edit",
            Self::Glob => "glob",
            Self::Grep => "grep",
        }
    }

    /// A read-only call changes no file, and is simply repeated after a crash.
    pub fn is_read_only(self) -> bool {
        matches!(self, Self::Read | Self::Glob | Self::Grep)
    }
}

impl Invocation {
    pub fn parse(tool: SandboxTool, arguments: &Value) -> Result<Self, ArgumentError> {
        if !matches!(tool, SandboxTool::Bash | SandboxTool::Python) {
            return FileCall::parse(tool, arguments).map(Self::File);
        }
        let broken = |rule| Err(ArgumentError::Rule(rule));
        match typed(tool.name(), arguments)? {
            Self::Bash { command: None, restart: None | Some(false), .. } => {
                broken("bash: missing field `command`")
            }
            Self::Python { code: None, running_cell: None, .. } => {
                broken("python: missing field `code`")
            }
            Self::Python { code: Some(code), running_cell: Some(_), .. }
                if !code.trim().is_empty() =>
            {
                broken("python: give either `code` or `running_cell`")
            }
            invocation => Ok(invocation),
        }
    }

    pub fn tool(&self) -> SandboxTool {
        match self {
            Self::Bash { .. } => SandboxTool::Bash,
            Self::Python { .. } => SandboxTool::Python,
            Self::File(call) => call.tool(),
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
