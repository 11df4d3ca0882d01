//! Tests which tools a turn has, and the tools that the client runs.

use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_shared::duration;
use berth_tests::eventually;
use tonic::Code;

use super::{agent, submit, waiting};
use crate::sessions::Stack;

fn adjusted(overrides: impl Into<Vec<ToolOverride>>) -> Agent {
    Agent {
        toolset: Some(Toolset {
            default_enabled: Some(false),
            overrides: overrides.into(),
            ..Default::default()
        }),
        ..agent()
    }
}

#[tokio::test]
async fn built_in_tools_follow_the_default_and_its_overrides() {
    let stack = Stack::start().await;
    let set = |name: &str, enabled| ToolOverride {
        name: name.into(),
        enabled: Some(enabled),
        ..Default::default()
    };
    let tools = async |session: &str, toolset| {
        stack.save_agent(Agent { toolset, client_tools: Vec::new(), ..agent() }).await;
        stack.chat(session).ask("hello").await;
        stack.model.last_request().tools.clone()
    };
    assert_eq!(tools("none", None).await, [""; 0]);
    assert_eq!(tools("one", adjusted([set("grep", true)]).toolset).await, ["grep"]);
    let mut all = tools("all", Some(Toolset::default())).await;
    assert_eq!(all[..7], ["bash", "python", "read", "write", "edit", "glob", "grep"]);
    all.remove(0);
    let overrides = vec![set("bash", false)];
    assert_eq!(tools("most", Some(Toolset { overrides, ..Default::default() })).await, all);
}

