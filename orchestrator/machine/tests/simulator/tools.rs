//! Tool calls, under the recovery rules of `orchestrator/src/tools`: sending a call again
//! re-attaches, and a refusal proves that it never ran only to the first who sent it.

use berth_api::v1::{McpTool, OutputMark, ToolDefinition};
use berth_machine::tools::{Invocation, WebCall};
use berth_machine::{Boot, CallEnd, McpCall, Outcome, SandboxFault, ToolOutput, ToolRun};

use crate::invariants::Invariant;
use crate::jobs::{self, Job};
use crate::sandboxes::{Execution, Refusal, Status};
use crate::tasks::{Attempt, unreachable_node};
use crate::world::{Flaw, World};

pub fn run(world: &mut World, attempt: &mut Attempt, run: &ToolRun) -> Option<Outcome> {
    let is_read_only = run.invocation.tool().is_read_only();
    if attempt.is_cancelled && (is_read_only || world.fails()) {
        return Some(given_up(is_read_only || attempt.is_unsent(world, 0)));
    }
    attempt.sent += 1;
    if world.fails() {
        // Either the request or its response is lost, and the task may try again.
        if world.rng.bool() {
            _ = send(world, attempt, run);
        }
        let fault = world.rng.bool().then(|| unreachable_node(world));
        return world.chance(0.4).then(|| unsettled(is_read_only, fault));
    }
    match send(world, attempt, run) {
        Ok(end) => end.map(ended),
        Err(refusal) => Some(refused(world, attempt, is_read_only, refusal)),
    }
}

/// One request to the sandbox: start or attach, and hear where the execution stands.
fn send(world: &mut World, attempt: &Attempt, run: &ToolRun) -> Result<Option<CallEnd>, Refusal> {
    let boot = Boot { sandbox: run.sandbox.clone(), id: run.boot_id.clone() };
    let (tool, label) = (run.invocation.tool().name(), label(&run.invocation));
    let execution_id = match world.flaw {
        Some(Flaw::NoReattach) => format!("{}-{}", run.execution_id, attempt.epoch),
        _ => run.execution_id.clone(),
    };
    let sandbox = world.sandboxes.enter_boot(&boot, attempt.epoch)?;
    if jobs::is_read_only(tool) {
        return Ok(Some(run_at_once(world, &run.call_id, tool, label)));
    }
    if attempt.is_cancelled && matches!(tool, "bash" | "python") {
        sandbox.kill(&execution_id);
    }
    if !sandbox.executions.contains_key(&execution_id) {
        start(world, &run.call_id, tool, label);
        let calls = if tool == "python" { world.rng.usize(0..4) } else { 0 };
        let script = (0..calls).map(|_| Job::from_cell(world)).collect();
        let sandbox = world.sandboxes.enter_boot(&boot, attempt.epoch)?;
        sandbox.executions.insert(execution_id.clone(), Execution::new(label, script));
    } else if attempt.sent == 1 && !attempt.is_cancelled && tool == "bash" {
        world.note("a command is re-attached");
    }

    let padding = world.padding();
    let sandbox = world.sandboxes.enter_boot(&boot, attempt.epoch)?;
    let execution = sandbox.executions.get_mut(&execution_id).expect("it has started");
    if let Some(answer) = &run.cell.answer
        && let Some(job) = execution.answer(answer)
    {
        let is_its_own = !jobs::is_output_of_another(&answer.text, &job.label);
        world.audit.require(Invariant::ResultsAreTrue, is_its_own, || {
            format!("the cell's call {:?} was given {answer:?}", job.label)
        });
    }
    if !attempt.is_cancelled && run.cell.yield_at.is_some_and(|time| time <= world.now) {
        let (output, shown) = (ToolOutput::ok("so far"), OutputMark::default());
        return Ok(Some(CallEnd::Yielded { output, shown }));
    }
    if world.rng.bool() {
        execution.advance();
    }
    Ok(match &execution.status {
        Status::Running => None,
        Status::Done => {
            Some(CallEnd::Ran(ToolOutput::ok(jobs::output(&execution.label) + &padding)))
        }
        Status::Killed => Some(CallEnd::Cancelled(ToolOutput::error("killed"))),
        Status::Asking(index, job) => Some(CallEnd::Asked {
            index: *index,
            name: job.tool.into(),
            arguments_json: job.arguments(),
            sealed: Default::default(),
            streamed: OutputMark::default(),
        }),
    })
}

