//! A memory store. A write that is sent again under its id changes nothing.

use berth_api::v1::{Memory, MemoryDiagnostics};
use berth_machine::memory::MemoryCall;
use berth_machine::{CallEnd, Outcome, ToolOutput};

use crate::jobs;
use crate::world::World;

pub fn recall(world: &mut World) -> Outcome {
    let memory = Memory { text: "The tests are slow.".into(), ..Default::default() };
    Outcome::Recalled {
        diagnostics: MemoryDiagnostics::default(),
        profile: if world.rng.bool() { "Likes tea.".into() } else { String::new() },
        memories: vec![memory; world.rng.usize(0..3)],
    }
}

pub fn use_tool(world: &mut World, execution_id: &str, call: &MemoryCall) -> Outcome {
    let MemoryCall::Save { text: label } = call else { panic!("no job calls {call:?}") };
    if world.memories.insert(execution_id.into()) {
        let call_id = world.audit.call_of(execution_id);
        world.audit.ran(&call_id, "memory_save", label);
    }
    Outcome::ToolEnded { end: CallEnd::Ran(ToolOutput::ok(jobs::output(label))), fault: None }
}
