//! Tool calls. Whatever its source, each call passes the same gate and gets exactly one result, on
//! success, denial, interrupt and crash alike.
//!
//! ```text
//! Queued ─▶ Asking ─▶ Queued (approved)
//!    ├─▶ Running ◀─▶ Suspended (a cell, during a nested call)
//!    │      └─▶ AwaitingInput ─▶ Running or Queued (answered)
//!    └─▶ Deferred (to the client)
//! Running, Deferred ─▶ Returned (held for review) ─▶ finished
//! ```

mod cell;
mod checked;
mod client;
mod finish;
pub mod input;
pub mod job;
pub mod sealed;
mod start;
mod truncation;
mod waiting;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    ApprovalRequested, ModelCallFinished, ToolCall, ToolCallDeferred, ToolCallReturned,
};
use prost::bytes::Bytes;

pub use self::cell::{Cell, CellAnswer, CellPlan};
pub use self::cell::{await_stop as await_cell_stop, stop as stop_cell, stopped as cell_stopped};
pub use self::checked::Call;
pub use self::client::{pending_actions, resolve_approval, submit_result};
pub use self::finish::{CallEnd, ToolOutput, abandon, cancel, drain, ended};
pub use self::start::{abandon_unrunnable, advance, pending};
pub use self::truncation::MAX_NESTED_RESULT_CHARACTERS;
use super::tools::Source;
use super::workspace::{Boot, Workspace};
use super::{EffectId, Entry, State, Time};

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
    /// With its arguments as reviewers have rewritten them.
    pub call: ToolCall,
    /// Its `sealed_arguments`, decrypted.
    opened: Option<String>,
    /// The `python` call whose cell made this one.
    pub parent: Option<String>,
    pub stage: Stage,
    pub approved: bool,
    /// Set once it has asked for input, by when it may have done part of its work.
    pub exchange: Option<input::Exchange>,
    /// The event that started it, or 0.
    start_sequence: i64,
    /// Whether a client has asked for it to stop.
    pub cancelled: bool,
    /// Whether it may be in flight beside others of which the same is true.
    concurrent: bool,
    requeues: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    Queued,
    Asking(ApprovalRequested),
    Deferred(ToolCallDeferred),
    Running(Run),
    Suspended(Run),
    /// With the run that watches the call, if its server holds it open.
    AwaitingInput(Option<Run>),
    Returned(ToolCallReturned),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    id: EffectId,
    start_time: Time,
    execution_id: String,
    boot: Option<Boot>,
    /// Whether another session does the work.
    is_delegated: bool,
}

impl OpenCall {
    fn new(call: &ToolCall, parent: Option<String>, concurrent: bool) -> Self {
        Self {
            call: call.clone(),
            opened: None,
            parent,
            stage: Stage::Queued,
            approved: false,
            exchange: None,
            start_sequence: 0,
            cancelled: false,
            concurrent,
            requeues: 0,
        }
    }

    fn run(&self) -> Option<&Run> {
        match &self.stage {
            Stage::Running(run) | Stage::AwaitingInput(Some(run)) => Some(run),
            _ => None,
        }
    }

    fn waits_for_client(&self) -> bool {
        matches!(self.stage, Stage::Asking(_) | Stage::Deferred(_) | Stage::AwaitingInput(_))
    }
}

