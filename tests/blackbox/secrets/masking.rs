//! Tests that secrets reach the sandbox, and are masked in everything that comes back.

use std::time::Duration;

use berth_api::v1::delta::Content;
use berth_api::v1::event::Kind;
use berth_api::v1::exec_response::Update;
use berth_api::v1::*;
use berth_shared::duration;
use berth_tests::model::{Barrier, Reply};
use futures::TryStreamExt;

use super::{STARS, VALUE, assert_nowhere, chat_with_token, create, github_token, labels, set};
use crate::control::HookServer;
use crate::sessions::Stack;

#[tokio::test]
async fn only_variables_reach_the_sandbox_and_the_later_vault_wins() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    set(&chat, "v", "TOKEN", "the-earlier-value", true).await.unwrap();
    set(&chat, "w", "TOKEN", &format!("\u{feff}{VALUE}\r\n"), true).await.unwrap();
    set(&chat, "w", "KEPT_OUT", "not-for-the-sandbox", false).await.unwrap();
    create(&chat, &["v", "w"], None).await.unwrap();
    let stand_in = chat.ask("$ printf %s \"$TOKEN$KEPT_OUT\" | tee seen").await;
    assert_eq!(labels(&stand_in), "<TOKEN>");
    assert_eq!(chat.download("seen").await.unwrap(), VALUE.as_bytes());

    assert!(chat.ask(r#"!read {"file_path": "seen"}"#).await.contains(&stand_in));
    assert!(
        chat.ask(">>> import os; raise ValueError(os.environ['TOKEN'])").await.contains(&stand_in)
    );
    assert_eq!(chat.ask(&format!("I pasted {VALUE}")).await, format!("I pasted {stand_in}"));
    assert_nowhere(VALUE, &stack, &chat).await;
}

#[tokio::test]
async fn a_quoted_value_and_a_password_in_an_address_are_masked() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    set(&chat, "v", "ODD", r#"p@ss"w\ord/Zq91+x $it's"#, true).await.unwrap();
    create(&chat, &["v"], None).await.unwrap();
    for task in [
        ">>> import json, os, urllib.parse; odd = os.environ['ODD']; odd",
        ">>> json.dumps(odd), urllib.parse.quote(odd), urllib.parse.quote_plus(odd)",
        "$ export -p | grep ODD; set | grep ^ODD; printf %q \"$ODD\"",
    ] {
        assert!(labels(&chat.ask(task).await).contains("<ODD>"), "{task}");
    }
    chat.upload("remote", b"https://u:Zq91kT7w@host/a.git").await.unwrap();
    assert_eq!(labels(&chat.ask("$ cat remote").await), "https://u:<url-password>@host/a.git");
    assert_nowhere("Zq91", &stack, &chat).await;
}

#[tokio::test]
async fn a_value_that_a_sandbox_was_given_stays_masked_after_it_is_replaced() {
    let stack = Stack::start().await;
    let chat = chat_with_token(&stack).await;
    chat.ask("$ true").await;
    set(&chat, "v", "TOKEN", "its-successor", true).await.unwrap();
    assert_eq!(labels(&chat.ask("$ echo $TOKEN its-succ''essor").await), "<TOKEN> <TOKEN>");
}

#[tokio::test]
async fn a_value_split_between_pieces_of_output_is_masked_for_watchers_and_for_exec() {
    let stack = Stack::start().await;
    let chat = chat_with_token(&stack).await;
    // The second half is written only once the first has been processed.
    let command = "printf '<%s' ${TOKEN:0:9}; until rm go 2>/dev/null; do sleep 0.02; done; printf '%s>' ${TOKEN:9}";
    let mut watcher = chat.watch(0).await;
    chat.send(&format!("$ {command}")).await;
    assert_eq!(watcher.delta().await, Content::Stdout("<".into()));
    chat.upload("go", b"x").await.unwrap();
    assert_eq!(watcher.delta().await, Content::Stdout(format!("{STARS}>").into()));
    assert_eq!(labels(&chat.turn(1).await.output), "<<TOKEN>>");

    let request =
        ExecRequest { session_id: chat.id.clone(), command: command.into(), ..Default::default() };
    let responses = chat.workspace().exec(request).await.unwrap().into_inner();
    let mut updates = responses.map_ok(|response| response.update.unwrap());
    let mut next = async || updates.try_next().await.unwrap().unwrap();
    assert_eq!(next().await, Update::Stdout(ExecOutput { data: "<".into() }));
    chat.upload("go", b"x").await.unwrap();
    assert_eq!(next().await, Update::Stdout(ExecOutput { data: format!("{STARS}>").into() }));
    let Update::Stderr(note) = next().await else { panic!("the masking is not reported") };
    assert!(String::from_utf8_lossy(&note.data).contains("secrets in this output were replaced"));
    let Update::Result(result) = next().await else { panic!("there is no result") };
    assert_eq!((result.stdout, result.stderr.as_bytes()), (format!("<{STARS}>"), &note.data[..]));
}

#[tokio::test]
async fn exec_passes_on_binary_output_with_no_secret_untouched() {
    let stack = Stack::start().await;
    let chat = chat_with_token(&stack).await;
    let mut data = Vec::from_iter((0..300_000).map(|_| fastrand::u8(..)));
    data.extend(b" AKIAIOSFODNN7EXAMPLE correct-horse");
    chat.upload("data", &data).await.unwrap();
    let (session_id, command) = (chat.id.clone(), "cat data".into());
    let request = ExecRequest { session_id, command, ..Default::default() };
    let mut responses = chat.workspace().exec(request).await.unwrap().into_inner();
    let mut stdout = Vec::new();
    while let Some(response) = responses.try_next().await.unwrap() {
        match response.update.unwrap() {
            Update::Stdout(more) => stdout.extend(more.data),
            Update::Stderr(more) => panic!("{more:?}"),
            Update::Result(result) => assert_eq!(result.stderr, ""),
        }
    }
    assert!(stdout == data);
}

#[tokio::test]
async fn no_part_of_a_value_is_left_where_long_output_is_truncated() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    let value = super::random_text(4_000, 1);
    set(&chat, "v", "TOKEN", &value, true).await.unwrap();
    create(&chat, &["v"], None).await.unwrap();
    let output = chat.ask("$ for i in $(seq 500); do printf %s $TOKEN; done").await;
    let shown = labels(&output);
    assert!(shown.contains("<cut-off>\n[") && shown.contains("left out]\n<cut-off>"), "{shown}");
    for part in [&value[..12], &value[value.len() - 12..]] {
        assert_nowhere(part, &stack, &chat).await;
    }
}

