//! The copies of a sandbox in which an outcome's checks run. Checks fail at random.

use berth_api::v1::{CheckResult, Inspection};
use berth_machine::features::outcomes::{CopyTask, WorkResult};
use berth_machine::{EffectResult, SandboxFault};

use crate::world::World;

pub fn inspect(world: &mut World, task: &CopyTask) -> EffectResult {
    let commands = match task {
        CopyTask::Check(..) | CopyTask::Amend { .. } if world.risk(0.2) => {
            return EffectResult::NotStarted(SandboxFault::Gone("the node is full".into()));
        }
        CopyTask::Check(_, checks) => &checks.commands[..],
        CopyTask::Amend { .. } | CopyTask::Remove => &[],
    };
    let checks = commands.iter().map(|command| CheckResult {
        command: command.clone(),
        passed: !world.risk(0.3),
        ..Default::default()
    });
    WorkResult(Inspection { checks: checks.collect(), ..Default::default() }).into()
}
