//! A model that calls tools, answers and fails at random.

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{ModelCallFailed, ModelCallFinished, ModelFailure, ModelStop, ToolCall, Usage};
use berth_machine::{Outcome, block};

use crate::jobs::{self, Job};
use crate::world::{World, pick};

const ANSWER: &str = r#"{"done":true}"#;

pub fn reply(world: &mut World, is_cancelled: bool) -> Outcome {
    let text = |text: &str| vec![Block::Text(text.into())];
    // A whole reply can still beat its cancellation.
    if is_cancelled && world.chance(0.8) {
        return replied(pick(&mut world.rng, [Vec::new(), text("I was")]), ModelStop::Interrupted);
    }
    if world.fails() {
        let failure =
            if world.chance(0.85) { ModelFailure::Transient } else { ModelFailure::Permanent };
        let (failure, error) = (failure.into(), "the provider is away".into());
        return Outcome::ModelFailed(ModelCallFailed { failure, error, ..Default::default() });
    }
    let stop = if world.risk(0.06) {
        pick(&mut world.rng, [ModelStop::MaxOutputTokens, ModelStop::Refusal, ModelStop::Paused])
    } else {
        ModelStop::Finished
    };
    let content = if world.risk(0.7) {
        let count = pick(&mut world.rng, [1, 1, 1, 2, 3]);
        let is_cut_off = |index| index == count && stop == ModelStop::MaxOutputTokens;
        (1..=count).map(|index| call(world, is_cut_off(index))).collect()
    } else if world.risk(0.25) {
        let odd = [Vec::new(), text("Let me run the tests:"), text(jobs::FORBIDDEN)];
        pick(&mut world.rng, odd)
    } else {
        text(ANSWER)
    };
    replied(content, stop)
}

fn call(world: &mut World, incomplete: bool) -> Block {
    let mut recent = world.store.log.iter().rev().take(12);
    let has_yielded = recent.any(|event| matches!(event.kind, Some(Kind::CellYielded(_))));
    let (name, arguments_json) = if world.chance(if has_yielded { 0.6 } else { 0.02 }) {
        let action = pick(&mut world.rng, ["wait", "wait", "stop"]);
        ("python", format!(r#"{{"running_cell":"{action}"}}"#))
    } else if world.chance(0.03) {
        ("bash", "{not json".into())
    } else {
        let job = Job::from_model(world);
        (job.tool, job.arguments())
    };
    Block::ToolCall(ToolCall {
        name: name.into(),
        arguments_json,
        incomplete,
        ..Default::default()
    })
}

fn replied(content: Vec<Block>, stop: ModelStop) -> Outcome {
    Outcome::Replied(ModelCallFinished {
        content: content.into_iter().map(block).collect(),
        stop: stop.into(),
        usage: Some(Usage { input_tokens: 100, output_tokens: 10, ..Default::default() }),
        ..Default::default()
    })
}
