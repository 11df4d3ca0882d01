//! Tool calls to a sandbox and the web. These send the requests and lose some of them.
//! What an error or a cancel means for the call is decided by the real [`Attempt`].
//!
//! [`Attempt`]: berth_machine::driver::Attempt

use berth_api::v1::OutputMark;
use berth_machine::driver::SandboxError;
use berth_machine::features::web::WebCall;
use berth_machine::tools::{BashCall, Invocation, JobAction};
use berth_machine::{Boot, CallEnd, EffectResult, JobPlan, SandboxFault, ToolOutput, ToolRun};

use crate::flaws::Flaw;
use crate::invariants::Invariant;
use crate::jobs::{self, Job};
use crate::sandboxes::{Execution, Refusal, Status};
use crate::secrets;
use crate::tasks::{TaskContext, unreachable_node};
use crate::world::World;

pub fn run(world: &mut World, task: &mut TaskContext, run: &ToolRun) -> Option<EffectResult> {
    let is_read_only = run.invocation.tool().is_read_only();
    if task.is_cancelled && (is_read_only || world.fails()) {
        return Some(ended(task.attempt(is_read_only).cancelled()));
    }
    task.sent += 1;
    let error = if world.fails() {
        let error = random_error(world, task, run);
        // The task may try again.
        if world.chance(0.6) {
            return None;
        }
        error
    } else {
        match send(world, task, run) {
            Ok(end) => return end.map(ended),
            Err(refusal) => refusal.into(),
        }
    };
    let (end, fault) = task.attempt(is_read_only).failed(error);
    Some(EffectResult::ToolEnded { end, fault })
}

/// An error that does not prove that the request started nothing may follow one that did start.
fn random_error(world: &mut World, task: &TaskContext, run: &ToolRun) -> SandboxError {
    let error = match world.rng.u32(0..10) {
        0 => return SandboxError::Refused("too many calls".into()),
        1 => return SandboxError::Unusable(unreachable_node(world)),
        2 => SandboxError::Cancelled,
        3..6 => SandboxError::Undetermined,
        _ => SandboxError::Failed(unreachable_node(world)),
    };
    if world.rng.bool() {
        _ = send(world, task, run);
    }
    error
}

/// One request to the sandbox: starts the execution or attaches to it, and returns its status.
fn send(world: &mut World, task: &TaskContext, run: &ToolRun) -> Result<Option<CallEnd>, Refusal> {
    let boot = Boot { sandbox: run.sandbox.clone(), id: run.boot_id.clone() };
    let (tool, label) = (run.invocation.tool().name(), label(&run.invocation));
    let execution_id = match world.flaw {
        Some(Flaw::NoReattach) => format!("{}-{}", run.execution_id, task.epoch),
        _ => run.execution_id.clone(),
    };
    if let (Some(job), Invocation::Bash(bash)) = (&run.job, &run.invocation) {
        return act_on_job(world, task, run, job, bash, execution_id);
    }
    let sandbox = world.sandboxes.enter_boot(&boot, task.epoch)?;
    if jobs::is_read_only(tool) {
        return Ok(Some(run_at_once(world, &run.call_id, tool, label)));
    }
    if task.is_cancelled && matches!(tool, "bash" | "python") {
        sandbox.kill(&execution_id);
    }
    if !sandbox.executions.contains_key(&execution_id) {
        start(world, &run.call_id, tool, label);
        let calls = if tool == "python" { world.rng.usize(0..4) } else { 0 };
        let script = (0..calls).map(|_| Job::from_cell(world)).collect();
        let sandbox = world.sandboxes.enter_boot(&boot, task.epoch)?;
        sandbox.executions.insert(execution_id.clone(), Execution::new(label, script));
    } else if task.sent == 1 && !task.is_cancelled && tool == "bash" {
        world.note("a command is re-attached");
    }

    let padding = world.padding();
    let sandbox = world.sandboxes.enter_boot(&boot, task.epoch)?;
    let execution = sandbox.executions.get_mut(&execution_id).expect("it has started");
    if let Some(answer) = &run.cell.answer
        && let Some(job) = execution.answer(answer)
    {
        let is_its_own = !jobs::is_output_of_another(&answer.text, &job.label);
        world.audit.require(Invariant::ResultsAreTrue, is_its_own, || {
            format!("the cell's call {:?} was given {answer:?}", job.label)
        });
    }
    if !task.is_cancelled && run.yield_at.is_some_and(|time| time <= world.now) {
        return Ok(Some(yielded()));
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
        Status::Asking(index, job) => {
            let (arguments_json, sealed) = secrets::mask_and_seal(&secrets::KEY, &job.arguments());
            Some(CallEnd::Asked {
                index: *index,
                name: job.tool.into(),
                arguments_json,
                sealed,
                streamed: OutputMark::default(),
            })
        }
    })
}

