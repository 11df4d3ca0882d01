//! Tools that the client runs, while the session waits.

use crate::testing::*;
use crate::{Command, IdleSince, Rejection, SubmitResult};

fn working() -> Scenario {
    let lookup = ClientTool {
        name: "lookup".into(),
        description: "Finds an order.".into(),
        input_schema_json: r#"{"type":"object","properties":{"id":{"type":"integer"}}}"#.into(),
    };
    let mut session = Scenario::new(Agent { client_tools: vec![lookup], ..Default::default() });
    session.send("Where is my order?");
    session
}

fn waiting() -> Scenario {
    let mut session = working();
    session.call("lookup", json!({ "id": 7 }));
    session
}

#[test]
fn a_call_waits_for_the_client_and_needs_no_driver_or_sandbox() {
    let mut session = waiting();
    assert_eq!(session.status(), SessionState::Waiting);
    assert_eq!(session.client_calls()[0].arguments_json, r#"{"id":7}"#);
    assert!(!session.state().is_busy());
    assert_eq!(session.crash().submit("Shipped.").last_sent(1), ["result: Shipped."]);
    assert_eq!(session.count(Kind::SandboxRequested), 0);
}

#[test]
fn a_call_takes_only_one_result() {
    let mut session = waiting();
    let call_id = session.client_calls().remove(0).call_id;
    let result =
        Command::SubmitResult(SubmitResult { call_id, text: "No.".into(), is_error: true });
    assert_eq!(session.command(result.clone()).last_sent(1), ["error: No."]);
    assert_eq!(session.rejection(result), Rejection::NoSuchOpenCall);
}

#[test]
fn neighbouring_calls_are_handed_over_together() {
    let mut session = working();
    session.call_all([("lookup", json!({ "id": 1 })), ("lookup", json!({ "id": 2 }))]);
    assert_eq!(session.client_calls().len(), 2);
    assert!(!session.submit("One").is_model_called());
    assert!(session.submit("Two").is_model_called());
}

#[test]
fn arguments_that_do_not_fit_the_schema_never_reach_the_client() {
    let mut session = working();
    session.call("lookup", json!({ "id": "seven" }));
    assert_eq!(session.call_statuses(), [CallStatus::NotRun]);
    assert!(session.tool_result().text.starts_with("Not run: invalid arguments: "));
    assert_eq!(session.count(Kind::ToolCallDeferred), 0);
}

#[test]
fn a_waiting_session_queues_messages_and_does_not_expire() {
    let mut session = waiting();
    let expire = Command::Expire(IdleSince { micros: session.now().0 });
    assert_eq!(session.rejection(expire), Rejection::Busy);
    assert_eq!(session.send("Hello?").state().running_turn(), Some(1));
}

#[test]
fn an_interrupt_ends_the_wait_without_claiming_that_the_tool_did_not_run() {
    let mut session = waiting();
    session.interrupt().assert_stopped(StopReason::Interrupted, "the turn was interrupted");
    assert_eq!(session.call_statuses(), [CallStatus::Unknown]);
    assert!(session.client_calls().is_empty());
}

#[test]
fn a_turn_can_add_a_tool_but_not_replace_one_of_its_agent() {
    let mut session = working();
    let client_tools = vec![client_tool("lookup"), client_tool("refund")];
    session.reply("Which?").send_with("7", TurnOptions { client_tools, ..Default::default() });
    assert_eq!(session.tool_names(), ["lookup", "refund"]);
    assert_eq!(session.prompt().context.tools[0].description, "Finds an order.");
    assert_eq!(session.reply("Done.").send("Thanks").tool_names(), ["lookup"]);
}

#[test]
fn ask_user_is_a_client_tool_that_only_an_override_turns_on() {
    let defaults = Agent { toolset: Some(Toolset::default()), ..Default::default() };
    assert!(!Scenario::new(defaults).send("Hi").tool_names().contains(&"ask_user"));
    let mut session = Scenario::new(agent_with(&["ask_user"]));
    assert_eq!(session.send("Paint it").tool_definitions(), include_str!("ask_user.txt"));
    session.call("ask_user", json!({ "question": "Which colour?" })).submit("Red");
    assert_eq!(session.last_sent(1), ["result: Red"]);
}
