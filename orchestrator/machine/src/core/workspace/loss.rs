//! Tells the model, once, what its sandbox has lost: with the next tool result, or before the next
//! user message.

use berth_api::v1::event::Kind;
use berth_api::v1::{ReleaseReason, RewindScope};

use super::SandboxFault;
use super::files::Files;

const RESET: &str = "Your sandbox was reset: the shell and Python interpreter are new, so the working directory, \
    variables and background processes are gone.";

const KEPT: &str = "Your files are still there, in /workspace and your home.";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loss {
    /// Whether the model has used the sandbox, and so has anything there to lose.
    used: bool,
    unreported: Option<Lost>,
    /// The files outside the workspace and the home that are known to be gone.
    paths: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Lost {
    Processes,
    /// A separate notice says which turn they went back to.
    RewoundFiles,
    UnsavedFiles,
}

impl Loss {
    pub fn apply(&mut self, kind: &Kind, files: &Files) {
        let lost = match kind {
            Kind::SandboxReleased(released) if released.reason() == ReleaseReason::Abandoned => {
                (self.used || !files.are_saved()).then_some(Lost::UnsavedFiles)
            }
            Kind::SandboxStopped(stopped) if !stopped.lost_paths.is_empty() => {
                self.paths.clone_from(&stopped.lost_paths);
                Some(Lost::Processes)
            }
            Kind::SandboxReleased(_) | Kind::SandboxStopped(_) | Kind::SessionForked(_) => {
                self.used.then_some(Lost::Processes)
            }
            Kind::SessionRewound(rewound) if rewound.scope() == RewindScope::Files => {
                self.unreported.and(Some(Lost::RewoundFiles))
            }
            Kind::ToolCallStarted(started) if !started.boot_id.is_empty() => {
                return self.used = true;
            }
            Kind::ToolCallFinished(finished) if finished.parent_call_id.is_empty() => {
                return self.note_reported();
            }
            Kind::TurnStarted(_) => return self.note_reported(),
            _ => return,
        };
        self.unreported = self.unreported.max(lost);
        self.used &= !matches!(kind, Kind::SandboxReleased(_) | Kind::SessionForked(_));
    }

    fn note_reported(&mut self) {
        self.unreported = None;
        self.paths.clear();
    }

    pub fn notice(&self, fault: Option<&SandboxFault>, files: &Files) -> Option<String> {
        let found = match fault {
            Some(SandboxFault::Reset) => Some(Lost::Processes),
            Some(SandboxFault::Gone(_)) => Some(Lost::UnsavedFiles),
            Some(SandboxFault::Broken(_)) | None => None,
        };
        let files = match (self.unreported.max(found)?, files.last_saved_turn()) {
            (Lost::Processes, _) => KEPT.into(),
            (Lost::RewoundFiles, _) => "/workspace and your home were rewound.".into(),
            (Lost::UnsavedFiles, None) => {
                "Its machine was lost before any checkpoint, so its files are gone too.".into()
            }
            (Lost::UnsavedFiles, Some(turn)) => format!(
                "Its machine was lost, so its files were restored from the checkpoint of turn {turn}; later changes are gone."
            ),
        };
        let elsewhere = match &self.paths[..] {
            [] => "Any files elsewhere, such as in /tmp, are gone.".into(),
            paths => format!("Files elsewhere are gone, including: {paths:?}."),
        };
        Some(format!("[{RESET} {files} {elsewhere}]"))
    }
}
