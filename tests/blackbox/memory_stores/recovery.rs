//! Old or missing files are never taken for the agent's changes, and no change is stored twice.

use std::process::Command;

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_tests::{eventually, run};
use serde_json::json;

use super::{Store, assert_has};
use crate::sessions::Stack;

#[tokio::test]
async fn other_copies_of_the_files_revert_nothing() {
    let stack = Stack::start().await;
    let store = Store::create(&stack, "notes", &[("/a", "0")]).await;
    let chat = store.session("first", false).await;
    store.run(&chat, "echo 1 > a; echo 1 > gone").await;
    store.run(&chat, "echo 2 > a; echo 2 > b; rm gone").await;
    let written = store.written_by(&chat).await;
    let survey = "echo $(ls; cat *)";

    let request = ForkSessionRequest {
        session_id: chat.id.clone(),
        new_session_id: "fork".into(),
        turn: Some(1),
        ..Default::default()
    };
    chat.client().fork_session(request).await.unwrap();
    assert_eq!(store.run(&stack.chat("fork"), survey).await, "a b 2 2");
    assert_eq!(store.written_by(&stack.chat("fork")).await, [""; 0]);

    let request =
        RewindRequest { session_id: chat.id.clone(), turn: Some(1), ..Default::default() };
    chat.client().rewind(request).await.unwrap();
    assert_eq!(store.run(&chat, survey).await, "a b 2 2");

    for container in stack.sandbox.containers() {
        run(Command::new("docker").args(["rm", "--force", &container]));
    }
    assert_has(&store.run(&chat, survey).await, &["a b 2 2"]);
    store.run(&chat, "cd; rm -r /mnt/memory/.berth /mnt/memory/notes/a").await;
    let replace = "cd; rm -r /mnt/memory/notes; ln -s /workspace /mnt/memory/notes";
    assert_has(&store.run(&chat, replace).await, &["it is not a folder"]);
    assert_has(&store.run(&chat, "cd; rm -r /mnt/memory/notes").await, &["is restored"]);
    assert_eq!(store.written_by(&chat).await, written);
    assert_eq!(store.contents().await, ["/a=2", "/b=2"]);

    for workspace in ["shared", "fork"] {
        let parent = store.session(&format!("{workspace}-parent"), false).await;
        let prompt = format!("$ cd /mnt/memory/notes; cp a {workspace}");
        let arguments = json!({ "prompt": prompt, "workspace": workspace });
        parent.ask(&format!("!spawn_agent {arguments}")).await;
    }
    assert_eq!(store.contents().await, ["/a=2", "/b=2", "/fork=2", "/shared=2"]);
    assert_eq!(store.written_by(&stack.chat("shared-parent")).await, ["Created /shared"]);
}

#[tokio::test]
async fn a_sync_that_is_cut_short_stores_nothing_twice() {
    let mut stack = Stack::start().await;
    let store = Store::create(&stack, "notes", &[("/a", "0")]).await;

    // An old manifest beside newer files is what a crash before a sync's last step leaves.
    let chat = store.session("stale", false).await;
    store.run(&chat, "cp -r ../.berth /tmp/old; echo 1 > a; echo 1 > b").await;
    store.put("/a", "theirs").await;
    store.run(&chat, "cp /tmp/old/* ../.berth; echo 1 > a").await;
    assert_eq!(store.contents().await, ["/a=theirs", "/b=1"]);
    assert_eq!(store.written_by(&chat).await, ["Modified /a", "Created /b"]);

    let chat = store.session("crashing", false).await;
    chat.send("$ cd /mnt/memory/notes; for n in $(seq 500); do echo $n > $n; done").await;
    eventually("a version", async || store.written_by(&chat).await.pop()).await;
    stack.berth.restart().await;
    assert!(chat.turn(1).await.success);
    let mut expected = Vec::from_iter((1..=500).map(|n| format!("Created /{n}")));
    expected.sort();
    assert_eq!(store.written_by(&chat).await, expected);
    let problems = |kind| match kind {
        Kind::MemoryStoresSynced(synced) => Some(synced.problems),
        _ => None,
    };
    assert_eq!(chat.logged(problems).await.concat(), [""; 0]);
}
