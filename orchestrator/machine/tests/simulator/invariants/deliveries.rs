//! The full text of a truncated result, and each change to the session's files, is sent to the
//! sandbox before the next call starts there.

use std::collections::BTreeSet;

use berth_api::v1::event::Kind;
use berth_machine::features::file_delivery::Delivery;
use berth_machine::features::resources::Change;

use super::Findings;
use super::Invariant::ResultsAreDelivered;

#[derive(Default)]
pub struct Deliveries {
    /// The events that hold the results.
    promised: BTreeSet<i64>,
    /// The event that started the delivery in flight.
    started: Option<i64>,
    last_cell: String,
    /// The paths at which a file has been added or removed since the last mounting began.
    changed_paths: BTreeSet<String>,
    /// Those that the mounting in flight is for.
    mounting: Option<BTreeSet<String>>,
    is_subagent: bool,
}

impl Deliveries {
    /// Whether `kind` starts a new execution in the sandbox. Waiting for a cell does not.
    pub fn starts_execution(&self, kind: &Kind) -> bool {
        matches!(kind, Kind::ToolCallStarted(call)
            if !call.boot_id.is_empty() && call.execution_id != self.last_cell)
    }

    pub fn logged(&mut self, kind: &Kind, sequence: i64, findings: &mut Findings) {
        self.follow_mounts(kind, findings);
        match kind {
            Kind::ToolCallFinished(finished) if !finished.whole_text.is_empty() => {
                self.promised.insert(sequence);
            }
            Kind::FilesDelivering(_) => self.started = Some(sequence),
            // A fork's checkpoint includes the delivery in flight, as `rewinds` checks.
            Kind::FilesDelivered(_) | Kind::SessionForked(_) => {
                let started = self.started.take().unwrap_or_default();
                self.promised.retain(|result| *result > started);
            }
            Kind::SandboxReleased(_) => self.started = None,
            Kind::CheckpointStarted(_) => {
                findings.require(ResultsAreDelivered, self.started.is_none(), || {
                    "a checkpoint may miss the files that are being delivered".into()
                });
            }
            Kind::ToolCallStarted(call) if self.starts_execution(kind) => {
                findings.require(ResultsAreDelivered, self.promised.is_empty(), || {
                    format!("{} starts without the results {:?}", call.call_id, self.promised)
                });
                if call.name == "python" {
                    self.last_cell.clone_from(&call.execution_id);
                }
            }
            _ => {}
        }
    }

    fn follow_mounts(&mut self, kind: &Kind, findings: &mut Findings) {
        match kind {
            Kind::SessionCreated(created) => self.is_subagent = created.parent.is_some(),
            // A file that was never written needs no change when it is taken back.
            Kind::ResourceChanged(change) if change.removed => {
                let path = change.resource.as_ref().map_or("", |it| it.path.as_str());
                self.changed_paths.remove(path);
                if let Some(mounting) = &mut self.mounting {
                    mounting.remove(path);
                }
            }
            Kind::ResourceChanged(change) if !self.is_subagent => {
                self.changed_paths.extend(change.resource.iter().map(|it| it.path.clone()))
            }
            Kind::ResourcesMounting(_) => {
                self.mounting = Some(std::mem::take(&mut self.changed_paths))
            }
            Kind::ResourcesMounted(_) | Kind::SessionForked(_) => self.mounting = None,
            Kind::SandboxReleased(_) => {
                self.changed_paths.extend(self.mounting.take().into_iter().flatten())
            }
            Kind::CheckpointStarted(_) => {
                findings.require(ResultsAreDelivered, self.mounting.is_none(), || {
                    "a checkpoint may miss the files that are being mounted".into()
                });
            }
            Kind::ToolCallStarted(call) if self.starts_execution(kind) => {
                let is_ready = self.changed_paths.is_empty() && self.mounting.is_none();
                findings.require(ResultsAreDelivered, is_ready, || {
                    format!("{} starts without the files {:?}", call.call_id, self.changed_paths)
                });
            }
            _ => {}
        }
    }

    pub fn mounted(&self, changes: &[Change], findings: &mut Findings) {
        let made = BTreeSet::from_iter(changes.iter().filter_map(|change| match change {
            Change::Write { keep_existing: true, .. } => None,
            Change::Write { path, .. } | Change::Remove { path } => Some(path.clone()),
        }));
        let is_whole = self.mounting.as_ref().is_some_and(|due| due.is_subset(&made));
        findings.require(ResultsAreDelivered, is_whole, || {
            format!("{changes:?} are made for {:?}", self.mounting)
        });
    }

    pub fn sent(&self, files: &[Delivery], findings: &mut Findings) {
        let sent = files.iter().filter_map(|file| match file {
            Delivery::Result { sequence, .. } => Some(sequence),
            Delivery::Skill { .. } => None,
        });
        let is_whole = sent.eq(self.promised.range(..self.started.unwrap_or_default()));
        findings.require(ResultsAreDelivered, is_whole, || {
            format!("{files:?} are sent for {:?}", self.promised)
        });
    }
}
