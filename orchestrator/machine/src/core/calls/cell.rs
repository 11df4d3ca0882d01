//! Code mode: a Python cell that calls tools, or that outlasts its call.
//!
//! A cell runs in segments. Each is an effect that ends when the cell ends, calls a tool or yields.
//! Between segments the cell waits in its sandbox and the session has no task for it, so it survives
//! an orchestrator's crash. It does not survive its sandbox's boot, or its turn.

use berth_api::v1::event::Kind;
use berth_api::v1::{
    CellResumed, CellStopped, CellStopping, OutputMark, ToolCallFinished, ToolCallReturned,
    ToolOutcome,
};
use prost::bytes::Bytes;

use super::finish::{ToolOutput, dismiss, finish};
use super::{Calls, OpenCall, Run, Stage};
use crate::core::feature::Verdict;
use crate::core::tools::{CellAction, Invocation, SandboxTool};
use crate::core::workspace::Boot;
use crate::core::{Effect, EffectId, Events, State, Turn, Work};

pub const STILL_RUNNING: &str = r#"[The cell is still running. Call python with running_cell "wait" and a long wait_ms, or "stop" to end it.]"#;

#[derive(Clone, Debug, PartialEq)]
pub struct Cell {
    pub boot: Boot,
    pub execution_id: String,
    pub is_dead: bool,
    /// The call that is about to finish has yielded, so the cell stays.
    is_yielding: bool,
    stopping: Option<EffectId>,
    /// The index of its latest nested call.
    asked: i32,
    answer: Option<CellAnswer>,
    streamed: OutputMark,
    pub shown: OutputMark,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CellAnswer {
    pub index: i32,
    pub text: String,
    /// The exact text, where that is not `text`.
    pub sealed: Bytes,
    pub is_error: bool,
}

/// How to run one segment of a cell.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CellPlan {
    /// The tools that the cell may call.
    pub tools: Vec<String>,
    /// Whether an earlier segment started the cell, so that this one only attaches.
    pub has_begun: bool,
    /// The result of its latest nested call. Giving it twice is harmless.
    pub answer: Option<CellAnswer>,
    pub streamed: OutputMark,
}

/// Runs before the event is applied to the calls themselves.
pub fn apply(calls: &mut Calls, kind: &Kind, id: EffectId) {
    if matches!(kind, Kind::CellCalledTool(_) | Kind::CellYielded(_)) && calls.live_cell().is_none()
    {
        let running = calls.running().find(|(open, _)| is_python(open)).map(|(_, run)| run.clone());
        calls.cell = running.and_then(Cell::of);
    }
    let settled = match kind {
        Kind::ToolCallFinished(ToolCallFinished { result, .. })
        | Kind::ToolCallReturned(ToolCallReturned { result, .. }) => result.as_ref(),
        _ => None,
    };
    let ends_segment = settled.and_then(|result| calls.get(&result.call_id)).is_some_and(|open| {
        is_python(open) && matches!(open.stage, Stage::Running(_) | Stage::Suspended(_))
    });
    let Some(cell) = &mut calls.cell else { return };
    match kind {
        Kind::CellCalledTool(called) => {
            cell.asked = called.index;
            cell.answer = None;
            cell.streamed = called.streamed.unwrap_or_default();
            calls.change(&called.parent_call_id, |open| {
                if let Some(run) = open.run() {
                    open.stage = Stage::Suspended(run.clone());
                }
            });
            if let Some(call) = &called.call {
                let parent = Some(called.parent_call_id.clone());
                calls.open.insert(0, OpenCall::new(call, parent, called.concurrent));
            }
        }
        Kind::CellResumed(resumed) => calls.change(&resumed.call_id, |open| {
            if let Stage::Suspended(run) = &open.stage {
                open.stage = Stage::Running(Run { id, ..run.clone() });
            }
        }),
        Kind::CellYielded(yielded) => {
            cell.is_yielding = true;
            cell.shown = yielded.shown.unwrap_or_default();
            cell.streamed = cell.shown;
        }
        Kind::CellStopping(_) => cell.stopping = Some(id),
        Kind::SandboxStopped(_) | Kind::SandboxReleased(_) => cell.is_dead = true,
        Kind::ToolCallFinished(ToolCallFinished {
            result: Some(result), parent_call_id, ..
        }) if !parent_call_id.is_empty() => {
            cell.answer = Some(CellAnswer {
                index: cell.asked,
                text: result.text.clone(),
                sealed: result.sealed_text.clone(),
                is_error: result.is_error,
            });
        }
        Kind::CellStopped(_) => calls.cell = None,
        _ if ends_segment && !std::mem::take(&mut cell.is_yielding) => calls.cell = None,
        _ => {}
    }
}

