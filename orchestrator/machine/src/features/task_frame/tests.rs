//! The task in hand is kept from the log, so that "continue" picks up unfinished work.

use crate::testing::*;

/// A session whose turn ran one command, and reached its limit before the second.
fn unfinished() -> Scenario {
    let limits = Some(Limits { max_tool_calls: Some(1), ..Default::default() });
    let mut session = Scenario::new(Agent { limits, ..agent_with(&["bash"]) });
    session.send("Port it").call_bash("make").tool_fails("exit 2").call_bash("fix");
    session
}

fn frame(session: &Scenario) -> TaskFrame {
    session.state().task_frame().clone()
}

#[test]
fn the_frame_has_the_objective_the_calls_made_the_next_one_and_why_the_turn_stopped() {
    let mut session = unfinished();
    let expected = TaskFrame {
        objective: "Port it".into(),
        latest_request: String::new(),
        progress: vec![r#"bash {"command":"make"} (failed)"#.into()],
        next_action: r#"bash {"command":"fix"}"#.into(),
        stopped: session.turn_result().error,
    };
    assert_eq!(frame(session.crash()), expected);
}

#[test]
fn the_next_turn_is_told_that_the_last_one_is_unfinished_and_keeps_its_objective() {
    let mut session = unfinished();
    assert_eq!(
        session.send("Continue").last_sent(2),
        [
            "berth: [Your last turn stopped unfinished: the turn reached its limit of 1 tool calls \
             (limits.max_tool_calls). If the user's latest message asks you to go on, pick the \
             work up from there. Otherwise that message comes first.]",
            "user: Continue",
        ]
    );
    let TaskFrame { objective, latest_request, .. } = frame(&session);
    assert_eq!([objective, latest_request], ["Port it", "Continue"]);
}

#[test]
fn a_new_task_begins_after_a_turn_that_completed_or_did_nothing() {
    let mut session = unfinished();
    assert_eq!(frame(session.turn("Continue", "Done.").send("Test it")).objective, "Test it");
    assert_eq!(frame(session.interrupt().send("Ship it")).objective, "Ship it");
    assert_eq!(session.notices("task_frame").len(), 1);
}

#[test]
fn only_the_latest_five_calls_are_kept() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.send("Count");
    for number in 1..=6 {
        session.call_bash(&number.to_string()).tool_returns("ok");
    }
    let expected = [2, 3, 4, 5, 6].map(|number| format!(r#"bash {{"command":"{number}"}}"#));
    assert_eq!(frame(&session).progress, expected);
}

#[test]
fn the_frame_goes_back_with_the_conversation_and_not_with_the_files() {
    let mut session = unfinished();
    let then = frame(&session);
    session.turn("Continue", "Done.").turn("Test it", "Done.");
    assert_eq!(frame(&session.fork_at(1)), then);
    assert_eq!(frame(session.rewind_only(RewindScope::Files, 1)).objective, "Test it");
    assert_eq!(frame(session.rewind_only(RewindScope::Conversation, 1)), then);
}
