//! Tests what the model is told of its sandbox and of the project's instructions, and its to-do list.

use berth_api::sandbox::v1::Resources;
use berth_api::v1::*;
use berth_tests::model::{Message, Reply};
use serde_json::json;

use super::{Chat, Stack};
use crate::secrets;

/// A stack whose model makes the call that its task spells out as `[TOOL, ARGUMENTS]`.
async fn stack() -> Stack {
    let model = berth_tests::model::Model::start(|request| {
        let call = serde_json::from_str::<(String, _)>(request.last_user_text());
        match (request.last_result(), call) {
            (None, Ok((tool, arguments))) => Reply::call(&tool, arguments),
            (result, _) => Reply::text(result.unwrap_or("Hello.")),
        }
    });
    Stack::of(model.await, berth_tests::Launch::sandbox(), |flags| flags).await
}

/// The notices that follow the call's result.
async fn told_after(
    stack: &Stack,
    chat: &Chat,
    tool: &str,
    arguments: serde_json::Value,
) -> String {
    chat.ask(&json!([tool, arguments]).to_string()).await;
    told(stack)
}

async fn told_after_command(stack: &Stack, chat: &Chat, command: &str) -> String {
    told_after(stack, chat, "bash", json!({ "command": command })).await
}

fn told(stack: &Stack) -> String {
    let request = stack.model.last_request();
    let texts = request.new_messages().iter().filter_map(|message| match message {
        Message::User(text) => Some(text.as_str()),
        _ => None,
    });
    texts.collect()
}

#[tokio::test]
async fn the_model_is_told_its_system_limits_and_secret_names() {
    let stack = stack().await;
    let resources = Some(Resources { memory_bytes: 512 << 20, ..Default::default() });
    let environment_id = "default".into();
    stack.save_environment(Environment { environment_id, resources, ..Default::default() }).await;
    let chat = stack.chat("a");
    secrets::set(&chat, "v", "DEPLOY_TOKEN", secrets::VALUE, true).await.unwrap();
    secrets::set(&chat, "v", "HOOK_KEY", "not-for-the-sandbox", false).await.unwrap();
    secrets::create(&chat, &["v"], None).await.unwrap();

    chat.ask("Hi").await;
    assert!(told(&stack).contains("print them: DEPLOY_TOKEN.]"), "{}", told(&stack));
    assert_eq!(chat.get().await.sandbox, None);

    let notice = told_after_command(&stack, &chat, "echo Use $DEPLOY_TOKEN >AGENTS.md").await;
    assert!(secrets::labels(&notice).contains("Use <DEPLOY_TOKEN>"), "{notice}");
    let described = stack.model.last_request().sandbox.clone();
    for fact in ["Debian", "User: user (uid 1000)", "python3 3.", "pandas-", "512.0 MiB of memory"]
    {
        assert!(described.contains(fact), "{fact} is not in {described}");
    }
    secrets::assert_nowhere(secrets::VALUE, &stack, &chat).await;
}

#[tokio::test]
async fn instructions_reach_the_model_however_they_arrive() {
    let stack = stack().await;
    let chat = stack.chat("a").create().await;
    let utf16 = "\u{feff}Café rules.\r\nTwo.\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    chat.upload("shop/CLAUDE.md", &Vec::from_iter(utf16)).await.unwrap();
    chat.ask("Hi").await;
    assert!(told(&stack).ends_with("Café rules.\nTwo.]Hi"), "{}", told(&stack));

    let notices = told_after_command(&stack, &chat, "echo Newer. >shop/AGENTS.md").await;
    assert!(notices.contains("Newer.") && notices.contains("CLAUDE.md is gone"), "{notices}");
    let write = json!({ "file_path": "AGENTS.md", "content": "From write." });
    assert!(told_after(&stack, &chat, "write", write).await.contains("From write."));
    let cell = json!({ "code": "open('AGENTS.md', 'w').write('From a cell')" });
    assert!(told_after(&stack, &chat, "python", cell).await.contains("From a cell"));
    assert_eq!(told_after_command(&stack, &chat, "true").await, "");
}

#[tokio::test]
async fn a_subfolders_instructions_come_when_work_reaches_it() {
    let stack = stack().await;
    let chat = stack.chat("a").create().await;
    for folder in [".", "a", "b", "b/deep", "c", "node_modules/x"] {
        let text = format!("Rules of {folder}!");
        chat.upload(&format!("{folder}/AGENTS.md"), text.as_bytes()).await.unwrap();
        chat.upload(&format!("{folder}/f"), b"text").await.unwrap();
    }
    let named = |notices: String| -> Vec<String> {
        notices.split("Rules of ").skip(1).map(|it| it.split('!').next().unwrap().into()).collect()
    };
    chat.ask("Hi").await;
    assert_eq!(named(told(&stack)), ["."]);
    assert_eq!(
        named(told_after(&stack, &chat, "read", json!({ "file_path": "a/f" })).await),
        ["a"]
    );
    assert_eq!(named(told_after_command(&stack, &chat, "cat c/f node_modules/x/f").await), ["c"]);
    assert_eq!(named(told_after_command(&stack, &chat, "cd [b]").await), ["b"]);
    assert_eq!(named(told_after_command(&stack, &chat, "ls deep").await), ["b/deep"]);
}

#[tokio::test]
async fn a_pipe_or_a_link_out_of_the_workspace_is_not_read_and_a_long_file_is_cut() {
    let stack = stack().await;
    let chat = stack.chat("a");
    let odd = "mkfifo AGENTS.md; ln -s /etc/passwd CLAUDE.md";
    assert_eq!(told_after_command(&stack, &chat, odd).await, "");
    let hidden = "rm *.md; echo KEY=1 >.env; ln -s .env AGENTS.md";
    assert_eq!(told_after_command(&stack, &chat, hidden).await, "");
    let long = "rm *.md; seq 100000 >rules.md; ln -s rules.md AGENTS.md";
    let notice = told_after_command(&stack, &chat, long).await;
    assert!(notice.contains("\n1\n2\n") && notice.ends_with("for the rest.]"), "{notice}");
}

#[tokio::test]
async fn an_agent_can_skip_instructions() {
    let stack = stack().await;
    let toolset = Some(Toolset::default());
    let agent = Agent { agent_id: "default".into(), toolset, ..Default::default() };
    stack.save_agent(Agent { skip_project_instructions: true, ..agent }).await;
    assert_eq!(told_after_command(&stack, &stack.chat("a"), "echo No. >AGENTS.md").await, "");
}

#[tokio::test]
async fn clients_see_the_to_do_list_after_a_restart() {
    let mut stack = stack().await;
    let todos = json!({ "todos": r#"[{"content": "Test", "status": "in_progress"}]"# });
    told_after(&stack, &stack.chat("a"), "todo_write", todos).await;
    stack.berth.restart().await;
    let todo = Todo { content: "Test".into(), status: TodoStatus::InProgress.into() };
    assert_eq!(stack.chat("a").get().await.todos, [todo]);
}
