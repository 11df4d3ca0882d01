//! Tool calls. Whatever its source, each passes the one gate and gets exactly one result: on
//! success, denial, interrupt and crash alike.
//!
//! ```text
//! Queued ─▶ Asking ─▶ Queued (approved)
//!    ├─▶ Running ◀─▶ Suspended (a cell, during a nested call)
//!    └─▶ Deferred (to the client)
//! Running, Deferred ─▶ Returned (held for hooks) ─▶ finished
//! ```

mod cell;
mod client;
mod finish;
pub mod sealed;
mod session;
mod start;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    ApprovalRequested, ModelCallFinished, ToolCall, ToolCallDeferred, ToolCallReturned,
};

pub use self::cell::{Cell, CellAnswer, CellPlan};
pub use self::cell::{await_stop as await_cell_stop, stop as stop_cell, stopped as cell_stopped};
pub use self::client::{pending_actions, resolve_approval, submit_result};
pub use self::finish::{
    CallEnd, MAX_NESTED_RESULT_CHARACTERS, ToolOutput, abandon, cancel, ended, wind_up,
};
pub use self::start::{advance, checked_arguments, pending};
use crate::tools::{Builtin, Catalog, Tool};
use crate::{Boot, EffectId, Location, Time};

const MAX_AT_ONCE: usize = 16;

/// The calls that have no result yet: a cell's nested call, then the last reply's in its order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Calls {
    open: Vec<OpenCall>,
    /// The Python cell that has started and not ended.
    pub cell: Option<Cell>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OpenCall {
    /// With its arguments as the hooks have left them.
    pub call: ToolCall,
    /// What its `sealed_arguments` hold.
    opened: Option<String>,
    /// The `python` call whose cell made this one.
    pub parent: Option<String>,
    pub stage: Stage,
    pub approved: bool,
    /// The event that started it, or 0.
    start_sequence: i64,
    cancelled: bool,
    requeues: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    Queued,
    Asking(ApprovalRequested),
    Deferred(ToolCallDeferred),
    Running(Run),
    Suspended(Run),
    Returned(ToolCallReturned),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    id: EffectId,
    start_time: Time,
    execution_id: String,
    boot: Option<Boot>,
}

impl OpenCall {
    fn new(call: &ToolCall, parent: Option<String>) -> Self {
        Self {
            call: call.clone(),
            opened: None,
            parent,
            stage: Stage::Queued,
            approved: false,
            start_sequence: 0,
            cancelled: false,
            requeues: 0,
        }
    }

    fn run(&self) -> Option<&Run> {
        match &self.stage {
            Stage::Running(run) => Some(run),
            _ => None,
        }
    }

    fn waits_for_client(&self) -> bool {
        matches!(self.stage, Stage::Asking(_) | Stage::Deferred(_))
    }
}

impl Calls {
    pub fn apply(&mut self, kind: &Kind, id: EffectId, time: Time, sandbox: Option<Location>) {
        cell::apply(self, kind, id);
        match kind {
            Kind::ModelCallFinished(reply) => {
                self.open.extend(of(reply).map(|call| OpenCall::new(call, None)))
            }
            Kind::ApprovalRequested(asked) => {
                self.change(&asked.call_id, |open| open.stage = Stage::Asking(asked.clone()))
            }
            Kind::ApprovalGranted(granted) => self.change(&granted.call_id, |open| {
                (open.stage, open.approved) = (Stage::Queued, true)
            }),
            Kind::ToolCallDeferred(deferred) => self.change(&deferred.call_id, |open| {
                (open.stage, open.start_sequence) = (Stage::Deferred(deferred.clone()), id.0);
            }),
            Kind::ToolCallStarted(started) => self.change(&started.call_id, |open| {
                let boot = sandbox
                    .filter(|_| !started.boot_id.is_empty())
                    .map(|sandbox| Boot { sandbox, id: started.boot_id.clone() });
                open.stage = Stage::Running(Run {
                    id,
                    start_time: time,
                    execution_id: started.execution_id.clone(),
                    boot,
                });
                open.start_sequence = id.0;
            }),
            Kind::ToolCallCancelling(cancelling) => {
                self.change(&cancelling.call_id, |open| open.cancelled = true)
            }
            Kind::ToolCallRequeued(requeued) => self.change(&requeued.call_id, |open| {
                (open.stage, open.start_sequence) = (Stage::Queued, 0);
                open.requeues += 1;
            }),
            Kind::ToolCallReturned(returned @ ToolCallReturned { result: Some(result), .. }) => {
                self.change(&result.call_id, |open| open.stage = Stage::Returned(returned.clone()));
            }
            Kind::ToolCallFinished(finished) => {
                self.open.retain(|open| {
                    finished
                        .result
                        .as_ref()
                        .is_none_or(|result| open.call.call_id != result.call_id)
                });
            }
            _ => {}
        }
    }

