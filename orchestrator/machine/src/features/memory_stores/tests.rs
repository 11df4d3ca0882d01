//! When the folders are synced, and what waits for that.

use berth_api::v1::{MemoryStoreMount, MemoryStoresSynced, SessionCreated, SessionState};

use super::WorkResult;
use crate::testing::*;

fn session() -> Scenario {
    let mount = MemoryStoreMount {
        memory_store_id: "notes".into(),
        path: "/mnt/memory/notes".into(),
        display_name: "Notes".into(),
        instructions: "Read first.".into(),
        ..Default::default()
    };
    Scenario::create(SessionCreated {
        agent: Some(Agent { client_tools: vec![client_tool("ask")], ..agent_with(&["bash"]) }),
        memory_stores: vec![mount],
        ..Default::default()
    })
}

fn sync<'a>(session: &'a mut Scenario, problems: &[&str]) -> &'a mut Scenario {
    let problems = problems.iter().map(ToString::to_string).collect();
    let synced = MemoryStoresSynced { problems, ..Default::default() };
    session.finish(Kind::MemoryStoresSyncing, WorkResult(synced))
}

#[test]
fn a_turn_with_no_command_is_told_of_the_folders_and_starts_nothing() {
    let mut session = session();
    let listed = "- /mnt/memory/notes (read and write): Notes\n  Instructions: Read first.";
    assert!(session.send("Hi").system_prompt().contains(listed));
    session.reply("Hello.").assert_completed("Hello.");
    assert_eq!(session.count(Kind::SandboxRequested), 0);
    assert_eq!(session.count(Kind::MemoryStoresSyncing), 0);
}

#[test]
fn a_command_is_between_two_syncs_and_the_turn_ends_after_a_third() {
    let mut session = session();
    session.send("Go").call_bash("ls").assert_resumes_after_crash(Kind::MemoryStoresSyncing);
    assert!(session.running_tools().is_empty());
    assert!(!sync(&mut session, &[]).tool_returns("ok").is_model_called());
    assert!(sync(&mut session, &[]).reply("Done.").is_turn_running());
    sync(&mut session, &[]).assert_completed("Done.");
}

#[test]
fn changes_are_stored_before_the_session_waits_for_a_client() {
    let mut session = session();
    session.send("Go").call_all([("bash", json!({ "command": "ls" })), ("ask", json!({}))]);
    assert_eq!(sync(&mut session, &[]).tool_returns("ok").status(), SessionState::Running);
    assert_eq!(sync(&mut session, &[]).status(), SessionState::Waiting);
}

#[test]
fn a_problem_that_lasts_is_reported_once() {
    let mut session = session();
    sync(session.send("Go").call_bash("ls"), &[]);
    sync(session.tool_returns("ok"), &["a is a link"]);
    sync(session.call_bash("ls").tool_returns("ok"), &["a is a link", "b is large"]);
    assert_eq!(
        session.notices("memory_stores"),
        ["[Memory stores:\n- a is a link]", "[Memory stores:\n- b is large]"]
    );
}
