//! Hands each kind of work to the part of the world that does it, as
//! `orchestrator/src/runtime/effects.rs` does. A task lives as long as its driver.

use berth_api::v1::{CheckResult, Inspection, SandboxPlaced};
use berth_machine::{CopyTask, Inspect, Outcome, SandboxFault, Saved, Work};

use crate::sandboxes::{Refusal, Sandbox};
use crate::world::{Flaw, World, pick};
use crate::{children, hooks, memory, model, tools};

pub struct Task {
    work: Work,
    pub attempt: Attempt,
    has_ended: bool,
    /// Until the driver takes it.
    pub outcome: Option<Outcome>,
}

/// What a task knows of itself.
pub struct Attempt {
    pub epoch: i64,
    /// Whether no earlier driver can have dispatched this effect.
    is_first: bool,
    pub is_cancelled: bool,
    /// How often this task has sent its request.
    pub sent: u32,
    /// The size of a model call's request.
    tokens: i64,
}

impl Attempt {
    /// Whether nothing can have started, given that `refused` of this task's sendings were refused.
    pub fn is_unsent(&self, world: &World, refused: u32) -> bool {
        (self.is_first || world.flaw == Some(Flaw::InheritedAsUnsent)) && self.sent <= refused
    }
}

impl Task {
    pub fn new(work: Work, epoch: i64, is_first: bool, tokens: i64) -> Self {
        let attempt = Attempt { epoch, is_first, is_cancelled: false, sent: 0, tokens };
        Self { work, attempt, has_ended: false, outcome: None }
    }

    pub fn poll(&mut self, world: &mut World) {
        if !self.has_ended && !world.risk(0.3) {
            self.outcome = perform(world, &self.work, &mut self.attempt);
            self.has_ended = self.outcome.is_some();
        }
    }
}

/// `None` while the work goes on.
fn perform(world: &mut World, work: &Work, attempt: &mut Attempt) -> Option<Outcome> {
    Some(match work {
        Work::CallModel => model::reply(world, attempt.is_cancelled, attempt.tokens),
        // Slowly, so that the conversation moves on meanwhile.
        Work::AskAside(_) | Work::Inspect(_) | Work::Deliver { .. } | Work::Checkpoint { .. }
            if world.risk(0.6) =>
        {
            return None;
        }
        Work::AskAside(purpose) => model::aside(world, *purpose),
        Work::Deliver { .. } | Work::Inspect(_) | Work::Recall(_) | Work::Remember { .. }
            if attempt.is_cancelled || world.fails() =>
        {
            work.failure("the service is away".into()).expect("it only supports the turn")
        }
        Work::Deliver { .. } => Outcome::Delivered { error: None },
        Work::Inspect(inspect) => inspected(world, inspect),
        Work::Recall(_) => memory::recall(world),
        Work::Remember { memory_id, .. } => Outcome::Remembered(Ok(memory_id.clone())),
        Work::UseMemory { execution_id, call, .. } => memory::use_tool(world, execution_id, call),
        Work::Post { to, mail } => children::post(world, to, mail),
        Work::RunTool(run) => tools::run(world, attempt, run)?,
        Work::StopCell { boot, execution_id, .. } => {
            tools::stop_cell(world, attempt, boot, execution_id)
        }
        Work::UseWeb { call_id, call, .. } => tools::use_web(world, attempt, call_id, call),
        Work::ListMcpTools { .. } => tools::list_mcp(world),
        Work::CallMcp(call) => tools::call_mcp(world, attempt, call)?,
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
            let parked =
                world.sandboxes.enter(&sandbox.sandbox_id, attempt.epoch).map(Sandbox::stop);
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
        other => {
            other.failure("the world does not do this".into()).expect("the agent has no such work")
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
