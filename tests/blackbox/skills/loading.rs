//! Tests how a session loads and uses its skills.

use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_tests::reason;

use super::*;
use crate::sessions::Stack;

/// The folder that `load_skill` said the files are in.
fn folder(loaded: &str) -> &str {
    let (_, rest) = loaded.split_once("relative to ").expect(loaded);
    rest.split_once(',').unwrap().0
}

#[tokio::test]
async fn the_model_sees_a_description_until_it_loads_the_skill_and_can_then_run_its_files() {
    let mut stack = Stack::start().await;
    let text = manifest("greet", "Run scripts/hello.sh");
    let deep = format!("{}/é $x.bin", "d".repeat(150));
    let large = Vec::from_iter((0..6u32 << 20).map(|index| (index % 251) as u8));
    let files =
        [("SKILL.md", &*text), ("scripts/hello.sh", b"#!/bin/sh\necho hello\n"), (&deep, &large)];
    upload(&stack.berth, &files).await.unwrap();
    save(&stack.berth, "unlisted", "Never").await;
    stack.save_agent(Agent { toolset: Some(Toolset::default()), ..agent(&["greet"]) }).await;

    let chat = stack.chat("a");
    chat.ask("Hello").await;
    let sent = stack.model.last_request().json.to_string();
    assert!(sent.contains("All about greet"), "{sent}");
    assert!(!sent.contains("hello.sh") && !sent.contains("unlisted"), "{sent}");
    assert!(!chat.ask(&load("unlisted")).await.contains("Never"));

    let loaded = chat.ask(&load("greet")).await;
    assert!(loaded.ends_with("\n\nRun scripts/hello.sh"), "{loaded}");
    stack.berth.restart().await;
    let folder = folder(&loaded);
    let task = format!(
        "$ cd {folder} && scripts/hello.sh && stat -c %a SKILL.md && cp d*/é* /workspace/copy"
    );
    assert_eq!(chat.ask(&task).await, "hello\n644");
    assert!(chat.download("copy").await.unwrap() == large);
}

#[tokio::test]
async fn files_are_delivered_once_for_each_load_even_in_the_same_reply() {
    let stack = Stack::start().await;
    upload(&stack.berth, &[("SKILL.md", &manifest("pdf", "Go")), ("a", b"original")])
        .await
        .unwrap();
    stack.save_agent(Agent { toolset: Some(Toolset::default()), ..agent(&["pdf"]) }).await;
    let (chat, file) = (stack.chat("a"), "~/.berth/skills/pdf/a");
    let load_and_edit = format!("{}\n$ cat {file}; echo edited > {file}", load("pdf"));
    for _ in 0..2 {
        assert_eq!(chat.ask(&load_and_edit).await.lines().last(), Some("original"));
        assert_eq!(chat.ask(&format!("$ cat {file}")).await, "edited");
    }
}

#[tokio::test]
async fn a_session_keeps_its_version_and_never_gets_a_new_skill_with_a_deleted_ones_name() {
    let stack = Stack::start().await;
    save(&stack.berth, "pdf", "First").await;
    stack.save_agent(agent(&["pdf"])).await;
    let early = stack.chat("early").create().await;
    save(&stack.berth, "pdf", "Second").await;
    assert_eq!(early.ask(&load("pdf")).await, "First");
    assert_eq!(stack.chat("late").ask(&load("pdf")).await, "Second");

    let skills = vec![SkillReference { skill_id: "pdf".into(), version: 1 }];
    stack.save_agent(Agent { skills, ..agent(&[]) }).await;
    assert_eq!(stack.chat("fixed").ask(&load("pdf")).await, "First");

    delete(&stack.berth, "pdf").await.unwrap();
    assert_eq!(reason(stack.chat("after").try_create().await), "SKILL_NOT_FOUND");
    assert_eq!(save(&stack.berth, "pdf", "Other").await.version, 1);
    assert!(early.ask(&load("pdf")).await.contains("has been deleted"));
}

#[tokio::test]
async fn a_skill_that_is_deleted_before_its_files_are_delivered_does_not_stop_the_session() {
    let stack = Stack::start().await;
    upload(&stack.berth, &[("SKILL.md", &manifest("pdf", "Go")), ("a", b"")]).await.unwrap();
    stack.save_agent(Agent { toolset: Some(Toolset::default()), ..agent(&["pdf"]) }).await;
    let chat = stack.chat("a");
    chat.ask(&load("pdf")).await;
    delete(&stack.berth, "pdf").await.unwrap();
    chat.ask("$ echo alive > file").await;
    let sent = stack.model.last_request().json.to_string();
    assert!(sent.contains("could not be put in") && sent.contains("has been deleted"), "{sent}");
    assert_eq!(chat.download("file").await.unwrap(), b"alive\n");
}

#[tokio::test]
async fn the_skills_that_come_with_berth_need_no_upload() {
    let stack = Stack::start().await;
    stack.save_agent(agent(&["web-search", "summarise", "code-analysis"])).await;
    let chat = stack.chat("a");
    for (name, title) in [
        ("web-search", "# Searching the web"),
        ("summarise", "# Summarising"),
        ("code-analysis", "# Analysing code"),
    ] {
        assert_eq!(chat.ask(&load(name)).await.lines().next(), Some(title));
    }
}

#[tokio::test]
async fn an_agent_with_a_bad_list_is_refused_by_field() {
    let stack = Stack::start().await;
    for (agent, field) in [
        (agent(&["a", "../b"]), "agent.skills[1].skill_id"),
        (agent(&["a", "a"]), "listed twice"),
        (Agent { pack_ids: vec![String::new()], ..agent(&[]) }, "agent.pack_ids[0]"),
    ] {
        let request = CreateAgentRequest { agent: Some(agent) };
        let created = AgentServiceClient::new(stack.berth.channel()).create_agent(request).await;
        assert_refused(created, Code::InvalidArgument, field);
    }
}
