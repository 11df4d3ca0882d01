//! Tests the CLI's approval prompts, its questions, and the flags that set a turn's options.

use berth_tests::{
    binary, isolated,
    model::{Model, Reply},
};
use serde_json::json;

use super::{Running, User, obedient};

const AGENT: &str = "agent_id: default
toolset: {default_enabled: false, overrides: [{name: ask_user, enabled: true}]}
client_tools: [{name: refund, input_schema: {type: object, required: [order]}}]
policies:
  default: {}
  careful: {rules: [{tool: refund, action: ask, reason: it moves money}]}
input_guardrails: [{pattern: password, reason: no passwords}]
";

/// A user whose model calls the tool that the task names, and answers with the tool's result.
async fn user() -> (User, Model) {
    let model = Model::start(|request| match (request.last_result(), request.last_user_text()) {
        (None, "refund") => Reply::call("refund", json!({"order": "A-17"})),
        (None, "ask") => Reply::call("ask_user", json!({"question": "Which colour?"})),
        _ => obedient(request),
    })
    .await;
    let user = User::without_sandbox(&model).await;
    user.write("agent.yaml", AGENT);
    user.ok("apply agent.yaml").await;
    (user, model)
}

#[tokio::test]
async fn chat_prompts_until_it_gets_an_answer_and_leaves_a_question_for_later() {
    let (user, _model) = user().await;
    let mut chat = user.start("chat -s s --policy careful");
    chat.types("my password is x\nrefund\n");
    chat.shows("? refund needs approval: it moves money\n  order: A-17\nallow it?").await;
    chat.types("maybe\nno, too late\n");
    chat.shows("[completed").await;
    chat.types("ask\n");
    chat.shows("Which colour?\nyour answer:").await;
    let outcome = chat.finish().await.exited(4).said("no passwords").said("not sent: answer yes");
    assert!(outcome.stdout.ends_with("the user refused this call. too late\n"), "{outcome:?}");

    let mut chat = user.start("chat -s s");
    chat.shows("your answer:").await;
    chat.types("green\n");
    assert_eq!(chat.finish().await.exited(0).stdout, "Result: green\n");
}

#[tokio::test]
async fn without_a_terminal_run_stops_and_says_how_to_continue() {
    let (mut user, _model) = user().await;
    let stopped = user.berth("run -s s --policy careful refund").await.exited(4);
    let waiting = user.berth("answer s --json").await.exited(4).stdout;
    let waiting: serde_json::Value = serde_json::from_str(&waiting).unwrap();
    let call = waiting["pending_actions"][0]["approval"]["call_id"].as_str().unwrap();
    stopped.said(&format!("to go on: berth answer s {call} yes|no"));
    assert_eq!(user.json("sessions list --state waiting --json").await[0]["session_id"], "s");

    user.berth("answer s other yes").await.exited(1).said("waits for nothing");
    user.berth(&format!("answer s {call} yes")).await.exited(4).said("refund is a client's tool");
    user.server.terminate().await;
    user.server.restart().await;
    assert_eq!(user.ok(&format!("answer s {call} paid")).await, "Result: paid\n");
    user.berth("answer s").await.exited(1).said("no turn in flight");
    user.berth("run -s s --policy default hi").await.exited(1).said("has the policy careful");
    user.ok("vaults create v").await;
    user.berth("run -s s --vault v hi").await.exited(1).said("has the vault (none)");
    user.berth("run 'a password'").await.exited(1).said("POLICY_VIOLATION: no passwords");
}

#[tokio::test]
async fn on_a_terminal_run_prompts() {
    let (user, _model) = user().await;
    let mut script = isolated("script");
    script.args(["-qec", r#""$PROGRAM" run --policy careful refund"#, "/dev/null"]);
    script.env("PROGRAM", binary("berth")).env("BERTH_SERVER", user.server.url());
    let mut run = Running::spawn(&mut script);
    for (prompt, line) in [("allow it?", "y\n"), ("its result:", "paid\n"), ("Result: paid", "")] {
        let shown = async || run.output("stdout").contains(prompt).then_some(());
        berth_tests::eventually(prompt, shown).await;
        run.types(line);
    }
    run.finish().await.exited(0);
}

#[tokio::test]
async fn an_answer_appears_only_once_it_fits_the_schema() {
    let model = Model::replies([Reply::text("Seven."), Reply::text(r#"{"n":7}"#)]).await;
    let user = User::without_sandbox(&model).await;
    user.write("schema.json", "\u{feff}{\"type\": \"object\",\r\n\"required\": [\"n\"]}\r\n");
    let outcome = user.berth("run --output-schema schema.json count").await.exited(0);
    assert!(!outcome.stderr.contains("Seven"), "{outcome:?}");
    assert_eq!(outcome.said("\n{\"n\":7}\n[completed").stdout, "{\"n\":7}\n");
    user.write("schema.json", "type: object");
    user.berth("run --output-schema schema.json count").await.exited(1).said("it is not JSON");
}

#[tokio::test]
async fn an_attachment_is_sent_with_the_task_and_an_unreadable_one_stops_the_run() {
    let model = Model::start(obedient).await;
    let user = User::with_sandbox(&model).await;
    user.write("in/sales é.csv", "a,b\n");
    let output = user.ok("run --attach 'in/sales é.csv' '$ cat attachments/*é.csv'").await;
    assert_eq!(output, "Result: a,b\n");
    user.berth("run --attach in hello").await.exited(1).said("cannot attach in");
    assert_eq!(user.json("sessions list --json").await.as_array().unwrap().len(), 1);
}
