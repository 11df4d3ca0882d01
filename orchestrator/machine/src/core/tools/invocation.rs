//! The tools that run in the sandbox, and their arguments as types.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::arguments::{ArgumentError, typed};
use super::bash::BashCall;
use super::files::FileCall;

/// The longest that the sandbox service lets anything run.
pub(crate) const MAX_TIMEOUT: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// The longest that one call waits for a command or cell.
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(3_600);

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
    Bash(BashCall),
    Python {
        code: Option<String>,
        timeout_ms: Option<u64>,
        wait_ms: Option<u64>,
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
    pub(crate) const ALL: [Self; 7] =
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
            Self::Bash(bash) => bash.check().map(|()| Self::Bash(bash)),
            Self::Python { code: None, running_cell: None, .. } => {
                broken("python: missing field `code`; give code to run, or `running_cell`")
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
            Self::Bash(_) => SandboxTool::Bash,
            Self::Python { .. } => SandboxTool::Python,
            Self::File(call) => call.tool(),
        }
    }

    /// Whether it acts on a job or a cell that an earlier call started.
    pub(crate) fn continues_earlier(&self) -> bool {
        match self {
            Self::Bash(bash) => bash.job().is_some(),
            Self::Python { running_cell, .. } => running_cell.is_some(),
            Self::File(_) => false,
        }
    }

    /// Whether it only waits for or stops what an earlier call started, and so runs nothing new.
    pub(crate) fn only_waits_or_stops(&self) -> bool {
        self.continues_earlier() && !matches!(self, Self::Bash(bash) if bash.uses_input())
    }

    pub(crate) fn cell_action(&self) -> Option<CellAction> {
        let Self::Python { running_cell, .. } = self else { return None };
        *running_cell
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        let (Self::Bash(BashCall { timeout_ms, .. }) | Self::Python { timeout_ms, .. }) = self
        else {
            return None;
        };
        timeout_ms
            .filter(|millis| *millis > 0)
            .map(|millis| Duration::from_millis(millis).min(MAX_TIMEOUT))
    }

    /// How long the call asks to wait. In one that starts nothing, a timeout limits the
    /// wait.
    pub(crate) fn wait(&self) -> Option<Duration> {
        let (Self::Bash(BashCall { wait_ms, .. }) | Self::Python { wait_ms, .. }) = self else {
            return None;
        };
        let is_background = matches!(self, Self::Bash(bash) if bash.is_background());
        match wait_ms {
            // Some models fill in every argument, and a new command is not meant to yield at once.
            Some(0) if !self.continues_earlier() && !is_background => None,
            Some(millis) => Some(Duration::from_millis(*millis).min(MAX_WAIT)),
            None if self.continues_earlier() => self.timeout().map(|limit| limit.min(MAX_WAIT)),
            None => None,
        }
    }
}
