//! Sends back a reply that has no answer: a tool call printed as text, or only thinking or
//! commentary. Unlike an announcement, such a reply never completes the turn.

use berth_api::v1::content_block::Block;
use berth_api::v1::{Aside, ContentBlock, ModelCallFinished, ModelStop, StopReason};

use crate::core::notice::notice;
use crate::core::slots::slot;
use crate::core::turn::stop;
use crate::core::{Ruling, State, text_of};

const TOPIC: &str = "unanswered";

const PRINTED_CALL: &str = "Your reply has a tool call or result written as text, so nothing ran. Answer in plain words, or make a real tool call. If you cannot make one, reply with only this, in valid JSON and with no other words:\n<tool_call>\n{\"name\": \"TOOL\", \"arguments\": {...}}\n</tool_call>\nTo quote a call in an answer, explain it and put it in a code block.";
const CUT_OFF_CALL: &str = "Your reply was cut off in a tool call, so nothing ran. Make a shorter call, or split the work into several.";
const NO_ANSWER: &str =
    "Your reply ended with no answer and no tool call. Make a call now, or give your final answer.";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    PrintedCall,
    CutOffCall,
    NoAnswer,
}

/// The latest reply's fault, and how many replies in a row have had one.
#[derive(Clone, Debug, Default, PartialEq)]
struct Unanswered(Option<(Fault, i32)>);
slot!(Unanswered, Turn);

pub(super) fn record(state: &mut State, reply: &ModelCallFinished) {
    let Unanswered(latest) = state.get_mut();
    let earlier = latest.map_or(0, |(_, replies)| replies);
    *latest = fault(reply).map(|fault| (fault, earlier + 1));
}

fn fault(reply: &ModelCallFinished) -> Option<Fault> {
    let has = |test: fn(&ContentBlock) -> bool| reply.content.iter().any(test);
    if has(|part| matches!(part.block, Some(Block::ToolCall(_)))) {
        return None;
    }
    let has_printed_call = has(|part| part.aside() == Aside::PrintedCall);
    let has_other_words = has(|part| match &part.block {
        Some(Block::Reasoning(reasoning)) => !reasoning.text.is_empty(),
        _ => part.aside() == Aside::Commentary,
    });
    match reply.stop() {
        ModelStop::MaxOutputTokens if has_printed_call => Some(Fault::CutOffCall),
        ModelStop::Finished if has_printed_call => Some(Fault::PrintedCall),
        ModelStop::Finished if has_other_words && text_of(&reply.content).trim().is_empty() => {
            Some(Fault::NoAnswer)
        }
        _ => None,
    }
}

pub(super) fn send_back(state: &State, max_tries: i32) -> Ruling {
    let Some((fault, replies)) = state.get::<Unanswered>().0 else { return Ruling::Pass };
    let (text, reason, error) = match fault {
        Fault::PrintedCall => (
            PRINTED_CALL,
            StopReason::ModelError,
            "the model printed its tool call as text; turn on the server's tool call parser for this model",
        ),
        Fault::CutOffCall => (
            CUT_OFF_CALL,
            StopReason::MaxOutputTokens,
            "the model's tool call was cut off; raise model.max_output_tokens",
        ),
        Fault::NoAnswer => (
            NO_ANSWER,
            StopReason::ModelError,
            "the model gave only thinking or commentary, and no answer; send the message again, or check the server's chat template",
        ),
    };
    Ruling::Emit(vec![if replies <= max_tries { notice(TOPIC, text) } else { stop(reason, error) }])
}
