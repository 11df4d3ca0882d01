//! Each call has one result, the result is true, and a call with effects runs at most once.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{JobState, SandboxPlaced, ToolCall, ToolCallFinished, ToolOutcome};

use super::Invariant::{
    CompactionIsSafe, NothingRunsTwice, OneResultPerCall, ResultsAreTrue, TurnsCleanUp,
};
use super::{Audit, Findings, Invariant};
use crate::jobs;
use crate::sandboxes::Sandboxes;

#[derive(Default)]
pub struct Calls {
    open: BTreeMap<String, Open>,
    /// The names of the jobs with effects that have run, and of those said not to have.
    ran: BTreeSet<String>,
    said_unrun: BTreeSet<String>,
    is_stopping: bool,
    sandbox_id: String,
    /// The executions that must not outlive their turn, since no event says that they might.
    accounted_for: BTreeSet<String>,
    last_cell: String,
    /// The call of each execution.
    executions: BTreeMap<String, String>,
}

struct Open {
    /// The name of its job, if it has effects.
    job: Option<String>,
    execution_id: String,
}

impl Audit {
    pub fn open_calls(&self) -> impl ExactSizeIterator<Item = &String> {
        self.calls.open.keys()
    }

    pub fn call_of(&self, execution_id: &str) -> String {
        self.calls.executions.get(execution_id).cloned().unwrap_or_default()
    }
}

impl Calls {
    pub fn new(shared_sandbox: Option<&SandboxPlaced>) -> Self {
        let sandbox_id = shared_sandbox.map(|it| it.sandbox_id.clone()).unwrap_or_default();
        Self { sandbox_id, ..Self::default() }
    }

    pub fn logged(&mut self, kind: &Kind, sandboxes: &mut Sandboxes, findings: &mut Findings) {
        let starts = matches!(
            kind,
            Kind::ModelCallStarted(_) | Kind::ToolCallStarted(_) | Kind::ToolCallDeferred(_)
        );
        findings.require(TurnsCleanUp, !(starts && self.is_stopping), || {
            format!("{kind:?} comes after its turn was stopped")
        });
        match kind {
            Kind::ModelCallFinished(reply) => {
                for part in &reply.content {
                    if let Some(Block::ToolCall(call)) = &part.block {
                        self.made(call, findings);
                    }
                }
            }
            Kind::CellCalledTool(called) => {
                called.call.iter().for_each(|call| self.made(call, findings))
            }
            Kind::ToolCallStarted(started) => {
                if let Some(open) = self.open.get_mut(&started.call_id) {
                    open.execution_id.clone_from(&started.execution_id);
                }
                if started.name == "python" {
                    self.last_cell.clone_from(&started.execution_id);
                }
                self.executions.insert(started.execution_id.clone(), started.call_id.clone());
                self.accounted_for.insert(started.execution_id.clone());
            }
            Kind::ToolCallFinished(finished) => self.finished(finished, findings),
            Kind::CellStopped(stopped) if !stopped.confirmed => {
                self.accounted_for.remove(&self.last_cell);
            }
            Kind::JobChanged(job) => match job.state() {
                JobState::Running => _ = self.accounted_for.remove(&job.execution_id),
                // With no call, this only records that the model has been told of a loss.
                JobState::Ended if job.call_id.is_empty() => {}
                JobState::Ended | JobState::Stopped => {
                    self.accounted_for.insert(job.execution_id.clone());
                }
                JobState::Stopping | JobState::Unspecified => {}
            },
            Kind::SandboxPlaced(placed) => self.sandbox_id.clone_from(&placed.sandbox_id),
            Kind::SandboxReleased(_) | Kind::SandboxStopped(_) | Kind::SessionForked(_) => {
                self.accounted_for.clear()
            }
            Kind::TurnStopping(_) => self.is_stopping = true,
            Kind::TurnEnded(_) => {
                self.is_stopping = false;
                self.require_rest(TurnsCleanUp, sandboxes, findings);
            }
            Kind::ResultsPruned(_) => self.require_rest(CompactionIsSafe, sandboxes, findings),
            Kind::ContextCompacted(compacted) if compacted.error.is_empty() => {
                self.require_rest(CompactionIsSafe, sandboxes, findings)
            }
            _ => {}
        }
    }

    pub fn ran(&mut self, tool: &str, label: &str, findings: &mut Findings) {
        if jobs::is_read_only(tool) {
            return;
        }
        let job = jobs::name(label);
        findings
            .require(NothingRunsTwice, self.ran.insert(job.into()), || format!("{job} ran twice"));
        findings.require(ResultsAreTrue, !self.said_unrun.contains(job), || {
            format!("{job} ran after its result said that it had not")
        });
    }

    fn made(&mut self, call: &ToolCall, findings: &mut Findings) {
        let label = jobs::label(&call.arguments_json).filter(|_| !jobs::is_read_only(&call.name));
        let job = label.map(|label| jobs::name(&label).into());
        let open = Open { job, execution_id: String::new() };
        findings.require(
            OneResultPerCall,
            self.open.insert(call.call_id.clone(), open).is_none(),
            || format!("two calls have the id {}", call.call_id),
        );
    }

    fn finished(&mut self, finished: &ToolCallFinished, findings: &mut Findings) {
        let result = finished.result.clone().unwrap_or_default();
        let open = self.open.remove(&result.call_id);
        findings.require(OneResultPerCall, open.is_some(), || {
            format!("{} got a result while it was not open", result.call_id)
        });
        let Some(Open { job, execution_id }) = open else { return };
        let outcome = finished.outcome();
        if matches!(outcome, ToolOutcome::Unknown | ToolOutcome::CancelUnconfirmed) {
            self.accounted_for.remove(&execution_id);
        }
        let Some(job) = job else { return };
        let has_run = self.ran.contains(&job);
        let is_unrun = outcome == ToolOutcome::NotRun || result.text.starts_with("Not run");
        let is_true = match outcome {
            _ if is_unrun => !has_run,
            ToolOutcome::Ran => has_run && !jobs::is_output_of_another(&result.text, &job),
            _ => true,
        };
        findings.require(ResultsAreTrue, is_true, || {
            format!("{job} has {}run, and got {finished:?}", if has_run { "" } else { "not " })
        });
        self.said_unrun.extend(is_unrun.then_some(job));
    }

    fn require_rest(
        &self,
        invariant: Invariant,
        sandboxes: &mut Sandboxes,
        findings: &mut Findings,
    ) {
        findings.require(invariant, self.open.is_empty(), || {
            format!("there is no result yet for {:?}", self.open.keys())
        });
        let Ok(sandbox) = sandboxes.find(&self.sandbox_id) else { return };
        for (id, execution) in sandbox.executions.iter().filter(|(_, run)| run.is_alive()) {
            findings.require(invariant, !self.accounted_for.contains(id), || {
                format!("{:?} is still running", execution.label)
            });
        }
    }
}