#[tokio::test]
async fn a_value_split_by_a_cells_tool_call_or_by_its_yielding_is_masked() {
    let stack = Stack::start().await;
    let cell_yield_time = Some(duration::to_proto(Duration::from_secs(1)));
    let (toolset, limits) =
        (Some(Toolset::default()), Some(Limits { cell_yield_time, ..Default::default() }));
    stack
        .save_agent(Agent {
            agent_id: "default".into(),
            toolset,
            limits,
            skip_builtin_steering: true,
            ..Default::default()
        })
        .await;
    let chat = chat_with_token(&stack).await;
    let mut watcher = chat.watch(0).await;
    let split = |pause: &str| {
        format!(
            ">>> import os, time; t = os.environ['TOKEN']; print('<' + t[:9], end='', flush=True); {pause}; print(t[9:] + '>')"
        )
    };
    // On a slow machine the cell needs several waits.
    let waits = "\n!python {\"running_cell\":\"wait\"}".repeat(9);

    chat.ask(&(split("tools.glob(pattern='*')") + &waits)).await;
    let mut live = Vec::new();
    while !live.ends_with(b">\n") {
        if let Content::Stdout(more) = watcher.delta().await {
            live.extend(more);
        }
    }
    assert_eq!(String::from_utf8_lossy(&live), format!("<{STARS}>\n"));

    let blocked = split("[time.sleep(0.02) for _ in iter(lambda: os.path.exists('go'), True)]");
    let output = chat.ask(&format!("{blocked}\n$ touch go{waits}")).await;
    assert!(labels(&output).contains("<TOKEN>>"), "{output}");
    assert_nowhere(&VALUE[..9], &stack, &chat).await;
}