#[tokio::test]
async fn a_waiting_session_holds_no_slot_and_neither_times_out_nor_expires() {
    let stack = Stack::with(|launch| {
        launch
            .flag("max-live-sessions", "1")
            .flag("idle-ttl", "6s")
            .flag("idle-timeout", "1s")
            .flag("sweep-interval", "100ms")
    })
    .await;
    let turn_timeout = Some(duration::to_proto(Duration::from_secs(5)));
    stack
        .save_agent(Agent {
            limits: Some(Limits { turn_timeout, ..Default::default() }),
            ..agent()
        })
        .await;
    let (chat, other) = (stack.chat("s"), stack.chat("other"));
    let calls = waiting(&chat.run(r#"!lookup {"id":1}"#).await.unwrap());
    assert_eq!(other.ask("hello").await, "hello");
    let expired = async || (other.get().await.state() == SessionState::Expired).then_some(());
    eventually("a younger session to expire", expired).await;

    let failure = SubmitToolResultRequest {
        session_id: chat.id.clone(),
        call_id: calls[0].0.clone(),
        text: "no such id".into(),
        is_error: true,
        request_id: "once".into(),
    };
    for _ in 0..2 {
        chat.client().submit_tool_result(failure.clone()).await.unwrap();
    }
    assert_eq!(chat.turn(1).await.stop_reason(), StopReason::Completed);
    let results = chat.logged(|kind| match kind {
        Kind::ToolCallFinished(finished) => finished.result.map(|it| (it.text, it.is_error)),
        _ => None,
    });
    assert_eq!(results.await, [("no such id".into(), true)]);
}

#[tokio::test]
async fn the_model_is_shown_no_pinned_argument_and_no_turns_copy_of_the_agents_tool() {
    let stack = Stack::start().await;
    let pinned_arguments_json = r#"{"id":7}"#.into();
    stack
        .save_agent(adjusted([ToolOverride {
            name: "lookup".into(),
            pinned_arguments_json,
            ..Default::default()
        }]))
        .await;
    let copy =
        ClientTool { name: "lookup".into(), description: "A copy.".into(), ..Default::default() };
    let options = Some(TurnOptions { client_tools: vec![copy], ..Default::default() });
    let chat = stack.chat("s");
    let answer =
        chat.run_with(RunTaskRequest { task: "!lookup {}".into(), options, ..Default::default() });
    assert_eq!(waiting(&answer.await.unwrap())[0].1, r#"{"id":7}"#);
    let shown = stack.model.last_request().json["tools"].to_string();
    assert!(
        shown.contains("lookup") && !shown.contains(r#""id""#) && !shown.contains("A copy."),
        "{shown}"
    );
}

#[tokio::test]
async fn a_turn_waits_across_a_restart_for_each_result_and_accepts_it_once() {
    let mut stack = Stack::start().await;
    stack.save_agent(agent()).await;
    let (chat, task) = (stack.chat("s"), "!lookup {\"id\":1}\n!lookup {\"id\":2}");
    let calls = waiting(&chat.run_as("r", task).await.unwrap());
    assert_eq!([&calls[0].1, &calls[1].1], [r#"{"id":1}"#, r#"{"id":2}"#]);
    assert_eq!(chat.get().await.state(), SessionState::Waiting);
    stack.berth.restart().await;

    submit(&chat, &calls[0].0, "one").await.unwrap();
    for call_id in [&calls[0].0, "call_9_9"] {
        assert_eq!(submit(&chat, call_id, "again").await.unwrap_err().code(), Code::NotFound);
    }
    assert_eq!(waiting(&chat.run_as("r", task).await.unwrap()), calls[1..]);
    submit(&chat, &calls[1].0, "two").await.unwrap();
    assert_eq!(chat.run_as("r", task).await.unwrap().output, "one\ntwo");
    assert_eq!(stack.sandbox.containers(), [""; 0]);
}

#[tokio::test]
async fn arguments_are_checked_pinned_and_capped_before_the_client_sees_them() {
    let stack = Stack::start().await;
    let lookup = ToolOverride {
        name: "lookup".into(),
        pinned_arguments_json: r#"{"shop":"ours"}"#.into(),
        max_arguments: [("id".into(), 10.0)].into(),
        ..Default::default()
    };
    stack.save_agent(adjusted([lookup])).await;
    let chat = stack.chat("s");
    assert!(chat.ask("!lookup {}").await.contains(r#""id" is a required property"#));
    let calls = waiting(&chat.run(r#"!lookup {"id":99,"shop":"theirs"}"#).await.unwrap());
    assert_eq!(calls[0].1, r#"{"id":10,"shop":"ours"}"#);
    assert_eq!(chat.interrupt().await.unwrap().stop_reason(), StopReason::Interrupted);
    assert_eq!(chat.ask("hello").await, "hello");
}

#[tokio::test]
async fn a_turn_adds_and_narrows_tools_and_a_tool_can_end_it() {
    let stack = Stack::start().await;
    let on =
        |name: &str| ToolOverride { name: name.into(), enabled: Some(true), ..Default::default() };
    stack
        .save_agent(adjusted([on("read"), ToolOverride { ends_turn: true, ..on("ask_user") }]))
        .await;
    let chat = stack.chat("s");
    let extra = ClientTool { name: "extra".into(), ..Default::default() };
    let options = TurnOptions {
        client_tools: vec![extra],
        allowed_tools: vec!["ex*".into(), "read".into()],
        ..Default::default()
    };
    chat.run_with(RunTaskRequest {
        task: "hi".into(),
        options: Some(options),
        ..Default::default()
    })
    .await
    .unwrap();
    assert_eq!(stack.model.last_request().tools, ["read", "extra"]);

    let calls = waiting(&chat.run(r#"!ask_user {"question":"Which?"}"#).await.unwrap());
    assert_eq!(stack.model.last_request().tools, ["read", "ask_user", "lookup"]);
    submit(&chat, &calls[0].0, "the red one").await.unwrap();
    let result = chat.turn(2).await;
    assert_eq!((result.success, result.steps, result.output.as_str()), (true, 1, "the red one"));
}

#[tokio::test]
async fn reads_run_concurrently_and_a_write_waits_for_earlier_calls() {
    let stack = Stack::start().await;
    let chat = stack.chat("s");
    let (read, write) = (r#"!glob {"pattern":"*"}"#, r#"!write {"file_path":"f","content":""}"#);
    chat.ask(&[read, read, write, read].join("\n")).await;
    let order = chat.logged(|kind| match kind {
        Kind::ToolCallStarted(_) => Some('('),
        Kind::ToolCallFinished(_) => Some(')'),
        _ => None,
    });
    assert_eq!(String::from_iter(order.await), "(())()()");
}
