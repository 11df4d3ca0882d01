//! An MCP server. It cannot recognise a repeat, so a call with effects is sent at most once. It may
//! ask questions before it does a call's work, and may hold the call open meanwhile.

use berth_api::v1::{
    InputAction, InputAnswered, InputRequested, McpListingFinished, McpTool, ToolDefinition,
};
use berth_machine::features::mcp::{McpCall, WorkResult};
use berth_machine::{CallEnd, Command, EffectResult, Exchange};

use crate::invariants::Invariant;
use crate::jobs;
use crate::tasks::TaskContext;
use crate::tools::{ended, run_at_once};
use crate::world::{World, pick};

const SCHEMA: &str = r#"{"type":"object","required":["question"]}"#;

pub fn list(world: &mut World) -> EffectResult {
    let tool = |name: &str, read_only| McpTool {
        definition: Some(ToolDefinition {
            name: name.into(),
            input_schema_json: "{}".into(),
            ..Default::default()
        }),
        read_only,
        ..Default::default()
    };
    if world.fails() {
        return WorkResult::NotListed { error: "the server is away".into() }.into();
    }
    let tools = vec![tool("search", true), tool("update", false)];
    WorkResult::Listed(McpListingFinished { tools, ..Default::default() }).into()
}

pub fn call(world: &mut World, task: &mut TaskContext, call: &McpCall) -> Option<EffectResult> {
    if let Some(Exchange { question, answer }) = &call.exchange {
        let is_its_own = answer.as_ref().is_none_or(|answer| {
            answer.action() != InputAction::Accept || answer.content_json == content(question)
        });
        world.audit.require(Invariant::ResultsAreTrue, is_its_own, || {
            format!("{question:?} is answered with {answer:?}")
        });
        if question.holds_connection {
            return rejoin(world, task, call, question, answer.is_some()).map(ended);
        }
    }
    let attempt = task.attempt(call.read_only);
    if !attempt.is_harmless() && task.sent == 0 {
        return Some(ended(CallEnd::Unknown));
    }
    if task.is_cancelled {
        return Some(ended(attempt.cancelled()));
    }
    if !attempt.is_harmless() {
        return Some(ended(CallEnd::Unanswered("The server did not answer.".into())));
    }
    task.sent += 1;
    if let Some(boot) = &call.boot
        && let Err(refusal) = world.sandboxes.enter_boot(boot, task.epoch)
    {
        let (end, fault) = task.attempt(call.read_only).failed(refusal.into());
        return Some(EffectResult::ToolEnded { end, fault });
    }
    let end = serve(world, task, call);
    (!world.fails()).then(|| ended(end))
}

/// A call that is held open can be reached only by the driver that sent it, and answered once.
fn rejoin(
    world: &mut World,
    task: &TaskContext,
    call: &McpCall,
    question: &InputRequested,
    is_answered: bool,
) -> Option<CallEnd> {
    let is_held = question.sealed_continuation == task.epoch.to_string();
    if !is_held || (is_answered && !task.attempt(false).is_first) {
        world.note("a call that was held open is lost");
        return Some(if call.read_only { CallEnd::Undelivered } else { CallEnd::Unknown });
    }
    if task.is_cancelled {
        return Some(CallEnd::CancelUnconfirmed);
    }
    if is_answered {
        world.note("a call that was held open is answered");
        return Some(serve(world, task, call));
    }
    world.risk(0.02).then(|| CallEnd::Unanswered("Nobody answered.".into()))
}

fn serve(world: &mut World, task: &TaskContext, call: &McpCall) -> CallEnd {
    if world.risk(0.4) {
        let sealed_continuation = task.epoch.to_string().into();
        let holds_connection = world.rng.bool();
        return CallEnd::NeedsInput(Box::new(InputRequested {
            holds_connection,
            sealed_continuation,
            ..question(world)
        }));
    }
    if call.exchange.is_some() {
        world.note("a call runs with its answer");
    }
    let label = jobs::label(&call.arguments_json).unwrap_or_default();
    run_at_once(world, &call.call_id, &call.name, &label)
}

pub fn question(world: &mut World) -> InputRequested {
    let message = world.name("question");
    InputRequested { message, schema_json: SCHEMA.into(), ..Default::default() }
}

/// A client's answer, which may not fit the schema.
pub fn answer(world: &mut World, question: &InputRequested) -> Command {
    let (action, content_json) = match world.rng.u32(0..10) {
        0 if !world.is_calm => (InputAction::Accept, "{}".into()),
        1..3 => (pick(&mut world.rng, [InputAction::Decline, InputAction::Cancel]), String::new()),
        _ => (InputAction::Accept, content(question)),
    };
    let (input_id, action) = (question.input_id.clone(), action.into());
    Command::AnswerInput(InputAnswered { input_id, action, content_json, ..Default::default() })
}

fn content(question: &InputRequested) -> String {
    format!(r#"{{"question":"{}"}}"#, question.message)
}
