//! Files are saved before anyone is told that they are, and the model hears of every new boot.

use std::collections::BTreeSet;

use berth_api::v1::event::Kind;
use berth_api::v1::{ReleaseReason, ToolCallFinished, ToolCallReturned, ToolOutcome};

use super::Findings;
use super::Invariant::{FilesAreSaved, ResetsAreTold};
use crate::jobs;

const RESET: &str = "sandbox was reset";

#[derive(Default)]
pub struct Workspace {
    /// The calls in flight that can write files.
    writers: BTreeSet<String>,
    /// The sequences of the latest write, the turn's latest, and the starts of checkpoints.
    written: i64,
    written_in_turn: i64,
    saving: i64,
    saved: i64,
    /// Whether the turn's last checkpoint has failed, and whether it then stopped with no new try.
    has_failed: bool,
    is_retry_due: bool,
    /// The boot that the model believes its shell to be on, if any.
    known_boot: Option<String>,
    is_known_boot_up: bool,
    is_reset_untold: bool,
}

impl Workspace {
    pub fn logged(&mut self, kind: &Kind, sequence: i64, findings: &mut Findings) {
        self.check_files(kind, sequence, findings);
        self.check_retry(kind, findings);
        self.check_resets(kind, findings);
    }

    pub fn written_by_child(&mut self, sequence: i64) {
        (self.written, self.written_in_turn) = (sequence, sequence);
    }

    /// A client has asked for other files.
    pub fn discard(&mut self) {
        self.written = 0;
    }

    fn check_retry(&mut self, kind: &Kind, findings: &mut Findings) {
        match kind {
            Kind::CheckpointFinished(done) => self.has_failed = !done.error.is_empty(),
            Kind::TurnStarted(_) | Kind::CheckpointStarted(_) | Kind::SandboxReleased(_) => {
                (self.has_failed, self.is_retry_due) = (false, false)
            }
            Kind::TurnStopping(_) => self.is_retry_due = self.has_failed,
            Kind::TurnEnded(_) => findings.require(FilesAreSaved, !self.is_retry_due, || {
                "a checkpoint that failed in mid-turn is not tried again".into()
            }),
            _ => {}
        }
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
            // News of an earlier boot leaves the model relying on this one.
            self.known_boot.take_if(|_| !self.is_known_boot_up);
        }
    }
}