/// Types into a job, stops it or waits for it. A boot remembers a write as it does an execution.
fn act_on_job(
    world: &mut World,
    task: &TaskContext,
    run: &ToolRun,
    job: &JobPlan,
    bash: &BashCall,
    write_id: String,
) -> Result<Option<CallEnd>, Refusal> {
    let boot = Boot { sandbox: run.sandbox.clone(), id: run.boot_id.clone() };
    let sandbox = world.sandboxes.enter_boot(&boot, task.epoch)?;
    // Only a flaw gives a job another id than its execution has.
    let Some(execution) = sandbox.executions.get(&job.execution_id) else {
        return Ok(Some(CallEnd::Unknown));
    };
    if bash.uses_input() {
        if !sandbox.executions.contains_key(&write_id) {
            if !execution.is_alive() {
                return Ok(Some(CallEnd::not_run("the job is not running")));
            }
            sandbox.executions.entry(write_id).or_insert(Execution::new("", Vec::new())).advance();
            start(world, &run.call_id, "bash", bash.command());
            world.note("a job is typed into");
        }
        return Ok(Some(yielded()));
    }
    if bash.action() == JobAction::Stop || (task.is_cancelled && !job.is_background) {
        sandbox.kill(&job.execution_id);
    }
    let execution = sandbox.executions.get_mut(&job.execution_id).expect("it was there");
    let is_due = task.is_cancelled || run.yield_at.is_some_and(|time| time <= world.now);
    if world.rng.bool() {
        execution.advance();
    }
    Ok(match execution.status {
        Status::Running | Status::Asking(..) => is_due.then(yielded),
        Status::Done => Some(CallEnd::Ran(ToolOutput::ok(jobs::output(&execution.label)))),
        Status::Killed => Some(CallEnd::Cancelled(ToolOutput::error("killed"))),
    })
}

fn yielded() -> CallEnd {
    CallEnd::Yielded { output: ToolOutput::ok("so far"), shown: OutputMark::default() }
}

pub fn stop_cell(
    world: &mut World,
    task: &TaskContext,
    boot: &Boot,
    execution_id: &str,
) -> EffectResult {
    let confirmed = !world.fails() && {
        let sandbox = world.sandboxes.enter_boot(boot, task.epoch);
        !matches!(sandbox.map(|sandbox| sandbox.kill(execution_id)), Err(Refusal::StaleLease))
    };
    EffectResult::CellStopped { confirmed }
}

pub fn use_web(
    world: &mut World,
    task: &TaskContext,
    call_id: &str,
    call: &WebCall,
) -> EffectResult {
    let (WebCall::Fetch { url: label } | WebCall::Search { query: label }) = call;
    if task.is_cancelled {
        return ended(task.attempt(true).cancelled());
    }
    ended(run_at_once(world, call_id, "web_fetch", label))
}

fn label(invocation: &Invocation) -> &str {
    match invocation {
        Invocation::Bash(BashCall { command: label, .. })
        | Invocation::Python { code: label, .. } => label.as_deref().unwrap_or_default(),
        Invocation::File(call) => call.path().expect("every job names a file"),
    }
}

fn start(world: &mut World, call_id: &str, tool: &str, label: &str) {
    if label.contains(secrets::SECRET) {
        world.note("a sealed call runs");
    }
    if world.audit.ran(call_id, tool, label) {
        world.note(if label.starts_with(jobs::NESTED) {
            "an approved call runs from a cell"
        } else {
            "an approved call runs"
        });
    }
}

pub fn run_at_once(world: &mut World, call_id: &str, tool: &str, label: &str) -> CallEnd {
    start(world, call_id, tool, label);
    let output = ToolOutput::ok(jobs::output(label) + &world.padding());
    CallEnd::Ran(ToolOutput { is_error: world.risk(0.2), ..output })
}

impl From<Refusal> for SandboxError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::BootMismatch => Self::BootMismatch,
            Refusal::NotFound => Self::Unusable(SandboxFault::Gone("no such sandbox".into())),
            Refusal::StaleLease => Self::Undetermined,
        }
    }
}

pub fn ended(end: CallEnd) -> EffectResult {
    EffectResult::ToolEnded { end, fault: None }
}
