//! What a message asks of its turn: other tools, an outcome, or a round.

use berth_api::v1::{
    OutcomeCriteria, Participant, RequiredTool, RoundMode, RoundRobin, TurnOptions,
};
use fastrand::Rng;

use crate::agent;
use crate::world::pick;

pub fn random(rng: &mut Rng) -> Option<TurnOptions> {
    let plain = TurnOptions::default();
    Some(match rng.u32(0..20) {
        0..2 => TurnOptions { allowed_tools: vec!["bash".into(), "python".into()], ..plain },
        2..5 => TurnOptions { outcome: Some(outcome(rng)), ..plain },
        5..7 => TurnOptions { round_robin: Some(round(rng)), ..plain },
        _ => return None,
    })
}

fn outcome(rng: &mut Rng) -> OutcomeCriteria {
    let (rubric, checks) = pick(rng, [("It works.", 0), ("It works.", 1), ("", 2)]);
    OutcomeCriteria {
        rubric: rubric.into(),
        checks: (0..checks).map(|index| format!("check-{index}")).collect(),
        max_revisions: Some(rng.i32(0..3)),
        ..Default::default()
    }
}

fn round(rng: &mut Rng) -> RoundRobin {
    let required = RequiredTool { name: "bash".into(), ..Default::default() };
    let participants = (0..rng.u32(1..4)).map(|index| Participant {
        agent_id: format!("speaker-{index}"),
        model: (rng.f64() < 0.2).then(|| agent::other_model(rng)),
        tools: vec![pick(rng, ["*", "*", "bash"]).into()],
        required_tool: (rng.f64() < 0.2).then(|| required.clone()),
        ..Default::default()
    });
    RoundRobin {
        participants: participants.collect(),
        max_speeches: Some(rng.i32(1..5)),
        mode: pick(rng, [RoundMode::Auto, RoundMode::Strict]).into(),
        ..Default::default()
    }
}