    pub fn get(&self, call_id: &str) -> Option<&OpenCall> {
        self.open.iter().find(|open| open.call.call_id == call_id)
    }

    pub fn change(&mut self, call_id: &str, change: impl FnOnce(&mut OpenCall)) {
        self.open.iter_mut().find(|open| open.call.call_id == call_id).map(change);
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn are_all_cut_off(&self) -> bool {
        !self.is_empty() && self.open.iter().all(|open| open.call.incomplete)
    }

    /// Whether something is going on in the sandbox that moving it would end.
    pub fn use_sandbox(&self, catalog: &Catalog) -> bool {
        let cell_is_active =
            self.live_cell().is_some() && !(self.wait_for_client() && self.are_stalled(catalog));
        cell_is_active || self.running().any(|(_, run)| run.boot.is_some())
    }

    pub fn wait_for_client(&self) -> bool {
        self.open.iter().any(OpenCall::waits_for_client)
    }

    pub fn queued_spawns(&self) -> usize {
        let is_spawn = |open: &&OpenCall| open.call.name == Builtin::SpawnAgent.name();
        self.open.iter().filter(is_spawn).filter(|open| open.stage == Stage::Queued).count()
    }

    /// Whether there are calls, and only a client or a sub-agent can move them on.
    pub fn are_stalled(&self, catalog: &Catalog) -> bool {
        // A cell that is to end still waits for the call that it has started.
        let is_nested_running = self.running().any(|(open, _)| open.parent.is_some());
        let is_active = |open: &OpenCall| match open.stage {
            Stage::Running(_) => !catalog.get(&open.call.name).is_some_and(Tool::is_about_agents),
            Stage::Returned(_) => true,
            Stage::Suspended(_) => {
                !is_nested_running && (open.cancelled || self.live_cell().is_none())
            }
            Stage::Queued | Stage::Asking(_) | Stage::Deferred(_) => false,
        };
        let is_held = |open: &OpenCall| open.waits_for_client() || open.run().is_some();
        self.open.iter().any(is_held)
            && !self.open.iter().any(is_active)
            && self.next(catalog).is_none()
    }

    pub fn live_cell(&self) -> Option<&Cell> {
        self.cell.as_ref().filter(|cell| !cell.is_dead)
    }

    fn running(&self) -> impl Iterator<Item = (&OpenCall, &Run)> {
        self.open.iter().filter_map(|open| Some((open, open.run()?)))
    }

    /// The next call to start. It overtakes no call that it may depend on, or that may depend on it.
    fn next(&self, catalog: &Catalog) -> Option<&OpenCall> {
        let index = self.open.iter().position(|open| open.stage == Stage::Queued)?;
        let overlaps =
            |open: &OpenCall| catalog.get(&open.call.name).is_none_or(|tool| tool.overlaps());
        let has_room = self.running().count() < MAX_AT_ONCE;
        (index == 0 || (has_room && self.open[..=index].iter().all(overlaps)))
            .then(|| &self.open[index])
    }
}

pub fn of(reply: &ModelCallFinished) -> impl Iterator<Item = &ToolCall> {
    reply.content.iter().filter_map(|part| match &part.block {
        Some(Block::ToolCall(call)) => Some(call),
        _ => None,
    })
}
