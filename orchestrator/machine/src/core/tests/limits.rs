//! The agent's limits on one turn.

use crate::testing::*;
use crate::{CallEnd, ToolOutput};

fn agent(limits: Limits) -> Agent {
    let client_tools = vec![client_tool("lookup")];
    Agent { limits: Some(limits), client_tools, ..agent_with(&["bash"]) }
}

fn working(limits: Limits) -> Scenario {
    let mut session = Scenario::new(agent(limits));
    session.send("Work");
    session
}

fn reached(limit: &str) -> String {
    format!("the turn reached its limit of {limit}; send another message to go on")
}

fn lookup() -> Vec<ContentBlock> {
    vec![tool_call("lookup", json!({}))]
}

#[test]
fn the_last_steps_calls_still_run_and_the_next_turn_has_a_fresh_budget() {
    let mut session = working(Limits { max_steps: Some(2), ..Default::default() });
    session.call_bash("a").tool_returns("ok").call_bash("b").tool_returns("ok");
    session.assert_stopped(StopReason::MaxSteps, &reached("2 steps (limits.max_steps)"));
    session.turn_with_command("Go on").assert_completed("Done.");
}

#[test]
fn a_call_over_the_limit_on_tool_calls_is_not_run() {
    let mut session = working(Limits { max_tool_calls: Some(1), ..Default::default() });
    session.call_all(vec![("bash", json!({ "command": "ls" })); 2]).tool_returns("ok");
    session
        .assert_stopped(StopReason::MaxToolCalls, &reached("1 tool calls (limits.max_tool_calls)"));
    assert_eq!(session.call_statuses(), [CallStatus::Ran, CallStatus::NotRun]);
}

#[test]
fn the_turn_timeout_kills_the_running_command_even_across_a_crash() {
    let mut session = working(Limits { turn_timeout: proto_seconds(10), ..Default::default() });
    session.call_bash("sleep 99").wait(seconds(9)).crash();
    assert!(!session.is_cancelled(Kind::ToolCallStarted));
    assert!(session.wait(seconds(1)).is_cancelled(Kind::ToolCallStarted));
    session.end_tool(CallEnd::Cancelled(ToolOutput::error("killed")));
    session.assert_stopped(StopReason::Timeout, &reached("10s (limits.turn_timeout)"));
}

#[test]
fn time_spent_waiting_for_the_client_does_not_count() {
    let mut session = working(Limits { turn_timeout: proto_seconds(10), ..Default::default() });
    session.wait(seconds(4)).call("lookup", json!({})).wait(seconds(3_600)).submit("found");
    assert_eq!(session.state().wake_at(), Some(session.now() + seconds(6)));
}

#[test]
fn tokens_are_checked_before_each_model_call() {
    let mut session = working(Limits { max_total_tokens: Some(100), ..Default::default() });
    session
        .reply_with(lookup(), tokens(99))
        .submit("a")
        .reply_with(lookup(), tokens(1))
        .submit("b");
    let error = reached("100 tokens (limits.max_total_tokens)");
    session.assert_stopped(StopReason::MaxTotalTokens, &error);
}

#[test]
fn cost_is_checked_before_each_model_call() {
    let prices = Some(Prices { output: 1_000.0, ..Default::default() });
    let model = Some(ModelSettings { prices, ..Default::default() });
    let limits = Limits { max_cost: Some(2.0), ..Default::default() };
    let mut session = Scenario::new(Agent { model, ..agent(limits) });
    session.send("Work").reply_with(lookup(), tokens(2_000)).submit("found");
    session.assert_stopped(StopReason::MaxCost, &reached("2 in cost (limits.max_cost)"));
}

#[test]
fn a_cost_limit_without_prices_stops_the_turn_at_once() {
    working(Limits { max_cost: Some(2.0), ..Default::default() }).assert_stopped(
        StopReason::MaxCost,
        "limits.max_cost cannot be kept, because the price of test/model is unknown; set its prices \
         in its settings or in the server's config file",
    );
}

#[test]
fn a_command_gets_the_agents_timeout_unless_it_names_one_of_up_to_an_hour() {
    for (timeout_ms, expected) in [(None, 5), (Some(20_000), 20), (Some(9_000_000), 9_000)] {
        let mut session =
            working(Limits { command_timeout: proto_seconds(5), ..Default::default() });
        session.call("bash", json!({ "command": "ls", "timeout_ms": timeout_ms }));
        assert_eq!(session.tool_run().timeout, Some(seconds(expected)));
    }
}

#[test]
fn a_long_result_keeps_its_head_and_tail() {
    let limits = Limits { max_tool_result_characters: Some(6), ..Default::default() };
    let mut session = Scenario::new(Agent { toolset: None, ..agent(limits) });
    session.send("Work").call("lookup", json!({})).submit("0123456789");
    session.assert_tool_result(CallStatus::Ran, "012\n[... 4 characters left out ...]\n789");
}

#[test]
fn the_results_of_one_step_share_half_of_the_input_budget() {
    let model = Some(ModelSettings { context_window: Some(4_000), ..Default::default() });
    let mut session = Scenario::new(Agent { toolset: None, model, ..agent(Limits::default()) });
    session.send("Work").call_all(vec![("lookup", json!({})); 3]).submit(&"x".repeat(2_000));
    // The budget is 3,000 tokens of 3 bytes each, so each of three results may have 1,500 bytes.
    assert!(session.tool_result().text.contains("[... 500 characters left out ...]"));
}

#[test]
fn calls_that_are_cut_off_never_run_and_three_such_replies_stop_the_turn() {
    let mut session = working(Limits::default());
    for _ in 0..3 {
        session.call_exactly(ToolCall {
            name: "bash".into(),
            incomplete: true,
            ..Default::default()
        });
        session.assert_tool_result(
            CallStatus::NotRun,
            "Not run: your reply reached its length limit and the arguments were cut off. Do the \
             work in smaller calls.",
        );
    }
    session.assert_stopped(
        StopReason::MaxOutputTokens,
        "the model's tool calls were cut off 3 times in a row; raise model.max_output_tokens",
    );
}

#[test]
fn a_turn_whose_requests_keep_overflowing_is_stopped() {
    let mut turn = crate::core::Turn::default();
    turn.overflows = 15;
    assert_eq!(crate::core::limits::overflows(&turn), None);
    turn.overflows = 16;
    let events = crate::core::limits::overflows(&turn).unwrap();
    assert!(
        matches!(&events[..], [Kind::TurnStopping(it)] if it.stop_reason() == StopReason::ContextOverflow)
    );
}
