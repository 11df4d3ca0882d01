//! In some schedules the session is itself a sub-agent. This is its parent, which gives it one task
//! and receives its reports.

use berth_api::v1::{SandboxPlaced, ThreadParent};
use berth_machine::features::subagents::{Message, WorkResult};
use berth_machine::{Command, EffectResult};
use fastrand::Rng;

use crate::sandboxes::Sandboxes;
use crate::world::World;

pub const PARENT: &str = "parent";
/// The request id of the one message that may start a sub-agent's turn.
pub const TASK: &str = "task";

const TOOLS: [&str; 11] = [
    "bash",
    "python",
    "read",
    "write",
    "web_fetch",
    "lookup",
    "crm__search",
    "crm__update",
    "load_skill",
    "memory_save",
    "spawn_agent",
];

/// Half of the parents share their sandbox.
pub fn random(rng: &mut Rng, sandboxes: &mut Sandboxes) -> ThreadParent {
    let sandbox = rng.bool().then(|| {
        let sandbox_id = "sandbox-of-parent";
        _ = sandboxes.create(sandbox_id);
        SandboxPlaced { node: "east".into(), sandbox_id: sandbox_id.into(), ..Default::default() }
    });
    ThreadParent {
        session_id: PARENT.into(),
        thread: 1,
        depth: 1,
        sandbox,
        allowed_tools: TOOLS.map(String::from).into(),
        ..Default::default()
    }
}

pub fn receive(world: &mut World, message: &Message) -> EffectResult {
    let Message::Command(Command::Report(report)) = message else {
        panic!("a sub-agent has no reason to send {message:?}")
    };
    world.audit.reported_to_parent(report);
    WorkResult::Sent.into()
}
