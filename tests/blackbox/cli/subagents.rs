//! Tests how the CLI shows sub-agents and round-robin speakers.

use berth_api::v1::{Participant, RoundRobin, RunTaskRequest, TurnOptions};
use berth_tests::model::{Model, Reply};
use serde_json::json;

use super::{User, obedient};

const AGENT: &str = "agent_id: default
toolset: {default_enabled: false, overrides: [{name: spawn_agent, enabled: true}]}
client_tools: [{name: refund, input_schema: {type: object}}]
policies:
  default: {rules: [{tool: refund, action: ask, reason: money}]}
";

/// Each `delegate` at the start of a task hands the rest to a sub-agent.
async fn user() -> (User, Model) {
    let model = Model::start(|request| {
        let task = request.last_user_text();
        match (request.last_result(), task.strip_prefix("delegate ")) {
            (None, Some(rest)) => Reply::call("spawn_agent", json!({ "prompt": rest })),
            (None, None) if task == "refund" => Reply::call("refund", json!({"order": "A-17"})),
            _ => obedient(request),
        }
    })
    .await;
    let user = User::without_sandbox(&model).await;
    user.write("agent.yaml", AGENT);
    user.ok("apply agent.yaml").await;
    (user, model)
}

#[tokio::test]
async fn chat_prompts_for_what_a_nested_subagent_needs() {
    let (user, _model) = user().await;
    let mut chat = user.start("chat -s s");
    chat.types("delegate delegate refund\n");
    chat.shows("→ spawn_agent delegate refund\n[sub-agent 1 started: session ").await;
    chat.shows("? sub-agent 1.1: refund needs approval: money\n  order: A-17\nallow it?").await;
    chat.types("yes\n");
    chat.shows("its result:").await;
    chat.types("paid\n");
    chat.shows("[sub-agent 1 ended: completed; steps: 2").await;
    let outcome = chat.finish().await.exited(0);
    assert!(outcome.stdout.starts_with("Result: Result: Result: paid"), "{outcome:?}");
    assert_eq!(outcome.stderr.matches("allow it?").count(), 1, "{outcome:?}");
    let shown = user.ok("sessions show s").await;
    let places = ["→ spawn_agent", "[sub-agent 1 started", "[sub-agent 1 ended", "│ Result"];
    assert!(places.map(|part| shown.find(part).expect(part)).is_sorted(), "{shown}");
}

#[tokio::test]
async fn without_a_terminal_a_subagents_approval_is_left_for_the_answer_command() {
    let (user, _model) = user().await;
    let stopped = user.berth("run -s s 'delegate refund'").await.exited(4);
    let (_, hint) = stopped.stderr.split_once("to go on: berth ").unwrap();
    assert!(hint.starts_with("answer s t1-"), "{hint}");
    let output = user.ok(&hint.replace("yes|no", "'no, too late'")).await;
    assert!(output.contains("too late"), "{output}");
}

#[tokio::test]
async fn each_speaker_is_named() {
    let (user, _model) = user().await;
    let mut chat = user.start("chat -s s");
    chat.shows("Ctrl-D leaves").await;
    let named = |name: &str| Participant { agent_id: name.into(), ..Default::default() };
    let participants = vec![named("writer"), named("reviewer")];
    let round_robin = Some(RoundRobin { participants, ..Default::default() });
    let options = Some(TurnOptions { round_robin, ..Default::default() });
    let request =
        RunTaskRequest { task: "Hi".into(), session_id: "s".into(), options, ..Default::default() };
    user.server.sessions().run_task(request).await.unwrap();
    chat.shows("[writer speaks]\nYou said: Hi\n[reviewer speaks]\n").await;
    assert!(user.ok("sessions show s").await.contains("\nreviewer:\n  You said: writer:"));
}
