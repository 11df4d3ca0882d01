//! A hook service that allows, asks, denies, rewrites and fails at random.

use berth_api::v1::{DecideRequest, Decision, HookAnswered, HookPoint};
use berth_machine::Outcome;

use crate::jobs;
use crate::world::{World, pick};

pub const REWRITTEN: &str = " (rewritten)";

pub fn decide(world: &mut World, request: &DecideRequest) -> Outcome {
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
    Outcome::HookAnswered(HookAnswered {
        decision: decision.into(),
        replacement,
        ..Default::default()
    })
}

pub fn observe(world: &mut World) -> Outcome {
    if world.fails() { failure() } else { Outcome::HookAnswered(HookAnswered::default()) }
}

/// A rewritten call keeps its job's name, but the policy may now think otherwise of it.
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

fn failure() -> Outcome {
    Outcome::HookAnswered(HookAnswered { error: "the hook is away".into(), ..Default::default() })
}
