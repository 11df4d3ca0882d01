//! Named context that a client sets, and that the model gets as a message at its next step.

use super::MAX_SOURCES;
use crate::testing::*;
use crate::{Command, Rejection};

fn set(name: &str, text: &str) -> Command {
    Command::SetContext(ContextSet { name: name.into(), text: text.into() })
}

fn plan(text: &str) -> String {
    format!("berth: [Context \"plan\", in place of any earlier version:\n{text}]")
}

fn on_free_plan() -> Scenario {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.command(set("plan", "Free"));
    session
}

#[test]
fn context_goes_before_the_next_message_once_even_across_a_crash() {
    let mut session = on_free_plan();
    session.crash().turn("One", "1").command(set("plan", "Free")).send("Two");
    assert_eq!(session.sent(), [&plan("Free"), "user: One", "agent: 1", "user: Two"]);
}

#[test]
fn a_change_during_a_turn_is_appended_at_the_next_step() {
    let mut session = on_free_plan();
    session.send("One").call_bash("ls").command(set("plan", "Pro")).tool_returns("a");
    assert_eq!(session.last_sent(2), ["result: a", &plan("Pro")]);
    assert_eq!(session.count(Kind::ContextOpened), 1);
}

#[test]
fn empty_text_removes_the_context() {
    let mut session = on_free_plan();
    session.turn("One", "1").command(set("plan", "")).send("Two");
    assert_eq!(
        session.last_sent(2),
        [r#"berth: [Context "plan" no longer applies.]"#, "user: Two"]
    );
}

#[test]
fn at_the_limit_context_can_be_changed_or_removed_but_not_added() {
    let mut session = on_free_plan();
    for number in 1..MAX_SOURCES {
        session.command(set(&number.to_string(), "text"));
    }
    assert_eq!(session.rejection(set("more", "text")), Rejection::TooMuchContext);
    session.command(set("plan", "Pro")).command(set("plan", "")).command(set("more", "text"));
}

#[test]
fn context_does_not_go_back_with_a_rewind_and_a_fork_has_that_of_its_turn() {
    let mut session = on_free_plan();
    session.turn("One", "1").command(set("plan", "Pro")).turn("Two", "2");
    let forked = session.fork_at(1).send("Other").sent();
    assert_eq!(forked, [&plan("Free"), "user: One", "agent: 1", "user: Other"]);
    assert_eq!(session.rewind(1).send("Other").last_sent(2), [&plan("Pro"), "user: Other"]);
}
