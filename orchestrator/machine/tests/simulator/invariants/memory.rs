//! A turn recalls once, before its first step, and leaves one summary if its policy says so.

use berth_api::v1::event::Kind;
use berth_api::v1::{SavePolicy, StopReason};

use super::Findings;
use super::Invariant::MemoryIsUsedOnce;

#[derive(Default)]
pub struct Memory {
    recalls: u32,
    summaries: u32,
    is_completed: bool,
    has_written: bool,
}

impl Memory {
    pub fn logged(&mut self, kind: &Kind, policy: SavePolicy, findings: &mut Findings) {
        let holds = match kind {
            Kind::TurnStarted(_) => return *self = Self::default(),
            Kind::MemoryAccessStarted(started) if started.summary.is_empty() => {
                return self.recalls += 1;
            }
            Kind::MemoryAccessStarted(_) => return self.summaries += 1,
            // An interrupt can still stop a completed turn, but cannot take its summary back.
            Kind::TurnStopping(stopping) if self.summaries == 0 => {
                return self.is_completed = stopping.stop_reason() == StopReason::Completed;
            }
            Kind::ToolCallStarted(started) => {
                return self.has_written |=
                    ["memory_save", "memory_forget"].contains(&&*started.name);
            }
            Kind::ModelCallStarted(_) => self.recalls == 1,
            Kind::TurnEnded(result) => {
                let is_wanted = policy == SavePolicy::Always
                    || (policy == SavePolicy::Completed && self.is_completed);
                let is_wanted = is_wanted && !self.has_written;
                let report = result.memory.clone().unwrap_or_default();
                let is_reported = !report.stored_memory_id.is_empty() || !report.error.is_empty();
                self.summaries == u32::from(is_wanted) && (is_reported || !is_wanted)
            }
            _ => return,
        };
        findings.require(MemoryIsUsedOnce, holds, || {
            format!("{kind:?} follows {} recalls and {} summaries", self.recalls, self.summaries)
        });
    }
}
