//! The sandbox services. A boot remembers its executions by id, and they are lost when it ends.

use std::collections::BTreeMap;

use berth_machine::{Boot, CellAnswer};

use crate::jobs::Job;

#[derive(Default)]
pub struct Sandboxes(BTreeMap<String, Sandbox>);

#[derive(Default)]
pub struct Sandbox {
    boots: u32,
    pub boot_id: Option<String>,
    is_lost: bool,
    /// The newest lease epoch that this sandbox has seen.
    epoch: i64,
    pub executions: BTreeMap<String, Execution>,
}

#[derive(Clone, Copy)]
pub enum Refusal {
    BootMismatch,
    NotFound,
    StaleLease,
}

pub struct Execution {
    pub label: String,
    pub status: Status,
    /// The calls that a cell has yet to make.
    script: Vec<Job>,
    asked: i32,
}

#[derive(Clone)]
pub enum Status {
    Running,
    Asking(i32, Job),
    Done,
    Killed,
}

impl Sandboxes {
    pub fn create(&mut self, sandbox_id: &str) -> Result<String, Refusal> {
        self.0.entry(sandbox_id.into()).or_default();
        self.wake(sandbox_id)
    }

    /// Returns the boot's id.
    pub fn wake(&mut self, sandbox_id: &str) -> Result<String, Refusal> {
        let sandbox = self.find(sandbox_id)?;
        sandbox.boots += 1;
        Ok(sandbox.boot_id.get_or_insert(format!("{sandbox_id}-boot-{}", sandbox.boots)).clone())
    }

    pub fn find(&mut self, sandbox_id: &str) -> Result<&mut Sandbox, Refusal> {
        self.0.get_mut(sandbox_id).filter(|sandbox| !sandbox.is_lost).ok_or(Refusal::NotFound)
    }

    pub fn enter(&mut self, sandbox_id: &str, epoch: i64) -> Result<&mut Sandbox, Refusal> {
        let sandbox = self.find(sandbox_id)?;
        sandbox.epoch = sandbox.epoch.max(epoch);
        (sandbox.epoch == epoch).then_some(sandbox).ok_or(Refusal::StaleLease)
    }

    pub fn enter_boot(&mut self, boot: &Boot, epoch: i64) -> Result<&mut Sandbox, Refusal> {
        let sandbox = self.enter(&boot.sandbox.sandbox_id, epoch)?;
        (sandbox.boot_id.as_ref() == Some(&boot.id)).then_some(sandbox).ok_or(Refusal::BootMismatch)
    }

    pub fn executions(&mut self) -> impl Iterator<Item = &mut Execution> {
        self.0.values_mut().flat_map(|sandbox| sandbox.executions.values_mut())
    }
}

impl Sandbox {
    pub fn stop(&mut self) {
        self.boot_id = None;
        self.executions.clear();
    }

    pub fn lose(&mut self) {
        self.stop();
        self.is_lost = true;
    }

    /// Killing an execution that has not started prevents it from starting.
    pub fn kill(&mut self, execution_id: &str) {
        let unstarted = Execution::new("", Vec::new());
        let execution = self.executions.entry(execution_id.into()).or_insert(unstarted);
        if execution.is_alive() {
            execution.status = Status::Killed;
        }
    }
}

impl Execution {
    pub fn new(label: &str, script: Vec<Job>) -> Self {
        Self { label: label.into(), status: Status::Running, script, asked: 0 }
    }

    pub fn is_alive(&self) -> bool {
        matches!(self.status, Status::Running | Status::Asking(..))
    }

    pub fn advance(&mut self) {
        if matches!(self.status, Status::Running) {
            self.asked += 1;
            self.status =
                self.script.pop().map_or(Status::Done, |job| Status::Asking(self.asked, job));
        }
    }

    /// Returns the call that was answered, if the cell was waiting for this answer.
    pub fn answer(&mut self, answer: &CellAnswer) -> Option<Job> {
        let Status::Asking(index, job) = self.status.clone() else { return None };
        (index == answer.index).then(|| {
            self.status = Status::Running;
            job
        })
    }
}
