//! Tests budgets, steering rules, loop detection, follow-up prompts and structured output.

use berth_api::v1::steering_rule::Condition;
use berth_api::v1::*;
use berth_tests::Launch;
use berth_tests::model::{Model, Reply, Request};
use serde_json::json;

use super::{agent, visible};
use crate::sessions::Stack;

/// A model script that keeps calling a tool that does not exist, until it is told to stop.
async fn stuck() -> Stack {
    let script = |request: &Request| match request.last_user_text() {
        "stop" => Reply::text("stopped"),
        _ => Reply::call("nothing", json!({})).usage(600, 400, 0),
    };
    Stack::of(Model::start(script).await, Launch::sandbox(), |launch| launch).await
}

#[tokio::test]
async fn a_loop_gets_a_warning_then_is_stopped_and_can_be_resumed() {
    let stack = stuck().await;
    let own = SteeringRule {
        condition: Some(Condition::ConsecutiveErrors(5)),
        text: "Ask for help.".into(),
    };
    stack.save_agent(Agent { steering_rules: vec![own], ..agent() }).await;
    let chat = stack.chat("s");
    assert_eq!(chat.run("go").await.unwrap().stop_reason(), StopReason::LoopDetected);
    assert_eq!(chat.turn(1).await.steps, 10);
    let request = stack.model.last_request();
    let said = request.user_texts();
    assert!(
        matches!(said[..], ["go", built_in, "[Ask for help.]"] if built_in.contains("three tool calls failed")),
        "{said:?}"
    );
    assert_eq!(chat.ask("stop").await, "stopped");
}

#[tokio::test]
async fn a_call_whose_result_changes_is_not_a_loop() {
    let stack = Stack::start().await;
    let limits = Some(Limits { max_repeats: Some(3), ..Default::default() });
    stack.save_agent(Agent { limits, ..agent() }).await;
    let chat = stack.chat("s");
    assert_eq!(chat.ask(&"$ echo $((++n))\n".repeat(4)).await, "1\n2\n3\n4");
    let same = chat.run(&"$ echo $n\n".repeat(3)).await.unwrap();
    assert_eq!(same.stop_reason(), StopReason::LoopDetected);
}

#[tokio::test]
async fn an_agents_own_steering_rules_can_replace_the_built_in_ones() {
    let stack = stuck().await;
    let half =
        SteeringRule { condition: Some(Condition::BudgetShare(0.5)), text: "Half gone.".into() };
    let limits = Some(Limits { max_steps: Some(8), ..Default::default() });
    stack
        .save_agent(Agent {
            steering_rules: vec![half],
            skip_builtin_steering: true,
            limits,
            ..agent()
        })
        .await;
    assert_eq!(stack.chat("s").run("go").await.unwrap().stop_reason(), StopReason::MaxSteps);
    assert_eq!(stack.model.last_request().user_texts(), ["go", "[Half gone.]"]);
    let warned = stack.model.requests().iter().position(|it| it.user_texts().len() > 1);
    assert_eq!(warned, Some(4));
}

#[tokio::test]
async fn tokens_and_cost_each_have_a_budget_and_a_warning() {
    let stack = stuck().await;
    let prices = Prices { input: 1_000.0, output: 1_000.0, ..Default::default() };
    for (name, limits, prices, reason, steps) in [
        (
            "tokens",
            Limits { max_total_tokens: Some(6_000), ..Default::default() },
            None,
            StopReason::MaxTotalTokens,
            6,
        ),
        (
            "cost",
            Limits { max_cost: Some(5.5), ..Default::default() },
            Some(prices),
            StopReason::MaxCost,
            6,
        ),
        (
            "unpriced",
            Limits { max_cost: Some(5.5), ..Default::default() },
            None,
            StopReason::MaxCost,
            0,
        ),
    ] {
        let model = Some(ModelSettings { prices, ..Default::default() });
        stack.save_agent(Agent { limits: Some(limits), model, ..agent() }).await;
        let chat = stack.chat(name);
        assert_eq!(
            (chat.run("go").await.unwrap().stop_reason(), chat.turn(1).await.steps),
            (reason, steps),
            "{name}"
        );
        assert_eq!(visible(&chat).await.contains("budget is used"), steps > 0, "{name}");
    }
}

#[tokio::test]
async fn a_model_that_only_announces_its_plan_is_prompted_twice() {
    let stack = Stack::replying([(); 4].map(|()| Reply::text("Let me check the file."))).await;
    stack.chat("s").ask("go").await;
    assert_eq!(stack.model.requests().len(), 3);
    assert!(stack.model.last_request().last_user_text().contains("called no tool"));
}

#[tokio::test]
async fn an_answer_is_retried_with_its_schema_errors_until_it_is_valid_or_the_turn_fails() {
    let answers = [r#"{"n":"seven"}"#, "```json\n{\"n\":7}\n```", "no", "never"];
    let stack = Stack::replying(answers.map(Reply::text)).await;
    let schema = r#"{"type":"object","properties":{"n":{"type":"integer"}},"required":["n"]}"#;
    let limits = Some(Limits { max_output_retries: Some(1), ..Default::default() });
    stack.save_agent(Agent { output_schema_json: schema.into(), limits, ..agent() }).await;
    let chat = stack.chat("s");
    assert_eq!(chat.ask("count").await, r#"{"n":7}"#);
    assert!(stack.model.last_request().last_user_text().contains("/n: "));
    assert!(!visible(&chat).await.contains("seven"));
    let failed = chat.run("again").await.unwrap();
    assert_eq!(
        (failed.success, failed.stop_reason(), failed.output.as_str()),
        (false, StopReason::InvalidOutput, "")
    );
}
