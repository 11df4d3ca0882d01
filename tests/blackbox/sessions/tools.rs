//! Tests turns: the built-in tools, the state kept between turns, and the agent's limits.

use std::time::Duration;

use berth_api::v1::content_block::Block;
use berth_api::v1::*;
use berth_shared::duration::to_proto;
use berth_tests::Launch;
use berth_tests::model::{Message as Sent, Model, Reply};

use super::{GATE, Gate, Stack, obey};

#[tokio::test]
async fn a_session_gets_a_sandbox_when_it_needs_one_and_keeps_its_files_and_variables() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    let first = chat.run("Hello").await.unwrap();
    assert_eq!((first.success, &*first.output, first.turn), (true, "Hello", 1));
    assert_eq!(first.session_state(), SessionState::Idle);
    assert!(first.usage.unwrap().output_tokens > 0 && first.execution_time.is_some());
    assert_eq!((chat.get().await.sandbox, stack.sandbox.containers()), (None, vec![]));

    chat.ask("$ echo kept > f; shell=6; cd /tmp\n>>> cell = 7").await;
    let second = chat.ask("$ echo $shell $PWD; cat /workspace/f\n>>> cell * 6").await;
    assert_eq!(second, "6 /tmp\nkept\n42");
    assert_eq!(stack.model.last_request().user_texts()[0], "Hello");

    let neighbour = stack.chat("b").ask(&format!("$ ls; env | grep -c {}", Model::KEY)).await;
    assert_eq!(neighbour, "0\n[Exit code 1.]");
    assert_eq!(stack.sandbox.containers().len(), 2);
    let kept = format!("{:?}{}", chat.events().await, stack.berth.logs());
    assert!(!kept.contains(Model::KEY));
}

