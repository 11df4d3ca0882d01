//! Tests policy profiles, approvals and guardrails.

use berth_api::v1::stream_events_response::Update;
use berth_api::v1::*;
use berth_shared::status;
use berth_tests::model::Reply;
use serde_json::json;

use super::{agent, resolve, rule, submit, visible, waiting, with_rules};
use crate::sessions::Stack;

#[tokio::test]
async fn a_call_runs_only_once_approved_and_the_strictest_rule_wins() {
    let mut stack = Stack::start().await;
    let rules = [
        rule("bash", "", PolicyAction::Allow),
        rule("bash", "touch", PolicyAction::Ask),
        rule("*", "sudo", PolicyAction::Deny),
    ];
    stack.save_agent(with_rules(rules)).await;
    let chat = stack.chat("s");
    assert_eq!(chat.ask("$ sudo touch denied").await, "Not run (POLICY_VIOLATION): house rule");

    let task = "$ touch refused\n$ touch approved\n$ ls";
    let first = waiting(&chat.run_as("r", task).await.unwrap()).remove(0).0;
    submit(&chat, &first, "a result is no approval").await.unwrap_err();
    resolve(&chat, &first, false).await.unwrap();
    resolve(&chat, &first, true).await.unwrap_err();
    let second = waiting(&chat.run_as("r", task).await.unwrap()).remove(0).0;
    stack.berth.restart().await;
    resolve(&chat, &second, true).await.unwrap();
    let output = chat.run_as("r", task).await.unwrap().output;
    assert_eq!(
        output,
        "Not run (POLICY_VIOLATION): the user refused this call. not today\n[No output.]\napproved"
    );
}

#[tokio::test]
async fn a_session_selects_its_profile() {
    let stack = Stack::start().await;
    let locked = Policy { default_action: PolicyAction::Deny.into(), ..Default::default() };
    stack.save_agent(Agent { policies: [("locked".into(), locked)].into(), ..agent() }).await;
    let under = |policy: &str| RunTaskRequest {
        task: r#"!lookup {"id":1}"#.into(),
        policy: policy.into(),
        ..Default::default()
    };
    let output = stack.chat("a").run_with(under("locked")).await.unwrap().output;
    assert!(output.contains(r#"the policy "locked" forbids"#), "{output}");
    for policy in ["", "default", "loked"] {
        let refusal = stack.chat("b").run_with(under(policy)).await.unwrap_err();
        assert_eq!(status::field(&refusal).unwrap(), "policy");
        assert!(refusal.message().contains(r#"name one of ["locked"]"#), "{refusal}");
    }
    stack.chat("b").try_create().await.unwrap_err();

    let fork = ForkSessionRequest {
        session_id: "a".into(),
        new_session_id: "b".into(),
        ..Default::default()
    };
    stack.chat("a").client().fork_session(fork).await.unwrap();
    assert!(stack.chat("b").run_with(under("")).await.unwrap().output.contains("forbids"));
}

#[tokio::test]
async fn a_subagent_with_no_default_profile_must_be_given_one() {
    let stack = Stack::start().await;
    let denying = |reason: &str| Policy {
        rules: vec![PolicyRule { reason: reason.into(), ..rule("lookup", "", PolicyAction::Deny) }],
        ..Default::default()
    };
    let policies = [("locked".into(), denying("it is locked"))].into();
    stack.save_agent(Agent { agent_id: "picky".into(), policies, ..agent() }).await;
    let policies = [("default".into(), denying("by default")), ("open".into(), Policy::default())];
    stack.save_agent(Agent { agent_id: "firm".into(), policies: policies.into(), ..agent() }).await;
    stack.save_agent(agent()).await;
    let chat = stack.chat("a");
    for (agent, tools, told) in [
        ("picky", "full", r#"no profile "default"; name one of ["locked"] as `tools`"#),
        ("picky", "read_only", r#"no profile "default""#),
        ("picky", "loked", r#"no profile "loked""#),
        ("picky", "locked", "it is locked"),
        ("firm", "opne", r#"no profile "opne""#),
        ("firm", "open", "by default"),
        ("default", "open", r#"no profile "open""#),
    ] {
        let prompt = r#"!lookup {"id":1}"#;
        let spawn =
            json!({ "agent": agent, "tools": tools, "prompt": prompt, "workspace": "fork" });
        let output = chat.ask(&format!("!spawn_agent {spawn}")).await;
        assert!(output.contains(told), "{agent}, {tools}: {output}");
    }
}

fn guardrails() -> Vec<Guardrail> {
    vec![
        Guardrail {
            pattern: r"4111-\d{4}".into(),
            replacement: Some("[$card]".into()),
            ..Default::default()
        },
        Guardrail {
            pattern: "(?i)swordfish".into(),
            replacement: None,
            reason: "no passwords".into(),
        },
    ]
}

#[tokio::test]
async fn what_an_input_guardrail_removes_reaches_neither_the_model_nor_the_log() {
    let stack = Stack::start().await;
    stack.save_agent(Agent { input_guardrails: guardrails(), ..agent() }).await;
    let chat = stack.chat("s");
    let refusal = chat.run("it is swordfish").await.unwrap_err();
    assert_eq!(status::reason(&refusal).unwrap(), "POLICY_VIOLATION");
    assert!(refusal.message().ends_with("no passwords"), "{refusal}");
    assert_eq!(chat.ask("pay with 4111-1234").await, "pay with [$card]");
    let visible = visible(&chat).await;
    assert!(!visible.contains("4111-1234") && !visible.contains("it is swordfish"), "{visible}");
}

#[tokio::test]
async fn clients_see_an_answer_only_as_the_guardrails_left_it() {
    let stack =
        Stack::replying([Reply::text("It is Swordfish."), Reply::text("Use 4111-1234.")]).await;
    stack.save_agent(Agent { output_guardrails: guardrails(), ..agent() }).await;
    let chat = stack.chat("s").create().await;
    let mut watcher = chat.watch(0).await;
    let blocked = chat.run("password?").await.unwrap();
    assert_eq!(
        (blocked.stop_reason(), blocked.error.as_str(), blocked.output.as_str()),
        (StopReason::PolicyViolation, "no passwords", "")
    );
    assert_eq!(chat.ask("card?").await, "Use [$card].");

    let (mut seen, last) = (visible(&chat).await, chat.get().await.last_sequence);
    loop {
        let Update::Event(event) = watcher.next().await.unwrap() else {
            panic!("live text got out")
        };
        seen += &format!("{event:?}");
        if event.sequence == last {
            break;
        }
    }
    assert!(!seen.contains("Swordfish") && !seen.contains("4111-1234"), "{seen}");
}
