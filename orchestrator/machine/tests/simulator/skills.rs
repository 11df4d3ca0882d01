//! The skill library: the skills that a session is pinned to, and the candidates that it proposes.

use berth_api::v1::Skill;
use berth_machine::features::skills::WorkResult;
use berth_machine::{CallEnd, EffectResult, ToolOutput};

use crate::flaws::Flaw;
use crate::world::{World, pick};

const NAMES: [&str; 2] = ["charts", "release-notes"];

pub fn pinned() -> Vec<Skill> {
    let skill = |name: &str| Skill {
        skill_id: name.into(),
        version: 1,
        description: format!("How to make {name}."),
        ..Default::default()
    };
    NAMES.map(skill).into()
}

/// The arguments of a call to `load_skill`, which sometimes name a skill that does not exist.
pub fn arguments(world: &mut World) -> String {
    let name = if world.chance(0.1) { "missing" } else { pick(&mut world.rng, NAMES) };
    format!(r#"{{"name":"{name}"}}"#)
}

pub fn instructions(name: &str) -> String {
    format!("Instructions for {name}.")
}

pub fn load(world: &mut World, skill: &Skill) -> EffectResult {
    let output = if world.fails() {
        ToolOutput::error("the skill has been deleted")
    } else {
        ToolOutput::ok(instructions(&skill.skill_id))
    };
    EffectResult::ToolEnded { end: CallEnd::Ran(output), fault: None }
}

/// Storing a candidate again under the same id changes nothing.
pub fn propose(world: &mut World, candidate_id: &str, reply: &str) -> EffectResult {
    let candidate_id = match world.flaw {
        Some(Flaw::RenamesCandidates) => world.name("candidate"),
        _ => candidate_id.into(),
    };
    world.audit.proposed(&candidate_id, reply);
    WorkResult::Proposed { candidate_id }.into()
}
