//! Tells the model, once, what its sandbox has lost: with the next tool result, or before the next
//! user message.

use berth_api::v1::event::Kind;
use berth_api::v1::{ReleaseReason, RewindScope, SandboxStopReason};

use super::SandboxFault;
use super::files::{Files, Position};

const RESET: &str = "Your sandbox was reset: the shell and Python interpreter are new, so the working directory, \
    variables and background processes are gone.";

const KEPT: &str = "Your files are still there.";
/// Whether the container was removed is known only when the sandbox next starts.
const PROBABLY_KEPT: &str =
    "Your files are probably still there. If some are not, your next tool result says so.";
const REBUILT: &str = "[Your sandbox's setup had to be run again, and your changes were put on top of the \
    result. What it installs may be another version, and files of it that you deleted may be back.]";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loss {
    /// Whether the model has used the sandbox, and so has anything there to lose.
    used: bool,
    unreported: Option<Lost>,
    /// The files in `/dev/shm` that are known to be gone.
    paths: Vec<String>,
    /// The latest boot that the log knows of.
    boot_id: String,
    /// Whether it has been reset, and has not started again.
    is_reset: bool,
    /// For [`Lost::Container`], the checkpoint that its files went back to.
    restored: Option<Position>,
    /// Whether the setup was run again, and the model has not been told.
    is_rebuilt: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Lost {
    Processes,
    /// With the latest changes outside the volumes.
    Container,
    /// A separate notice says which turn they went back to.
    RewoundFiles,
    UnsavedFiles,
}

impl Loss {
    pub fn apply(&mut self, kind: &Kind, files: &Files) {
        if let Kind::SandboxStopped(stopped) = kind {
            self.is_reset = stopped.reason() == SandboxStopReason::Reset;
        }
        let lost = match kind {
            Kind::SandboxReady(ready) => {
                self.is_reset = false;
                self.is_rebuilt |= ready.setup_rebuilt && self.is_new_boot(&ready.boot_id);
                self.start_boot(&ready.boot_id, ready.container_lost, files)
            }
            Kind::CheckpointFinished(saved) => {
                self.start_boot(&saved.replacement_boot_id, true, files)
            }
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

    pub fn is_new_boot(&self, boot_id: &str) -> bool {
        !boot_id.is_empty() && boot_id != self.boot_id
    }

    fn start_boot(&mut self, boot_id: &str, container_lost: bool, files: &Files) -> Option<Lost> {
        if !self.is_new_boot(boot_id) {
            return None;
        }
        self.boot_id = boot_id.into();
        if !container_lost || !self.used {
            return None;
        }
        self.restored = files.last_position();
        Some(Lost::Container)
    }

    fn note_reported(&mut self) {
        self.unreported = None;
        self.is_rebuilt = false;
        self.paths.clear();
    }

    pub fn notice(&self, fault: Option<&SandboxFault>, files: &Files) -> Option<String> {
        let rebuilt = self.is_rebuilt.then(|| REBUILT.to_owned());
        self.reset_notice(fault, files).into_iter().chain(rebuilt).reduce(|a, b| a + "\n" + &b)
    }

    fn reset_notice(&self, fault: Option<&SandboxFault>, files: &Files) -> Option<String> {
        let found = match fault {
            Some(SandboxFault::Reset) => Some(Lost::Processes),
            Some(SandboxFault::Gone(_)) => Some(Lost::UnsavedFiles),
            Some(SandboxFault::Broken(_)) | None => None,
        };
        let is_reset = self.is_reset || fault == Some(&SandboxFault::Reset);
        let files = match (self.unreported.max(found)?, files.last_position()) {
            (Lost::Processes, _) if is_reset => PROBABLY_KEPT.into(),
            (Lost::Processes, _) => KEPT.into(),
            (Lost::Container, _) => format!(
                "Its container was removed. Files in /workspace and /home/user are still there; {}",
                self.restored
                    .map_or("all others are as they were at the start.".into(), |position| {
                        format!("all others were {}", restored_from(position))
                    })
            ),
            (Lost::RewoundFiles, _) => "Its files were rewound.".into(),
            (Lost::UnsavedFiles, None) => {
                "Its machine was lost before any checkpoint, so its files are gone too.".into()
            }
            (Lost::UnsavedFiles, Some(position)) => {
                format!("Its machine was lost, so its files were {}", restored_from(position))
            }
        };
        Some(match &self.paths[..] {
            [] => format!("[{RESET} {files}]"),
            paths => format!("[{RESET} {files} These were not kept: {paths:?}.]"),
        })
    }
}

fn restored_from(Position { turn, step, later_calls }: Position) -> String {
    let Some(step) = step else {
        return format!("restored from the checkpoint of turn {turn}; later changes are gone.");
    };
    format!(
        "restored from the checkpoint after step {step} of turn {turn}. Your own calls that could \
         change files since then: {later_calls}. All later changes are gone, or only partly there."
    )
}
