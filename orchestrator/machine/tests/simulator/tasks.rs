//! Passes each kind of work to the simulated service that does it. A task lives no longer than its
//! driver.

use berth_api::v1::SandboxPlaced;
use berth_machine::{
    EffectResult, FeatureWork, SandboxFault, Saved, State, Work, driver, features,
};

use crate::flaws::Flaw;
use crate::rejections::Inspection;
use crate::sandboxes::{Refusal, Sandbox};
use crate::world::{World, pick};
use crate::{hooks, memory, model, outages, outcomes, parent, skills, subagents, surveys, tools};

pub struct Task {
    work: Work,
    context: TaskContext,
    has_ended: bool,
    /// Kept until the driver takes it.
    pub result: Option<EffectResult>,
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
    /// The model that a call or a side call goes to.
    model: Option<String>,
    inspection: Inspection,
    /// The survey that follows a sandbox call.
    survey: Option<features::surroundings::Work>,
}

impl TaskContext {
    pub fn attempt(&self, is_read_only: bool) -> driver::Attempt {
        driver::Attempt { is_first: self.is_first, is_read_only, sent: self.sent }
    }
}

impl Task {
    pub fn start(world: &mut World, task: driver::Task, epoch: i64, state: &State) -> Self {
        let driver::Task { work, is_first, is_cancelled, .. } = task;
        world.reached.add_work(&work);
        if !is_first && matches!(work, Work::SideCall(_)) {
            world.note("a side call is sent again");
        }
        let is_first = is_first || world.flaw == Some(Flaw::InheritedAsUnsent);
        let prompt = (work == Work::CallModel).then(|| state.prompt());
        let tokens = prompt.as_ref().map_or(0, model::count);
        let inspection = prompt.as_ref().map(Inspection::of).unwrap_or_default();
        let survey = match &work {
            Work::RunTool(run) => features::surroundings::after_call(state, run),
            _ => None,
        };
        let model = match work {
            Work::CallModel => Some(state.prompt().settings.name),
            Work::SideCall(purpose) => Some(state.side_prompt(purpose).settings.name),
            _ => None,
        };
        let context = TaskContext {
            epoch,
            is_first,
            is_cancelled,
            sent: 0,
            tokens,
            model,
            inspection,
            survey,
        };
        Self { work, context, has_ended: false, result: None }
    }

    pub fn is_running(&self) -> bool {
        !self.has_ended
    }

