//! Passes each kind of work to the simulated service that does it. A task lives no longer than its
//! driver.

use berth_api::v1::{CheckResult, Inspection, SandboxPlaced};
use berth_machine::driver;
use berth_machine::{CopyTask, Inspect, Outcome, SandboxFault, Saved, State, Work};

use crate::flaws::Flaw;
use crate::sandboxes::{Refusal, Sandbox};
use crate::world::{World, pick};
use crate::{children, coverage, hooks, memory, model, parent, skills, tools};

pub struct Task {
    work: Work,
    context: TaskContext,
    has_ended: bool,
    /// Kept until the driver takes it.
    pub result: Option<Outcome>,
}

/// What a task knows about itself.
pub struct TaskContext {
    pub epoch: i64,
    is_first: bool,
    pub is_cancelled: bool,
    /// How many requests this task has sent.
    pub sent: u32,
    /// The size of a model call's request.
    tokens: i64,
}

impl TaskContext {
    pub fn attempt(&self, is_read_only: bool) -> driver::Attempt {
        driver::Attempt { is_first: self.is_first, is_read_only, sent: self.sent }
    }
}

impl Task {
    pub fn start(world: &mut World, task: driver::Task, epoch: i64, state: &State) -> Self {
        let driver::Task { work, is_first, is_cancelled, .. } = task;
        world.reached.insert(coverage::name_of_work(&work));
        if !is_first && matches!(work, Work::AskAside(_)) {
            world.note("a side call is sent again");
        }
        let is_first = is_first || world.flaw == Some(Flaw::InheritedAsUnsent);
        let tokens = if work == Work::CallModel { model::count(&state.prompt()) } else { 0 };
        let context = TaskContext { epoch, is_first, is_cancelled, sent: 0, tokens };
        Self { work, context, has_ended: false, result: None }
    }

    pub fn is_running(&self) -> bool {
        !self.has_ended
    }

    pub fn cancel(&mut self) {
        self.context.is_cancelled = true;
    }

    pub fn poll(&mut self, world: &mut World) {
        if !self.has_ended && !world.risk(0.3) {
            self.result = perform(world, &self.work, &mut self.context);
            self.has_ended = self.result.is_some();
        }
    }
}

/// `None` while the work goes on.
fn perform(world: &mut World, work: &Work, task: &mut TaskContext) -> Option<Outcome> {
    Some(match work {
        Work::CallModel => model::reply(world, task.is_cancelled, task.tokens),
        // Slowly, so that the conversation moves on meanwhile.
        Work::AskAside(_) | Work::Inspect(_) | Work::Deliver { .. } | Work::Checkpoint { .. }
            if world.risk(0.6) =>
        {
            return None;
        }
        Work::AskAside(purpose) => model::aside(world, *purpose),
        Work::Deliver { .. }
        | Work::Inspect(_)
        | Work::Recall(_)
        | Work::Remember { .. }
        | Work::ProposeSkill { .. }
            if task.is_cancelled || world.fails() =>
        {
            work.failure("the service is away".into()).expect("it only supports the turn")
        }
        Work::Deliver { .. } => Outcome::Delivered { error: None },
        Work::Inspect(inspect) => inspected(world, inspect),
        Work::Recall(_) => memory::recall(world),
        Work::Remember { memory_id, .. } => Outcome::Remembered(Ok(memory_id.clone())),
        Work::UseMemory { execution_id, call, .. } => memory::use_tool(world, execution_id, call),
        Work::Post { to, mail } if to == parent::PARENT => parent::receive(world, mail),
        Work::Post { to, mail } => children::post(world, to, mail),
        Work::RunTool(run) => tools::run(world, task, run)?,
        Work::StopCell { boot, execution_id, .. } => {
            tools::stop_cell(world, task, boot, execution_id)
        }
        Work::UseWeb { call_id, call, .. } => tools::use_web(world, task, call_id, call),
        Work::ListMcpTools { .. } => tools::list_mcp(world),
        Work::CallMcp(call) => tools::call_mcp(world, task, call)?,
        Work::Decide { request, .. } => hooks::decide(world, request),
        Work::Observe { .. } => hooks::observe(world),
        Work::PlaceSandbox { .. } | Work::CreateSandbox(_) | Work::WakeSandbox(_)
            if world.fails() =>
        {
            Outcome::NotStarted(unreachable_node(world))
        }
        Work::PlaceSandbox { checkpoint, .. } => Outcome::Placed(SandboxPlaced {
            node: pick(&mut world.rng, ["east", "west"]).into(),
            sandbox_id: world.name("sandbox"),
            snapshot_id: checkpoint.clone().map(|last| last.snapshot_id).unwrap_or_default(),
            ..Default::default()
        }),
        Work::CreateSandbox(placed) => started(world.sandboxes.create(&placed.sandbox_id)),
        Work::WakeSandbox(sandbox) => started(world.sandboxes.wake(&sandbox.sandbox_id)),
        Work::ParkSandbox(_) if world.fails() => {
            Outcome::Parked { confirmed: false, lost_paths: Vec::new() }
        }
        Work::ParkSandbox(sandbox) => {
            let parked = world.sandboxes.enter(&sandbox.sandbox_id, task.epoch).map(Sandbox::stop);
            Outcome::Parked {
                confirmed: !matches!(parked, Err(Refusal::StaleLease)),
                lost_paths: Vec::new(),
            }
        }
        Work::Checkpoint { sandbox, previous, .. } => {
            Outcome::Checkpointed(if world.sandboxes.find(&sandbox.sandbox_id).is_err() {
                Err(SandboxFault::Gone("no such sandbox".into()))
            } else if world.fails() || (world.is_store_down && !world.is_calm) {
                Err(SandboxFault::Broken("the snapshot store is away".into()))
            } else {
                Ok(Saved {
                    unchanged: previous.is_some() && world.chance(0.3),
                    ..Default::default()
                })
            })
        }
        Work::LoadSkill { skill, .. } => skills::load(world, skill),
        Work::ProposeSkill { candidate_id, reply } => skills::propose(world, candidate_id, reply),
        Work::LeaveSandbox(_) => {
            Outcome::Parked { confirmed: !world.fails(), lost_paths: Vec::new() }
        }
    })
}

fn inspected(world: &mut World, inspect: &Inspect) -> Outcome {
    let commands = match &inspect.task {
        CopyTask::Check(..) | CopyTask::Amend { .. } if world.risk(0.2) => {
            return Outcome::NotStarted(SandboxFault::Gone("the node is full".into()));
        }
        CopyTask::Check(_, checks) => &checks.commands[..],
        CopyTask::Amend { .. } | CopyTask::Remove => &[],
    };
    let checks = commands.iter().map(|command| CheckResult {
        command: command.clone(),
        passed: !world.risk(0.3),
        ..Default::default()
    });
    Outcome::Inspected(Inspection { checks: checks.collect(), ..Default::default() })
}

/// A node is given up only if there is another to go to.
pub fn unreachable_node(world: &mut World) -> SandboxFault {
    let fault = if world.chance(0.7) { SandboxFault::Gone } else { SandboxFault::Broken };
    fault("the node is away".into())
}

fn started(boot_id: Result<String, Refusal>) -> Outcome {
    match boot_id {
        Ok(boot_id) => Outcome::Started { boot_id },
        Err(_) => Outcome::NotStarted(SandboxFault::Gone("no such sandbox".into())),
    }
}
