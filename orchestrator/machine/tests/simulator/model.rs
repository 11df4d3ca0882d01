//! A model that calls tools, answers, summarises, grades and fails at random.

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    ModelCallFailed, ModelCallFinished, ModelFailure, ModelStop, SideCallPurpose, ToolCall, Usage,
};
use berth_machine::{EffectResult, Prompt, block};
use prost::Message;
use serde_json::json;

use crate::flaws::Flaw;
use crate::jobs::{self, Job};
use crate::world::{World, pick};
use crate::{outages, rejections, secrets, skills};

const ANSWER: &str = r#"{"done":true}"#;
pub const SATISFIED: &str = r#"{"verdict":"satisfied"}"#;

/// The provider's count of a request, which is not the machine's estimate.
pub fn count(prompt: &Prompt) -> i64 {
    let messages: usize = prompt.messages.iter().map(|message| message.encoded_len()).sum();
    (prompt.context.encoded_len() + messages) as i64 * 3 / 10
}

pub fn reply(world: &mut World, is_cancelled: bool, tokens: i64) -> EffectResult {
    let replied = |content, stop| replied(content, stop, tokens);
    // A complete reply can still arrive before the cancel takes effect.
    if is_cancelled && world.chance(0.8) {
        return replied(pick(&mut world.rng, [Vec::new(), text("I was")]), ModelStop::Interrupted);
    }
    if tokens > world.window || world.risk(0.02) {
        return failed(ModelFailure::ContextOverflow);
    }
    if world.fails() {
        return outage(world);
    }
    let stop = stop(world);
    let mut content = if world.risk(0.7) {
        let count = pick(&mut world.rng, [1, 1, 1, 2, 3]);
        let is_cut_off = |index| index == count && stop == ModelStop::MaxOutputTokens;
        (1..=count).map(|index| call(world, is_cut_off(index))).collect()
    } else if world.risk(0.25) {
        let odd = [Vec::new(), text("Let me run the tests:"), text(jobs::FORBIDDEN)];
        pick(&mut world.rng, odd)
    } else {
        text(ANSWER)
    };
    if matches!(content.first(), Some(Block::ToolCall(_))) && world.risk(0.03) {
        content.insert(0, Block::Text(rejections::POISON.into()));
    }
    replied(content, stop)
}

pub fn side_call(world: &mut World, purpose: SideCallPurpose) -> EffectResult {
    if world.risk(0.2) {
        return failed(pick(
            &mut world.rng,
            [ModelFailure::ContextOverflow, ModelFailure::Rejected],
        ));
    }
    if world.fails() {
        return outage(world);
    }
    let words = match purpose {
        _ if world.risk(0.05) => String::new(),
        SideCallPurpose::Grade if world.risk(0.5) => {
            let revise = r#"{"verdict":"needs_revision"}"#;
            pick(&mut world.rng, [revise, revise, r#"{"verdict":"failed"}"#, "Fine."]).into()
        }
        SideCallPurpose::Grade => SATISFIED.into(),
        SideCallPurpose::Skill => world.name("skill"),
        _ => world.name("summary"),
    };
    replied(text(&words), stop(world), 100)
}

fn stop(world: &mut World) -> ModelStop {
    use ModelStop::{ContextFull, Finished, MaxOutputTokens, Paused, Refusal};
    if world.risk(0.08) {
        pick(&mut world.rng, [MaxOutputTokens, Refusal, Paused, ContextFull])
    } else {
        Finished
    }
}

fn outage(world: &mut World) -> EffectResult {
    failed(if world.chance(0.85) { ModelFailure::Transient } else { ModelFailure::Permanent })
}

fn failed(failure: ModelFailure) -> EffectResult {
    let (failure, error) = (failure.into(), "the provider refuses".into());
    EffectResult::ModelFailed(ModelCallFailed { failure, error, ..Default::default() })
}

fn text(text: &str) -> Vec<Block> {
    vec![Block::Text(text.into())]
}

fn call(world: &mut World, incomplete: bool) -> Block {
    let mut recent = world.store.log.iter().rev().take(12);
    let has_yielded = recent.any(|event| matches!(event.kind, Some(Kind::CellYielded(_))));
    let (name, arguments_json) = if world.chance(if has_yielded { 0.6 } else { 0.02 }) {
        let action = pick(&mut world.rng, ["wait", "wait", "stop"]);
        ("python", format!(r#"{{"running_cell":"{action}"}}"#))
    } else if let Some(job) = latest_job(world).filter(|_| world.chance(0.3)) {
        let arguments = match pick(&mut world.rng, ["wait", "wait", "type", "stop"]) {
            "type" => {
                json!({ "job": job, "action": "type", "command": Job::from_model(world).label })
            }
            action => json!({ "job": job, "action": action }),
        };
        ("bash", arguments.to_string())
    } else if world.audit.has_goal() && world.chance(0.15) {
        let status = pick(&mut world.rng, ["completed", "blocked", "paused"]);
        ("update_goal", format!(r#"{{"status":"{status}"}}"#))
    } else if let Some(handle) = world.audit.latest_subagent().filter(|_| world.chance(0.3)) {
        let action = pick(&mut world.rng, ["wait", "status", "cancel"]);
        ("check_agent", format!(r#"{{"handle":{handle},"action":"{action}"}}"#))
    } else if world.has_skills && world.chance(0.2) {
        ("load_skill", skills::arguments(world))
    } else if world.chance(0.03) {
        let content = world.name("todo");
        ("todo_write", format!(r#"{{"todos":[{{"content":"{content}","status":"pending"}}]}}"#))
    } else if world.chance(0.03) {
        ("bash", "{not json".into())
    } else {
        let job = Job::from_model(world);
        (job.tool, job.arguments())
    };
    let key = if world.risk(0.1) { secrets::LOST_KEY } else { secrets::KEY };
    let (arguments_json, sealed_arguments) = match world.flaw {
        Some(Flaw::SkipsMasking) => (arguments_json, Default::default()),
        _ => secrets::mask_and_seal(&key, &arguments_json),
    };
    Block::ToolCall(ToolCall {
        name: name.into(),
        arguments_json,
        sealed_arguments,
        incomplete,
        ..Default::default()
    })
}

fn latest_job(world: &World) -> Option<i32> {
    world.store.log.iter().rev().take(40).find_map(|event| match &event.kind {
        Some(Kind::JobChanged(changed)) => Some(changed.job),
        _ => None,
    })
}

fn replied(content: Vec<Block>, stop: ModelStop, input_tokens: i64) -> EffectResult {
    EffectResult::Replied(ModelCallFinished {
        content: content.into_iter().map(block).collect(),
        stop: stop.into(),
        usage: Some(Usage { input_tokens, output_tokens: 10, ..Default::default() }),
        address_id: outages::ADDRESS_ID,
        ..Default::default()
    })
}
