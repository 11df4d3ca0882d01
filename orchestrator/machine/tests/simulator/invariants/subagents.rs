//! Each sub-agent is started once, with its call's task, and ends once, within its parent's turn.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::v1::event::Kind;
use berth_api::v1::{ReleaseReason, StopReason};

use super::Invariant::{FilesAreSaved, SubagentsEndOnce, SubagentsStartOnce};
use super::{Audit, Findings};
use crate::jobs;

#[derive(Default)]
pub struct Subagents {
    /// Each one's task.
    labels: BTreeMap<i32, String>,
    spawned: BTreeSet<i32>,
    running: BTreeSet<i32>,
    /// Those that are working in the current sandbox.
    sharing: BTreeSet<i32>,
}

impl Audit {
    pub fn latest_subagent(&self) -> Option<i32> {
        self.subagents.running.last().copied()
    }

    /// A sub-agent has been created.
    pub fn spawned(&mut self, thread: i32, label: &str) {
        let is_asked_for = self.subagents.labels.get(&thread).is_some_and(|asked| asked == label);
        let is_first = self.subagents.spawned.insert(thread);
        self.require(SubagentsStartOnce, is_asked_for && is_first, || {
            format!("sub-agent {thread} starts again, or with the wrong task: {label}")
        });
    }
}

impl Subagents {
    /// Whether `kind` ends a sub-agent that may have written files.
    pub fn ends_writer(&self, kind: &Kind) -> bool {
        matches!(kind, Kind::ThreadEnded(ended) if self.sharing.contains(&ended.thread))
    }

    pub fn logged(&mut self, kind: &Kind, findings: &mut Findings) {
        match kind {
            Kind::ThreadStarted(started) => {
                let label = jobs::label(&started.arguments_json).unwrap_or_default();
                let is_new = self.labels.insert(started.thread, label).is_none();
                findings.require(SubagentsStartOnce, is_new, || format!("{started:?} is repeated"));
                self.running.insert(started.thread);
                self.sharing.extend(started.shares_workspace.then_some(started.thread));
            }
            Kind::ThreadEnded(ended) => {
                self.sharing.remove(&ended.thread);
                let result = ended.result.clone().unwrap_or_default();
                let output = self.labels.get(&ended.thread).map(|label| jobs::output(label));
                let is_unreachable = result.stop_reason() == StopReason::InternalError;
                let holds = self.running.remove(&ended.thread)
                    && (is_unreachable || output == Some(result.output));
                findings.require(SubagentsEndOnce, holds, || {
                    format!("{ended:?} is repeated, or is not that sub-agent's")
                });
            }
            Kind::SandboxReleased(released) => {
                let sharing = std::mem::take(&mut self.sharing);
                let is_safe = sharing.is_empty() || released.reason() != ReleaseReason::Saved;
                findings.require(FilesAreSaved, is_safe, || {
                    format!("a sandbox is deleted under the sub-agents {sharing:?}")
                });
            }
            Kind::TurnEnded(_) => {
                findings.require(SubagentsEndOnce, self.running.is_empty(), || {
                    format!("the sub-agents {:?} outlive their turn", self.running)
                })
            }
            _ => {}
        }
    }
}
