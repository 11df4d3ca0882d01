//! Patterns that rewrite or block what clients send and what the model answers.

use super::inbound;
use crate::testing::*;
use crate::{Command, SubmitResult};

fn rewriting() -> Guardrail {
    Guardrail { pattern: r"\d{4}".into(), replacement: Some("[$0]".into()), ..Default::default() }
}

fn blocking() -> Guardrail {
    Guardrail { pattern: "secret".into(), replacement: None, reason: "It is internal.".into() }
}

fn guarding_input(guardrail: Guardrail) -> Scenario {
    Scenario::new(Agent { input_guardrails: vec![guardrail], ..Default::default() })
}

fn guarding_output(guardrail: Guardrail) -> Scenario {
    Scenario::new(Agent { output_guardrails: vec![guardrail], ..agent_with(&["bash"]) })
}

/// Unlike `Scenario::send`, this keeps the text out of the request id.
fn send(request: &str) -> Command {
    let mut send = message(request);
    send.message.request_id = "r1".into();
    Command::Send(send)
}

#[test]
fn a_message_is_rewritten_with_the_literal_replacement_before_it_is_logged() {
    let mut session = guarding_input(rewriting());
    assert_eq!(session.command(send("My PIN is 4711")).sent(), ["user: My PIN is [$0]"]);
    assert!(!session.is_logged("is 4711"));
}

#[test]
fn a_blocked_message_starts_no_turn_and_only_its_refusal_is_logged() {
    let mut session = guarding_input(blocking());
    let dropped = session.command(send("The secret plan")).last(Kind::MessageDropped);
    assert_eq!(
        (dropped.reason(), &*dropped.detail),
        (DropReason::PolicyViolation, "It is internal.")
    );
    assert_eq!(session.count(Kind::TurnStarted), 0);
    assert!(!session.is_logged("plan"));
}

#[test]
fn a_message_that_was_screened_before_it_was_stored_is_not_screened_again() {
    let guardrail = Guardrail { replacement: Some("not secret".into()), ..blocking() };
    let mut command = send("secret");
    inbound::screen(std::slice::from_ref(&guardrail), &mut command, &[], Vec::new()).unwrap();
    assert_eq!(guarding_input(guardrail).command(command).sent(), ["user: not secret"]);
}

#[test]
fn a_name_that_would_be_rewritten_blocks_the_message() {
    let options =
        TurnOptions { client_tools: vec![client_tool("tool_2024")], ..Default::default() };
    assert_eq!(
        guarding_input(rewriting()).send_with("Hi", options).last(Kind::MessageDropped).detail,
        "options.client_tools.name: a guardrail would rewrite it, and it must be used as written; \
         leave out what it matches"
    );
}

#[test]
fn a_clients_other_texts_are_screened_too() {
    let result = |text: &str| {
        Command::SubmitResult(SubmitResult { text: text.into(), ..Default::default() })
    };
    let screen = |mut command: Command| {
        let screened = inbound::screen(&[rewriting(), blocking()], &mut command, &[], Vec::new());
        screened.map(|()| command).map_err(|blocked| blocked.to_string())
    };
    assert_eq!(screen(result("PIN 4711")), Ok(result("PIN [$0]")));
    assert_eq!(screen(result("secret")), Err("text: It is internal.".into()));
}

#[test]
fn a_pattern_that_cannot_be_read_blocks_everything() {
    let broken = || Guardrail { pattern: "(".into(), ..Default::default() };
    assert_eq!(guarding_input(broken()).send("Hi").count(Kind::TurnStarted), 0);
    let result = guarding_output(broken()).send("Hi").reply("Hello.").turn_result();
    assert_eq!(result.stop_reason(), StopReason::PolicyViolation);
}

#[test]
fn clients_see_only_the_rewritten_answer_and_the_model_keeps_its_own() {
    let mut session = guarding_output(rewriting());
    assert!(!session.send("My PIN?").prompt().is_live);
    session.crash().reply("It is 4711").assert_completed("It is [$0]");
    assert!(!session.can_clients_read("is 4711"));
    assert_eq!(session.send("Thanks").last_sent(2)[0], "agent: It is 4711");
}

#[test]
fn a_blocked_answer_fails_the_turn_with_no_output() {
    let mut session = guarding_output(blocking());
    session.send("Tell me").reply("The secret plan");
    session.assert_stopped(StopReason::PolicyViolation, "It is internal.");
    assert!(!session.can_clients_read("plan"));
}

#[test]
fn text_beside_a_tool_call_is_held_and_the_call_is_not() {
    let mut session = guarding_output(blocking());
    let content = vec![text("Thinking aloud"), tool_call("bash", json!({ "command": "make" }))];
    session.send("Work").reply_with(content, None).tool_returns("ok").interrupt();
    assert!(session.can_clients_read("make"));
    assert!(!session.can_clients_read("aloud"));
}

#[test]
fn a_providers_error_cannot_quote_a_held_answer() {
    let mut session = guarding_output(rewriting());
    session.send("Hi").steer("More").reply("A long held answer");
    session.fail_model(ModelFailure::Permanent, "error 4711 at A long held answer");
    session.assert_stopped(StopReason::ModelError, "error [$0] at [the answer]");
}

#[test]
fn a_blocked_answer_stays_hidden_after_a_fork_or_rewind() {
    let mut session = guarding_output(blocking());
    session.send("Tell me").reply("The secret plan").turn("Hi", "Hello.");
    assert!(!session.fork().can_clients_read("plan"));
    assert!(!session.rewind(1).can_clients_read("plan"));
}