impl Calls {
    pub(super) fn apply(&mut self, Entry { kind, id, time, .. }: Entry, workspace: &Workspace) {
        cell::apply(self, kind, id);
        input::apply(self, kind, id);
        match kind {
            Kind::ModelCallFinished(reply) => {
                for call in of(reply) {
                    let concurrent = reply.concurrent_call_ids.contains(&call.call_id);
                    self.open.push(OpenCall::new(call, None, concurrent));
                }
            }
            Kind::ApprovalRequested(asked) => {
                self.change(&asked.call_id, |open| open.stage = Stage::Asking(asked.clone()))
            }
            Kind::ApprovalGranted(granted) => self.change(&granted.call_id, |open| {
                open.stage = Stage::Queued;
                open.approved = true;
            }),
            Kind::ToolCallDeferred(deferred) => self.change(&deferred.call_id, |open| {
                open.stage = Stage::Deferred(deferred.clone());
                open.start_sequence = id.0;
            }),
            Kind::ToolCallStarted(started) => self.change(&started.call_id, |open| {
                let sandbox = if started.boot_id.is_empty() { None } else { workspace.location() };
                let boot = sandbox.map(|sandbox| Boot { sandbox, id: started.boot_id.clone() });
                open.stage = Stage::Running(Run {
                    id,
                    start_time: time,
                    execution_id: started.execution_id.clone(),
                    boot,
                    is_delegated: started.delegated,
                });
                open.start_sequence = id.0;
            }),
            Kind::ToolCallCancelling(cancelling) => {
                self.change(&cancelling.call_id, |open| open.cancelled = true)
            }
            Kind::ToolCallRequeued(requeued) => self.change(&requeued.call_id, |open| {
                open.stage = Stage::Queued;
                open.start_sequence = 0;
                open.exchange.take_if(|exchange| exchange.question.holds_connection);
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

    fn change(&mut self, call_id: &str, change: impl FnOnce(&mut OpenCall)) {
        self.open.iter_mut().find(|open| open.call.call_id == call_id).map(change);
    }

    /// Replaces the text of a result that is held for review, and drops its images.
    pub fn replace_result(&mut self, call_id: &str, text: String, sealed: Bytes) {
        self.change(call_id, |open| {
            if let Stage::Returned(ToolCallReturned { result: Some(result), .. }) = &mut open.stage
            {
                result.text = text;
                result.sealed_text = sealed;
                result.images.clear();
            }
        });
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn are_all_cut_off(&self) -> bool {
        !self.is_empty() && self.open.iter().all(|open| open.call.incomplete)
    }

    /// Whether moving the sandbox would kill something that is running in it.
    pub fn use_sandbox(&self) -> bool {
        let cell_is_active =
            self.live_cell().is_some() && !(self.wait_for_client() && self.are_stalled());
        cell_is_active || self.running().any(|(_, run)| run.boot.is_some())
    }

    pub fn wait_for_client(&self) -> bool {
        self.open.iter().any(OpenCall::waits_for_client)
    }

    /// How many calls to this tool have yet to start.
    pub fn queued(&self, tool: &str) -> usize {
        self.open
            .iter()
            .filter(|open| open.call.name == tool && open.stage == Stage::Queued)
            .count()
    }

    /// Whether there are calls, and only a client or another session can move them on.
    pub fn are_stalled(&self) -> bool {
        // A cell that is being stopped still waits for the call that it has started.
        let is_nested_running = self.running().any(|(open, _)| open.parent.is_some());
        let is_active = |open: &OpenCall| match open.stage {
            Stage::Running(ref run) => !run.is_delegated,
            Stage::Returned(_) => true,
            Stage::AwaitingInput(_) => open.cancelled,
            Stage::Suspended(_) => {
                !is_nested_running && (open.cancelled || self.live_cell().is_none())
            }
            Stage::Queued | Stage::Asking(_) | Stage::Deferred(_) => false,
        };
        let is_held = |open: &OpenCall| open.waits_for_client() || open.run().is_some();
        self.open.iter().any(is_held) && !self.open.iter().any(is_active) && self.next().is_none()
    }

    pub fn live_cell(&self) -> Option<&Cell> {
        self.cell.as_ref().filter(|cell| !cell.is_dead)
    }

    fn running(&self) -> impl Iterator<Item = (&OpenCall, &Run)> {
        self.open.iter().filter_map(|open| Some((open, open.run()?)))
    }

    /// The next call to start. It overtakes no call that it may depend on, or that may depend on it.
    fn next(&self) -> Option<&OpenCall> {
        let index = self.open.iter().position(|open| open.stage == Stage::Queued)?;
        let has_capacity = self.running().count() < MAX_AT_ONCE;
        let may_overlap = has_capacity && self.open[..=index].iter().all(|open| open.concurrent);
        (index == 0 || may_overlap).then(|| &self.open[index])
    }
}

/// Whether a call to this tool may be in flight beside others of which the same is true. A call to
/// an unknown tool may, since it is refused at once.
pub(super) fn may_run_concurrently(state: &State, tool: &str) -> bool {
    let tool = state.turn.as_ref().and_then(|turn| turn.catalog(state).get(tool));
    tool.is_none_or(|tool| {
        tool.read_only || tool.delegates || matches!(tool.source, Source::Client)
    })
}

/// The tool calls in a reply.
pub fn of(reply: &ModelCallFinished) -> impl Iterator<Item = &ToolCall> {
    reply.content.iter().filter_map(|part| match &part.block {
        Some(Block::ToolCall(call)) => Some(call),
        _ => None,
    })
}
