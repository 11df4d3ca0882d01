//! A memory store. A write that is sent again under its id changes nothing.

use berth_api::v1::{Memory, MemoryDiagnostics};
use berth_machine::features::memory::{MemoryCall, Recalled, Work, WorkResult};
use berth_machine::{CallEnd, EffectResult, ToolOutput};

use crate::jobs;
use crate::world::World;

pub fn perform(world: &mut World, work: &Work) -> EffectResult {
    match work {
        Work::Recall(_) => WorkResult::Recalled(Box::new(recall(world))).into(),
        Work::Remember { memory_id, .. } => {
            WorkResult::Remembered { memory_id: memory_id.clone() }.into()
        }
        Work::Call { execution_id, call, .. } => use_tool(world, execution_id, call),
    }
}

fn recall(world: &mut World) -> Recalled {
    let memory = Memory { text: "The tests are slow.".into(), ..Default::default() };
    Recalled {
        diagnostics: MemoryDiagnostics::default(),
        profile: if world.rng.bool() { "Likes tea.".into() } else { String::new() },
        memories: vec![memory; world.rng.usize(0..3)],
    }
}

fn use_tool(world: &mut World, execution_id: &str, call: &MemoryCall) -> EffectResult {
    let MemoryCall::Save { text: label } = call else { panic!("no job calls {call:?}") };
    if world.memories.insert(execution_id.into()) {
        let call_id = world.audit.call_of(execution_id);
        world.audit.ran(&call_id, "memory_save", label);
    }
    EffectResult::ToolEnded { end: CallEnd::Ran(ToolOutput::ok(jobs::output(label))), fault: None }
}
