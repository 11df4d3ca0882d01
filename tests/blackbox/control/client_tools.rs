//! Which tools a turn has, and those that the client runs.

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use tonic::Code;

use super::{agent, submit, waiting};
use crate::sessions::Stack;

fn adjusted(overrides: impl Into<Vec<ToolOverride>>) -> Agent {
    Agent {
        toolset: Some(Toolset { default_enabled: Some(false), overrides: overrides.into() }),
        ..agent()
    }
}

#[tokio::test]
async fn a_turn_waits_across_a_restart_for_each_result_and_takes_it_once() {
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
async fn reads_run_side_by_side_and_a_write_overtakes_none() {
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
