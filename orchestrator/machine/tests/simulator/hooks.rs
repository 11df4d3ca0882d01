//! A hook service that allows, asks, denies, rewrites and fails at random.

use berth_api::v1::{DecideRequest, Decision, HookAnswered, HookPoint};
use berth_machine::EffectResult;
use berth_machine::features::hooks::WorkResult;

use crate::jobs;
use crate::world::{World, pick};

pub const REWRITTEN: &str = " (rewritten)";

pub fn decide(world: &mut World, request: &DecideRequest) -> EffectResult {
    if world.fails() {
        return failure();
    }
    let decision = if world.risk(0.25) {
        pick(&mut world.rng, [Decision::Ask, Decision::Deny])
    } else {
        Decision::Allow
    };
    let replacement = if request.point() == HookPoint::Summary {
        world.note("a hook summarises");
        (!world.risk(0.1)).then(|| world.name("summary"))
    } else {
        world.risk(0.25).then(|| rewritten(world, request)).flatten()
    };
    answered(HookAnswered { decision: decision.into(), replacement, ..Default::default() })
}

pub fn observe(world: &mut World) -> EffectResult {
    if world.fails() { failure() } else { answered(HookAnswered::default()) }
}

/// A rewritten call keeps its job's name, but the policy may treat it differently.
fn rewritten(world: &mut World, request: &DecideRequest) -> Option<String> {
    match (request.point(), &request.tool_call) {
        (HookPoint::BeforeTool, Some(call)) => {
            let label = jobs::label(&call.arguments_json)?;
            let label = format!("{} {}", jobs::name(&label), jobs::word(world));
            Some(jobs::arguments(&call.name, &label))
        }
        _ => Some(format!("{}{REWRITTEN}", request.text)),
    }
}

fn answered(answer: HookAnswered) -> EffectResult {
    WorkResult(answer).into()
}

fn failure() -> EffectResult {
    answered(HookAnswered { error: "the hook is away".into(), ..Default::default() })
}
