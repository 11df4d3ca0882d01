//! Prompts a model that ends its reply too soon: it announces a tool call and makes none, or it
//! leaves the turn [`unanswered`].

#[cfg(test)]
mod tests;
mod unanswered;

use std::sync::LazyLock;

use berth_api::v1::event::Kind;
use regex::Regex;

use crate::core::notice::notice;
use crate::core::{Boundary, Entry, Feature, Ruling, State, Turn, limits};

const TOPIC: &str = "follow_up";
const DEFAULT_MAX_FOLLOW_UPS: i32 = 2;

/// A last sentence that opens by promising an action. Offers and questions open otherwise.
static ANNOUNCEMENT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?ix) (^|[.!\n]\s*) ((ok|okay|now|next|first|so),?\s+)*
        (let\ me|let['’]s|i['’]ll|i\ will|i['’]m\ going\ to|i\ am\ going\ to)\s+ ((now|first|just|quickly)\s+)?
        (run|check|call|use|read|search|look|execute|write|create|edit|try|fetch|open|list|inspect|fix|start|test)\b
        ([^.!?\n]|\.\S)* [.:!…]* \s* $";
    Regex::new(pattern).expect("the pattern is valid")
});

pub(crate) struct FollowUp;

impl Feature for FollowUp {
    fn apply(&self, state: &mut State, entry: Entry) {
        if let Kind::ModelCallFinished(reply) = entry.kind {
            unanswered::record(state, reply);
        }
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        let max = limits::of(state).max_follow_ups.unwrap_or(DEFAULT_MAX_FOLLOW_UPS);
        match at {
            // Before steering, so that a model that moves on knows that its call did not run.
            Boundary::BeforeSteering => unanswered::send_back(state, max),
            Boundary::CheckAnswer if !turn.answer.is_tool_result => announced(state, turn, max),
            _ => Ruling::Pass,
        }
    }
}

fn announced(state: &State, turn: &Turn, max: i32) -> Ruling {
    let may_prompt = turn.notices(TOPIC) < max && limits::has_steps_left(state, turn);
    let has_tools = !state.lineage.context.tools.is_empty();
    if !may_prompt || !has_tools || !ANNOUNCEMENT.is_match(&turn.answer.text) {
        return Ruling::Pass;
    }
    let text =
        "You announced an action but called no tool. Make the call now, or give your final answer.";
    Ruling::Emit(vec![notice(TOPIC, text)])
}

#[cfg(test)]
mod pattern_tests {
    use super::*;

    #[test]
    fn only_a_closing_promise_is_an_announcement() {
        for text in [
            "Let me check the file.",
            "Found it. Now I'll run main.py:",
            "OK, I will now call the tool",
        ] {
            assert!(ANNOUNCEMENT.is_match(text), "{text}");
        }
        for text in [
            "Let me know if you need more.",
            "Let me check. It is 42.",
            "If you like, I'll run it.",
            "Shall I run it?",
        ] {
            assert!(!ANNOUNCEMENT.is_match(text), "{text}");
        }
    }
}
