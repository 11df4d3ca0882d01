//! A server's questions for a person.

use berth_api::v1::pending_action::Action;

use super::*;
use crate::{Command, Rejection};

const SCHEMA: &str =
    r#"{"type":"object","properties":{"to":{"type":"string","format":"email"}},"required":["to"]}"#;
const CONTENT: &str = r#"{"to":"a@b.example"}"#;

fn question(holds_connection: bool) -> CallEnd {
    CallEnd::NeedsInput(Box::new(InputRequested {
        schema_json: SCHEMA.into(),
        holds_connection,
        sealed_continuation: "state".into(),
        ..Default::default()
    }))
}

fn asking(holds_connection: bool) -> Scenario {
    let mut session = listed();
    session.call("crm__update", json!({ "id": 7 })).end_tool(question(holds_connection));
    session
}

fn answer(session: &Scenario, action: InputAction, content: &str) -> Command {
    Command::AnswerInput(InputAnswered {
        input_id: session.last(Kind::InputRequested).input_id,
        action: action.into(),
        content_json: content.into(),
        ..Default::default()
    })
}

fn ended(end: CallEnd) -> crate::EffectResult {
    crate::EffectResult::ToolEnded { end, fault: None }
}

#[test]
fn a_question_waits_with_no_driver_and_its_answer_starts_the_call_again() {
    let mut session = asking(false);
    session.crash().wait(seconds(7 * 24 * 3600));
    assert_eq!((session.status(), session.state().is_busy()), (SessionState::Waiting, false));
    let pending = session.state().summary().pending_actions.remove(0).action;
    let Some(Action::Input(asked)) = pending else { panic!("{pending:?}") };
    assert_eq!((&*asked.name, asked.sealed_continuation.len()), ("crm__update", 0));

    let accept = answer(&session, InputAction::Accept, CONTENT);
    let exchange = running_call(session.command(accept.clone())).exchange.unwrap();
    assert_eq!(exchange.question.sealed_continuation, "state");
    assert_eq!(exchange.answer.unwrap().content_json, CONTENT);

    session.end_tool(question(false));
    assert_eq!(session.rejection(accept), Rejection::NoSuchOpenCall);
    let decline = answer(&session, InputAction::Decline, "");
    session.command(decline).tool_returns("Kept.").reply("Done.");
    assert_eq!(session.last(Kind::TurnEnded).tool_calls, 1);
}

#[test]
fn a_call_that_returns_with_its_answer_is_not_stopped_by_the_limit_that_it_reached() {
    let server = McpServer { name: "crm".into(), ..Default::default() };
    let limits = Some(Limits { max_tool_calls: Some(1), ..Default::default() });
    let mut session =
        Scenario::new(Agent { mcp_servers: vec![server], limits, ..Default::default() });
    session.send("Work").finish(Kind::McpListingStarted, tools());
    session.call("crm__update", json!({ "id": 7 })).end_tool(question(false));
    let accept = answer(&session, InputAction::Accept, CONTENT);
    assert_eq!(session.command(accept).running_tools(), ["crm__update"]);
}

#[test]
fn an_answer_must_fit_the_schema() {
    let session = asking(false);
    let misfits = ["", "[]", "{}", r#"{"to":7}"#, r#"{"to":"nobody"}"#];
    let accepts = misfits.map(|content| (InputAction::Accept, content));
    for (action, content) in accepts.into_iter().chain([(InputAction::Decline, CONTENT)]) {
        let rejection = session.rejection(answer(&session, action, content));
        assert_eq!(rejection, Rejection::NoSuchOpenCall, "{content}");
    }
}

#[test]
fn a_call_that_is_held_open_keeps_its_driver_and_is_not_started_again() {
    let mut session = asking(true);
    assert_eq!((session.status(), session.state().is_busy()), (SessionState::Waiting, true));
    assert!(session.is_pending(Kind::InputRequested));
    let accept = answer(&session, InputAction::Accept, CONTENT);
    assert!(!session.command(accept).is_pending(Kind::InputRequested));
    session.finish(Kind::InputAnswered, ended(CallEnd::Ran(crate::ToolOutput::ok("Sent."))));
    assert_eq!(session.last_sent(1), ["result: Sent."]);
    assert_eq!(session.count(Kind::ToolCallStarted), 1);
}

#[test]
fn a_question_is_withdrawn_when_its_connection_is_lost() {
    let mut session = asking(true);
    session.assert_resumes_after_crash(Kind::InputRequested);
    session.finish(Kind::InputRequested, ended(CallEnd::Unknown));
    session.assert_tool_result(CallStatus::Unknown, UNKNOWN_RESULT);
    assert!(session.state().summary().pending_actions.is_empty());
}

#[test]
fn an_interrupt_never_says_that_a_call_which_asked_was_not_run() {
    let mut waiting = asking(false);
    assert_eq!(waiting.interrupt().call_statuses(), [CallStatus::Unknown]);

    let mut answered = asking(false);
    let accept = answer(&answered, InputAction::Accept, CONTENT);
    answered.command(accept).interrupt().end_tool(CallEnd::Undelivered);
    assert_eq!(answered.call_statuses(), [CallStatus::Unknown]);

    let mut held = asking(true);
    assert!(held.interrupt().is_cancelled(Kind::InputRequested));
    let late = answer(&held, InputAction::Cancel, "");
    assert_eq!(held.rejection(late), Rejection::NoSuchOpenCall);
    held.finish(Kind::InputRequested, ended(CallEnd::CancelUnconfirmed));
    assert_eq!(held.last(Kind::TurnEnded).stop_reason(), StopReason::Interrupted);
}

#[test]
fn a_call_that_has_asked_a_question_is_never_reported_as_not_run() {
    let mut session = asking(false);
    let accept = answer(&session, InputAction::Accept, CONTENT);
    session.command(accept).end_tool(CallEnd::not_run("its secrets cannot be loaded"));
    assert_eq!(session.last(Kind::ToolCallFinished).outcome(), ToolOutcome::Unknown);
}
