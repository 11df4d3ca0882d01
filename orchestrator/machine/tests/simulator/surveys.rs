//! Surveys of the sandbox, which find an instruction file that comes, changes and goes.

use berth_api::v1::{InstructionFile, SurveyFinished};
use berth_machine::features::surroundings::{Work, WorkResult};
use berth_machine::{CallEnd, EffectResult};

use crate::world::World;

pub const PATH: &str = "/workspace/AGENTS.md";

pub fn perform(world: &mut World, work: &Work) -> WorkResult {
    let mut survey = SurveyFinished::default();
    if work.describes_system && work.sandbox.is_some() {
        survey.system = "System: simulated.".into();
    }
    if work.sandbox.is_some() && world.risk(0.1) {
        let text = if world.chance(0.3) { String::new() } else { world.name("rule") };
        survey.instructions.push(InstructionFile { path: PATH.into(), text });
    }
    WorkResult(survey)
}

pub fn follow(world: &mut World, result: EffectResult, work: Option<&Work>) -> EffectResult {
    match (&result, work) {
        (EffectResult::ToolEnded { end: CallEnd::Ran(_), fault: None }, Some(work)) => {
            result.with_finding(perform(world, work))
        }
        _ => result,
    }
}
