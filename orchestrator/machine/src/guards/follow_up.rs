//! Prompts a model that announces a tool call and then ends its reply without one.

use std::sync::LazyLock;

use regex::Regex;

use crate::seams::{Ruling, notice};
use crate::turn::Turn;
use crate::{State, limits};

const TOPIC: &str = "follow_up";

/// A last sentence that opens by promising an action. Offers and questions open otherwise.
static ANNOUNCEMENT: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?ix) (^|[.!\n]\s*) ((ok|okay|now|next|first|so),?\s+)*
        (let\ me|let['’]s|i['’]ll|i\ will|i['’]m\ going\ to|i\ am\ going\ to)\s+ ((now|first|just|quickly)\s+)?
        (run|check|call|use|read|search|look|execute|write|create|edit|try|fetch|open|list|inspect|fix|start|test)\b
        ([^.!?\n]|\.\S)* [.:!…]* \s* $";
    Regex::new(pattern).expect("the pattern is valid")
});

pub fn check(state: &State, turn: &Turn) -> Ruling {
    let may_prompt =
        turn.notices(TOPIC) < limits::max_follow_ups(state) && limits::has_steps_left(state, turn);
    let has_tools = !state.context.opened.tools.is_empty();
    if !may_prompt
        || !has_tools
        || turn.answer.is_tool_result
        || !ANNOUNCEMENT.is_match(&turn.answer.text)
    {
        return Ruling::Pass;
    }
    Ruling::Emit(vec![notice(
        TOPIC,
        "You announced an action but called no tool. Make the call now, or give your final answer.",
    )])
}

#[cfg(test)]
mod tests {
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