#[tokio::test]
async fn a_hook_is_sent_its_token_and_cannot_put_it_in_a_log() {
    let (stack, hooks) = (Stack::start().await, HookServer::start(|_| None));
    let hook = Hook { token_secret: "TOKEN".into(), ..hooks.at(&[HookPoint::TurnEnded]) };
    stack
        .save_agent(Agent { agent_id: "default".into(), hooks: vec![hook], ..Default::default() })
        .await;
    let chat = chat_with_token(&stack).await;
    chat.ask("hello").await;
    let error = chat
        .until("the hook's failure", |kind| match kind {
            Kind::HookAnswered(answer) => Some(answer.error),
            _ => None,
        })
        .await;
    assert!(labels(&error).contains("Bearer <TOKEN>"), "{error}");
    assert_nowhere(VALUE, &stack, &chat).await;
}

#[tokio::test]
async fn a_models_text_and_errors_are_masked() {
    let barrier = Barrier::new();
    let reply = Reply::text(format!("It is {VALUE}.")).and_hold(&barrier);
    let stack = Stack::replying([reply, Reply::error(404, format!("bad {VALUE}"))]).await;
    let chat = chat_with_token(&stack).await;
    let (mut watcher, mut live) = (chat.watch(0).await, String::new());
    chat.send("Guess").await;
    while !live.ends_with('.') {
        let Content::Text(more) = watcher.delta().await else { panic!("only text was sent") };
        live += &more;
    }
    barrier.release();
    assert_eq!(labels(&live), "It is <TOKEN>.");
    assert_eq!(chat.turn(1).await.output, live);
    let failed = chat.run("Again").await.unwrap();
    assert!(labels(&failed.error).contains("bad <TOKEN>"), "{failed:?}");
    assert_nowhere(VALUE, &stack, &chat).await;
}

#[tokio::test]
async fn well_known_keys_are_masked_with_no_vault_and_signed_reasoning_goes_back_intact() {
    let thought = format!("Such a key looks like {}", github_token(1));
    let token = github_token(2);
    let print = Reply::reasoning(thought).and_bash(format!("printf {token}"));
    let stack = Stack::replying([print, Reply::text("Done")]).await;
    let chat = stack.chat("a");
    assert_eq!(chat.ask("Go").await, "Done");
    assert_eq!(labels(stack.model.last_request().last_result().unwrap()), "<github-token>");
    assert_nowhere(&token, &stack, &chat).await;
}

#[tokio::test]
async fn a_client_tools_result_is_masked() {
    let stack = Stack::start().await;
    let lookup = ClientTool {
        name: "lookup".into(),
        description: "Looks up.".into(),
        input_schema_json: r#"{"type":"object"}"#.into(),
    };
    stack
        .save_agent(Agent {
            agent_id: "default".into(),
            client_tools: vec![lookup],
            ..Default::default()
        })
        .await;
    let chat = chat_with_token(&stack).await;
    chat.send("!lookup {}").await;
    let call_id = chat
        .until("the call", |kind| match kind {
            Kind::ToolCallDeferred(deferred) => Some(deferred.call_id),
            _ => None,
        })
        .await;
    let (session_id, text) = (chat.id.clone(), VALUE.into());
    let result = SubmitToolResultRequest { session_id, call_id, text, ..Default::default() };
    chat.client().submit_tool_result(result).await.unwrap();
    assert_eq!(labels(&chat.turn(1).await.output), "<TOKEN>");
    assert_nowhere(VALUE, &stack, &chat).await;
}