    pub fn is_cancelled(&self) -> bool {
        self.context.is_cancelled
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

/// Returns `None` while the work is still running.
fn perform(world: &mut World, work: &Work, task: &mut TaskContext) -> Option<EffectResult> {
    if let Some(failure) = task.model.as_ref().and_then(|model| outages::strike(world, model)) {
        return Some(failure);
    }
    Some(match work {
        Work::CallModel => (task.inspection.rejection(world))
            .unwrap_or_else(|| model::reply(world, task.is_cancelled, task.tokens)),
        Work::SideCall(_) | Work::Checkpoint { .. } if is_slow(world) => return None,
        Work::SideCall(purpose) => model::side_call(world, *purpose),
        Work::Feature(feature) => perform_for_feature(world, work, feature.into(), task)?,
        Work::RunTool(run) => {
            let result = tools::run(world, task, run)?;
            surveys::follow(world, result, task.survey.as_ref())
        }
        Work::StopExecution { boot, execution_id, .. } => {
            tools::stop_cell(world, task, boot, execution_id)
        }
        Work::PlaceSandbox { .. } | Work::CreateSandbox(_) | Work::WakeSandbox(_)
            if world.fails() =>
        {
            EffectResult::NotStarted(unreachable_node(world))
        }
        Work::PlaceSandbox { checkpoint, .. } => EffectResult::Placed(SandboxPlaced {
            node: pick(&mut world.rng, ["east", "west"]).into(),
            sandbox_id: world.name("sandbox"),
            snapshot_id: checkpoint.clone().map(|last| last.snapshot_id).unwrap_or_default(),
            ..Default::default()
        }),
        Work::CreateSandbox(placed) => started(world.sandboxes.create(&placed.sandbox_id)),
        Work::WakeSandbox(sandbox) => started(world.sandboxes.wake(&sandbox.sandbox_id)),
        Work::ParkSandbox(_) if world.fails() => {
            EffectResult::Parked { confirmed: false, lost_paths: Vec::new() }
        }
        Work::ParkSandbox(sandbox) => {
            let parked = world.sandboxes.enter(&sandbox.sandbox_id, task.epoch).map(Sandbox::stop);
            EffectResult::Parked {
                confirmed: !matches!(parked, Err(Refusal::StaleLease)),
                lost_paths: Vec::new(),
            }
        }
        Work::Checkpoint { sandbox, previous, .. } => {
            EffectResult::Checkpointed(if world.sandboxes.find(&sandbox.sandbox_id).is_err() {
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
        Work::LeaveSandbox(_) => {
            EffectResult::Parked { confirmed: !world.fails(), lost_paths: Vec::new() }
        }
    })
}

fn perform_for_feature(
    world: &mut World,
    work: &Work,
    feature: FeatureWork,
    task: &mut TaskContext,
) -> Option<EffectResult> {
    use features::hooks::Work::{Decide, Observe};
    use features::mcp::Work as McpWork;
    use features::memory::Work as MemoryWork;
    use features::skills::Work::{Load, Propose};

    Some(match &feature {
        FeatureWork::FileDelivery(_) | FeatureWork::Outcomes(_) if is_slow(world) => return None,
        FeatureWork::MemoryStores(_) | FeatureWork::Resources(_) if is_slow(world) => return None,
        FeatureWork::FileDelivery(_)
        | FeatureWork::MemoryStores(_)
        | FeatureWork::Resources(_)
        | FeatureWork::Outcomes(_)
        | FeatureWork::Memory(MemoryWork::Recall(_) | MemoryWork::Remember { .. })
        | FeatureWork::Skills(Propose { .. })
        | FeatureWork::Surroundings(_)
            if task.is_cancelled || world.fails() =>
        {
            work.failure("the service is away".into()).expect("it only supports the turn")
        }
        FeatureWork::FileDelivery(_) => features::file_delivery::WorkResult { error: None }.into(),
        FeatureWork::Resources(_) => features::resources::WorkResult(Default::default()).into(),
        FeatureWork::Outcomes(work) => outcomes::inspect(world, &work.task),
        FeatureWork::Memory(work) => memory::perform(world, work),
        FeatureWork::MemoryStores(_) => {
            features::memory_stores::WorkResult(Default::default()).into()
        }
        FeatureWork::Skills(Load { skill, .. }) => skills::load(world, skill),
        FeatureWork::Skills(Propose { candidate_id, reply }) => {
            skills::propose(world, candidate_id, reply)
        }
        FeatureWork::Subagents(work) if work.to == parent::PARENT => {
            parent::receive(world, &work.message)
        }
        FeatureWork::Subagents(work) => subagents::receive(world, &work.to, &work.message),
        FeatureWork::Surroundings(work) => surveys::perform(world, work).into(),
        FeatureWork::Web(work) => tools::use_web(world, task, &work.call_id, &work.call),
        FeatureWork::Mcp(McpWork::List { .. }) => crate::mcp::list(world),
        FeatureWork::Mcp(McpWork::Call(call)) => crate::mcp::call(world, task, call)?,
        FeatureWork::Hooks(Decide { request, .. }) => hooks::decide(world, request),
        FeatureWork::Hooks(Observe { .. }) => hooks::observe(world),
    })
}

/// Some work usually takes several steps, so that the conversation moves on in the meantime.
fn is_slow(world: &mut World) -> bool {
    world.risk(0.6)
}

/// A node counts as gone only if there is another to move to.
pub fn unreachable_node(world: &mut World) -> SandboxFault {
    let fault = if world.chance(0.7) { SandboxFault::Gone } else { SandboxFault::Broken };
    fault("the node is away".into())
}

fn started(boot_id: Result<String, Refusal>) -> EffectResult {
    match boot_id {
        Ok(boot_id) => {
            EffectResult::Started(berth_api::v1::SandboxReady { boot_id, ..Default::default() })
        }
        Err(_) => EffectResult::NotStarted(SandboxFault::Gone("no such sandbox".into())),
    }
}
