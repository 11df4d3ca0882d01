//! Files are saved before anyone is told that they are, and the model is told of every restart.

use std::collections::BTreeSet;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    CheckpointPurpose, ReleaseReason, ToolCallFinished, ToolCallReturned, ToolOutcome,
};

use super::Findings;
use super::Invariant::{FilesAreSaved, ResetsAreTold};
use crate::jobs;

const RESET: &str = "sandbox was reset";

#[derive(Default)]
pub struct Workspace {
    /// Whether the sandbox is the parent session's, which then saves its files.
    is_shared: bool,
    /// The calls in flight that can write files.
    writers: BTreeSet<String>,
    /// The sequences of the latest write, the turn's latest, and the starts of checkpoints.
    written: i64,
    written_in_turn: i64,
    saving: i64,
    saved: i64,
    /// Whether the latest checkpoint failed.
    has_failed: bool,
    /// What the latest checkpoint was for, if it succeeded.
    saved_for: Option<CheckpointPurpose>,
    is_discarded: bool,
    exists: bool,
    is_closed: bool,
    holds: BTreeSet<String>,
    /// The boot that the model believes its shell to be on, if any.
    known_boot: Option<String>,
    is_known_boot_up: bool,
    is_reset_untold: bool,
}

impl Workspace {
    pub fn new(is_shared: bool) -> Self {
        Self { is_shared, ..Self::default() }
    }

    pub fn logged(&mut self, kind: &Kind, sequence: i64, findings: &mut Findings) {
        // A fork has no sandbox, but its model remembers that of the source.
        if let Kind::SessionForked(_) = kind {
            let known_boot = self.known_boot.take();
            *self = Self { known_boot, is_reset_untold: self.is_reset_untold, ..Self::default() };
        }
        // A checkpoint of progress does not count as saving, and its failure is none of the turn's.
        let is_progress = match kind {
            Kind::CheckpointStarted(started) => started.purpose() == CheckpointPurpose::Progress,
            Kind::CheckpointFinished(done) => done.purpose() == CheckpointPurpose::Progress,
            _ => false,
        };
        if !self.is_shared && !is_progress {
            self.check_files(kind, sequence, findings);
            self.check_only_copy(kind, findings);
        }
        self.check_resets(kind, findings);
    }

    pub fn written_by_subagent(&mut self, sequence: i64) {
        (self.written, self.written_in_turn) = (sequence, sequence);
    }

    /// A client has asked for other files. It has already had the current ones saved.
    pub fn discard(&mut self) {
        self.is_discarded = true;
    }

    fn check_only_copy(&mut self, kind: &Kind, findings: &mut Findings) {
        let is_safe = match kind {
            Kind::WorkspaceHeld(held) => {
                self.holds.insert(held.hold_id.clone());
                return;
            }
            Kind::WorkspaceReleased(released) => {
                self.holds.remove(&released.hold_id);
                return;
            }
            Kind::SessionClosed(_) => return self.is_closed = true,
            // A sandbox that starts after the session is closed is never used.
            Kind::SandboxReady(_) => return self.exists |= !self.is_closed,
            // A panic can end a checkpoint just after releasing a sandbox that never started.
            Kind::CheckpointFinished(done) if self.saving == 0 && !done.error.is_empty() => return,
            Kind::CheckpointFinished(done) => {
                self.has_failed = !done.error.is_empty();
                self.saved_for = (!self.has_failed).then(|| done.purpose());
                return;
            }
            Kind::TurnEnded(result) => !(result.success && self.has_failed),
            Kind::SandboxParking(_) => {
                let is_saved = self.saved_for.take().is_some() && self.written <= self.saved;
                is_saved && self.holds.is_empty()
            }
            Kind::SandboxReleased(released) => {
                let is_checked = self.saved_for.take() == Some(CheckpointPurpose::Release);
                let is_discarded = std::mem::take(&mut self.is_discarded);
                let has_failed = std::mem::take(&mut self.has_failed);
                let existed = std::mem::take(&mut self.exists);
                let is_saved = !has_failed && (is_checked || is_discarded || !existed);
                released.reason() != ReleaseReason::Saved || (is_saved && self.holds.is_empty())
            }
            _ => return,
        };
        findings.require(FilesAreSaved, is_safe, || {
            format!("{kind:?} with unsaved files, or under the holds {:?}", self.holds)
        });
    }

    fn check_files(&mut self, kind: &Kind, sequence: i64, findings: &mut Findings) {
        match kind {
            Kind::ToolCallStarted(call)
                if !call.boot_id.is_empty() && !jobs::is_read_only(&call.name) =>
            {
                self.writers.insert(call.call_id.clone());
            }
            Kind::ToolCallFinished(ToolCallFinished { result: Some(result), outcome, .. })
            | Kind::ToolCallReturned(ToolCallReturned { result: Some(result), outcome, .. }) => {
                let is_writer = self.writers.remove(&result.call_id);
                if is_writer && *outcome == ToolOutcome::Ran as i32 {
                    (self.written, self.written_in_turn) = (sequence, sequence);
                }
            }
            Kind::WorkspaceChanged(_) => self.written = sequence,
            Kind::CheckpointStarted(_) => self.saving = sequence,
            Kind::CheckpointFinished(done) if done.error.is_empty() => self.saved = self.saving,
            Kind::SandboxReleased(released) => {
                let is_true =
                    released.reason() != ReleaseReason::Saved || self.written <= self.saved;
                findings.require(FilesAreSaved, is_true, || {
                    format!("a sandbox is deleted with the write at {} unsaved", self.written)
                });
                (self.written, self.written_in_turn) = (0, 0);
                self.saving = 0;
            }
            Kind::TurnEnded(result) => {
                let written = std::mem::take(&mut self.written_in_turn);
                findings.require(FilesAreSaved, !result.success || written <= self.saved, || {
                    format!("a turn succeeds with the write at {written} unsaved")
                });
            }
            _ => {}
        }
    }

    fn check_resets(&mut self, kind: &Kind, findings: &mut Findings) {
        let told = match kind {
            Kind::ToolCallStarted(call) if !call.boot_id.is_empty() => {
                self.is_known_boot_up = true;
                let known = self.known_boot.replace(call.boot_id.clone());
                return self.is_reset_untold |= known.is_some_and(|known| known != call.boot_id);
            }
            Kind::SandboxStopped(_) | Kind::SandboxReleased(_) => {
                return self.is_known_boot_up = false;
            }
            Kind::ModelCallStarted(_) => {
                return findings.require(ResetsAreTold, !self.is_reset_untold, || {
                    "a call ran on a new boot, and the model is not told".into()
                });
            }
            Kind::ToolCallFinished(finished) if finished.parent_call_id.is_empty() => {
                finished.result.as_ref().map(|result| &result.text)
            }
            Kind::NoticeAdded(notice) => Some(&notice.text),
            _ => None,
        };
        if told.is_some_and(|text| text.contains(RESET)) {
            self.is_reset_untold = false;
            // A notice about an earlier boot leaves the model relying on the current one.
            self.known_boot.take_if(|_| !self.is_known_boot_up);
        }
    }
}