#[tokio::test]
async fn each_tool_works_and_tells_the_model_of_its_mistakes() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    let calls = [
        (r#"!write {"file_path": "d/n.txt", "content": "one\ntwö\none\n"}"#, "Wrote 13", false),
        (r#"!read {"file_path": "d/n.txt", "view_range": [2, 2]}"#, "     2\ttwö\n", false),
        (r#"!edit {"file_path": "d/n.txt", "old_string": "one", "new_string": "1"}"#, "2", true),
        (r#"!edit {"file_path": "d/n.txt", "old_string": "twö", "new_string": "2"}"#, "1 ", false),
        (r#"!glob {"pattern": "**/*.txt"}"#, "d/n.txt", false),
        (r#"!grep {"pattern": "^\\d$"}"#, "d/n.txt:2:2", false),
        (r#"!grep {"pattern": "("}"#, "pattern", true),
        (r#"!read {"file_path": "absent"}"#, "absent", true),
        ("$ echo out; echo err >&2; (exit 3)", "out\n[stderr]\nerr\n[Exit code 3.]", true),
        (r#"!bash {"command": "sleep 60", "timeout_ms": 50}"#, "Timed out after 50ms", true),
        ("$ local=1", "[No output.]", false),
        (r#"!bash {"restart": true, "command": "echo ${local-unset}"}"#, "unset", false),
        (">>> 1 / 0", "ZeroDivisionError", true),
        (r#"!python {}"#, "missing field `code`", true),
        (r#"!teleport {}"#, "does not exist", true),
    ];
    chat.ask(&calls.map(|(call, ..)| call).join("\n")).await;
    let request = stack.model.last_request();
    assert_eq!(request.new_results().len(), calls.len());
    for ((call, text, is_error), result) in calls.iter().zip(request.new_results()) {
        assert!(result.text.contains(text) && result.is_error == *is_error, "{call}: {result:?}");
    }

    let pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";
    chat.ask(&format!("$ echo {pixel} | base64 -d > p.png\n!read {{\"file_path\": \"p.png\"}}"))
        .await;
    assert!(stack.model.last_request().new_messages().contains(&Sent::Image(pixel.into())));
    let request = ListMessagesRequest { session_id: "a".into(), ..Default::default() };
    let messages = chat.client().list_messages(request).await.unwrap().into_inner().messages;
    let Some(Block::ToolResult(result)) = &messages[messages.len() - 2].content[0].block else {
        panic!("{messages:?}");
    };
    let request =
        GetBlobRequest { session_id: "a".into(), blob_id: result.images[0].blob_id.clone() };
    let blob = chat.client().get_blob(request).await.unwrap().into_inner().data;
    assert_eq!(blob, chat.download("p.png").await.unwrap());
}

fn limited(limits: Limits) -> Agent {
    let (agent_id, toolset) = ("default".into(), Some(Toolset::default()));
    Agent { agent_id, toolset, limits: Some(limits), ..Default::default() }
}

#[tokio::test]
async fn a_turn_stops_at_its_limits_and_the_session_continues() {
    let model = Model::start(|request| match request.last_user_text() {
        "For ever" => Reply::call("teleport", serde_json::json!({})),
        "Stall" => Reply::silence(),
        _ => obey(request),
    });
    let stack = Stack::of(model.await, Launch::sandbox(), |launch| launch).await;
    let limits = Limits {
        max_steps: Some(3),
        max_tool_calls: Some(2),
        max_tool_result_characters: Some(300),
        command_timeout: Some(to_proto(Duration::from_millis(50))),
        ..Default::default()
    };
    stack.save_agent(limited(limits)).await;
    let chat = stack.chat("a");
    let answer = chat.run("For ever").await.unwrap();
    assert_eq!((answer.stop_reason(), chat.turn(1).await.steps), (StopReason::MaxSteps, 3));
    assert!(!answer.success && answer.error.contains("limits.max_steps"), "{answer:?}");

    let clipped = "$ printf head; seq 10000; echo tail";
    let task = format!("{clipped}\n!bash {{\"command\": \"sleep 60\"}}\n$ touch third");
    let chat = stack.chat("b");
    assert_eq!(chat.run(&task).await.unwrap().stop_reason(), StopReason::MaxToolCalls);
    chat.ask("Go on").await;
    let request = stack.model.last_request();
    let [long, slow, third] = request.results()[..] else { panic!("{request:?}") };
    assert!(long.text.contains("]\nhead") && long.text.ends_with("tail\n"), "{long:?}");
    assert!(long.text.len() < 450 && long.text.contains("left out"), "{long:?}");
    assert!(
        slow.text.contains("Timed out after 50ms") && third.text.starts_with("Not run"),
        "{slow:?} {third:?}"
    );

    let turn_timeout = Some(to_proto(Duration::from_millis(200)));
    stack.save_agent(limited(Limits { turn_timeout, ..Default::default() })).await;
    assert_eq!(stack.chat("c").run("Stall").await.unwrap().stop_reason(), StopReason::Timeout);
}

#[tokio::test]
async fn a_turn_whose_files_were_not_saved_does_not_report_success() {
    let store = tempfile::tempdir().unwrap();
    let sandbox = Launch::sandbox().flag("snapshot-store", store.path().display());
    let stack = Stack::of(Model::start(obey).await, sandbox, |launch| launch).await;
    let chat = stack.chat("a").create().await;
    chat.send(&format!("$ {GATE}")).await;
    let gate = Gate::reached(&stack.sandbox).await;
    let obstacle = store.path().join("tenants");
    std::fs::write(&obstacle, "not a folder").unwrap();
    gate.open();
    let result = chat.turn(1).await;
    assert_eq!(
        (result.stop_reason(), &*result.output),
        (StopReason::CleanupUnconfirmed, "through")
    );
    assert!(!result.success && result.error.contains("not saved"), "{result:?}");

    std::fs::remove_file(obstacle).unwrap();
    assert_eq!(chat.ask("$ cat runs").await, "x");
}