pub fn stop_cell(world: &mut World, attempt: &Attempt, boot: &Boot, execution_id: &str) -> Outcome {
    let confirmed = !world.fails() && {
        let sandbox = world.sandboxes.enter_boot(boot, attempt.epoch);
        !matches!(sandbox.map(|sandbox| sandbox.kill(execution_id)), Err(Refusal::StaleLease))
    };
    Outcome::CellStopped { confirmed }
}

pub fn use_web(world: &mut World, attempt: &Attempt, call_id: &str, call: &WebCall) -> Outcome {
    let (WebCall::Fetch { url: label } | WebCall::Search { query: label }) = call;
    if attempt.is_cancelled {
        return given_up(true);
    }
    ended(run_at_once(world, call_id, "web_fetch", label))
}

pub fn list_mcp(world: &mut World) -> Outcome {
    let tool = |name: &str, read_only| McpTool {
        definition: Some(ToolDefinition {
            name: name.into(),
            input_schema_json: "{}".into(),
            ..Default::default()
        }),
        read_only,
        ..Default::default()
    };
    Outcome::McpListed(if world.fails() {
        Err("the server is away".into())
    } else {
        Ok(vec![tool("search", true), tool("update", false)])
    })
}

/// A server cannot be re-attached to, so a call with effects is sent only by the first to try.
pub fn call_mcp(world: &mut World, attempt: &mut Attempt, call: &McpCall) -> Option<Outcome> {
    let is_harmless = call.read_only || attempt.is_unsent(world, 0);
    if attempt.is_cancelled {
        return Some(given_up(is_harmless));
    }
    if !is_harmless {
        return Some(unsettled(false, None));
    }
    attempt.sent += 1;
    if let Some(boot) = &call.boot
        && let Err(refusal) = world.sandboxes.enter_boot(boot, attempt.epoch)
    {
        return Some(refused(world, attempt, call.read_only, refusal));
    }
    let label = jobs::label(&call.arguments_json).unwrap_or_default();
    let end = run_at_once(world, &call.call_id, &format!("crm__{}", call.tool), &label);
    (!world.fails()).then(|| ended(end))
}

fn label(invocation: &Invocation) -> &str {
    match invocation {
        Invocation::Bash { command: label, .. } | Invocation::Python { code: label, .. } => {
            label.as_deref().unwrap_or_default()
        }
        Invocation::Read { file_path, .. } | Invocation::Write { file_path, .. } => file_path,
        _ => panic!("no job calls {invocation:?}"),
    }
}

fn start(world: &mut World, call_id: &str, tool: &str, label: &str) {
    if world.audit.ran(call_id, tool, label) {
        world.note(if label.starts_with(jobs::NESTED) {
            "an approved call runs from a cell"
        } else {
            "an approved call runs"
        });
    }
}

fn run_at_once(world: &mut World, call_id: &str, tool: &str, label: &str) -> CallEnd {
    start(world, call_id, tool, label);
    let output = ToolOutput::ok(jobs::output(label) + &world.padding());
    CallEnd::Ran(ToolOutput { is_error: world.risk(0.2), ..output })
}

fn refused(world: &World, attempt: &Attempt, is_read_only: bool, refusal: Refusal) -> Outcome {
    let (refused, fault) = match refusal {
        Refusal::BootMismatch => (1, Some(SandboxFault::Reset)),
        Refusal::NotFound => (1, Some(SandboxFault::Gone("no such sandbox".into()))),
        Refusal::StaleLease => (0, None),
    };
    unsettled(is_read_only || attempt.is_unsent(world, refused), fault)
}

fn unsettled(is_harmless: bool, fault: Option<SandboxFault>) -> Outcome {
    Outcome::ToolEnded {
        end: if is_harmless { CallEnd::Undelivered } else { CallEnd::Unknown },
        fault,
    }
}

fn given_up(is_harmless: bool) -> Outcome {
    ended(if is_harmless { CallEnd::Undelivered } else { CallEnd::CancelUnconfirmed })
}

fn ended(end: CallEnd) -> Outcome {
    Outcome::ToolEnded { end, fault: None }
}
