//! A turn's first command finds the memory stores' folders up to date, and no turn ends with a
//! command's writes unsynced.

use berth_api::v1::event::Kind;

use super::Findings;
use super::Invariant::MemoryStoresAreSynced;

#[derive(Default)]
pub struct MemoryStores {
    is_syncing: bool,
    is_fresh: bool,
    is_written: bool,
}

impl MemoryStores {
    pub fn logged(&mut self, kind: &Kind, starts_execution: bool, findings: &mut Findings) {
        let holds = match kind {
            Kind::TurnStarted(_) => return self.is_fresh = false,
            Kind::SandboxReleased(_) | Kind::SessionForked(_) => return *self = Self::default(),
            Kind::MemoryStoresSynced(_) => return self.is_syncing = false,
            Kind::MemoryStoresSyncing(_) => {
                let next = Self { is_syncing: true, is_fresh: true, is_written: false };
                !std::mem::replace(self, next).is_syncing
            }
            Kind::ToolCallStarted(call) if starts_execution => {
                self.is_written |= !call.only_reads_files;
                self.is_fresh && !self.is_syncing
            }
            Kind::TurnEnded(_) => !self.is_written && !self.is_syncing,
            _ => return,
        };
        findings.require(MemoryStoresAreSynced, holds, || format!("{kind:?} comes too soon"));
    }
}
