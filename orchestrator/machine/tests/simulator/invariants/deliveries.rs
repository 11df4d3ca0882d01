//! The full text of a truncated result is sent to the sandbox before the next call starts there.

use std::collections::BTreeSet;

use berth_api::v1::event::Kind;
use berth_machine::features::file_delivery::Delivery;

use super::Findings;
use super::Invariant::ResultsAreDelivered;

#[derive(Default)]
pub struct Deliveries {
    /// The events that hold the results.
    promised: BTreeSet<i64>,
    /// The event that started the delivery in flight.
    started: Option<i64>,
    last_cell: String,
}

impl Deliveries {
    /// Whether `kind` starts a new execution in the sandbox. Waiting for a cell does not.
    pub fn starts_execution(&self, kind: &Kind) -> bool {
        matches!(kind, Kind::ToolCallStarted(call)
            if !call.boot_id.is_empty() && call.execution_id != self.last_cell)
    }

    pub fn logged(&mut self, kind: &Kind, sequence: i64, findings: &mut Findings) {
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