impl Cell {
    fn of(run: Run) -> Option<Self> {
        let Run { boot, execution_id, .. } = run;
        Some(Self {
            boot: boot?,
            execution_id,
            is_dead: false,
            is_yielding: false,
            stopping: None,
            asked: 0,
            answer: None,
            streamed: OutputMark::default(),
            shown: OutputMark::default(),
        })
    }
}

/// The interpreter runs one cell at a time, so a second has to wait for the first.
pub fn gate(turn: &Turn, action: Option<CellAction>) -> Verdict {
    match (action, turn.calls.live_cell()) {
        (None, Some(_)) => Verdict::Refuse(format!("Not run. {STILL_RUNNING}")),
        (Some(_), None) => Verdict::Refuse("No cell is running. Pass `code` to run one.".into()),
        _ => Verdict::Allow,
    }
}

/// Resumes a suspended cell with the result of its nested call, or ends it.
pub fn advance(state: &State, turn: &Turn) -> Option<Events> {
    let open = turn.calls.open.iter().find(|open| matches!(open.stage, Stage::Suspended(_)))?;
    let is_dead = turn.calls.live_cell().is_none();
    let event = match turn.calls.open.iter().find(|nested| nested.parent.is_some()) {
        Some(nested) if is_dead || open.cancelled => dismiss(state, nested, "its cell has ended")?,
        Some(_) => return None,
        None if is_dead => {
            let output = ToolOutput::error(
                "The cell was ended part-way, while it waited for a tool, because its sandbox stopped. It was not run again.",
            );
            finish(state, open, ToolOutcome::Cancelled, output, None)
        }
        None => Kind::CellResumed(CellResumed { call_id: open.call.call_id.clone() }),
    };
    Some(vec![event])
}

/// The running cell that a call waits for or stops.
pub fn addressed<'a>(turn: &'a Turn, invocation: &Invocation) -> Option<&'a Cell> {
    invocation.cell_action().and(turn.calls.live_cell())
}

/// The cell that an earlier segment of this run started.
pub fn begun<'a>(turn: &'a Turn, run: &Run) -> Option<&'a Cell> {
    turn.calls.cell.as_ref().filter(|cell| cell.execution_id == run.execution_id)
}

pub fn plan(state: &State, turn: &Turn, open: &OpenCall, run: &Run) -> CellPlan {
    if !is_python(open) {
        return CellPlan::default();
    }
    let cell = begun(turn, run);
    CellPlan {
        tools: turn.catalog(state).reachable(true).map(|tool| tool.name().into()).collect(),
        has_begun: cell.is_some(),
        answer: cell.and_then(|cell| cell.answer.clone()),
        streamed: cell.map(|cell| cell.streamed).unwrap_or_default(),
    }
}

/// Kills a cell that the model left running. No events while that is under way.
pub fn stop(turn: &Turn) -> Option<Events> {
    match &turn.calls.cell {
        Some(Cell { stopping: Some(_), .. }) => Some(Vec::new()),
        Some(Cell { is_dead: false, .. }) => Some(vec![Kind::CellStopping(CellStopping {})]),
        _ => None,
    }
}

/// The model is not called while its cell is being killed, or it could ask to wait for that cell.
pub fn await_stop(turn: &Turn) -> Option<Events> {
    turn.calls.cell.as_ref()?.stopping.map(|_| Vec::new())
}

pub fn stopped(confirmed: bool) -> Events {
    vec![Kind::CellStopped(CellStopped { confirmed })]
}

pub fn pending(turn: &Turn) -> Option<(EffectId, Effect)> {
    let cell = turn.calls.cell.as_ref()?;
    let work =
        Work::StopExecution { boot: cell.boot.clone(), execution_id: cell.execution_id.clone() };
    Some((cell.stopping?, Effect { work, cancelled: true }))
}

fn is_python(open: &OpenCall) -> bool {
    open.call.name == SandboxTool::Python.name()
}
