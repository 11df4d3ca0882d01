//! What a session writes reaches the store, and what others write reaches the session.

use berth_api::v1::event::Kind;
use berth_api::v1::*;
use berth_tests::Postgres;

use super::{Store, assert_has, notices};
use crate::sessions::Stack;

#[tokio::test]
async fn folders_and_stores_follow_each_other_on_sqlite() {
    let stack = Stack::start().await;
    changes_go_both_ways(&stack).await;
    a_conflict_keeps_both_versions(&stack).await;
    what_cannot_be_stored_is_reported_and_left_alone(&stack).await;
    a_read_only_store_never_changes(&stack).await;
}

#[tokio::test]
async fn folders_and_stores_follow_each_other_on_postgres() {
    let postgres = Postgres::start().await;
    let stack = Stack::with(|launch| launch.flag("database", postgres.url())).await;
    changes_go_both_ways(&stack).await;
    a_conflict_keeps_both_versions(&stack).await;
}

async fn changes_go_both_ways(stack: &Stack) {
    let store = Store::create(stack, "both", &[("/a", "one"), ("/d/b", "two")]).await;
    let chat = store.session("writer", false).await;
    chat.ask("Hello").await;
    assert_has(&stack.model.last_request().system, &["/mnt/memory/both (read and write)"]);
    assert_eq!(chat.get().await.sandbox, None);

    assert_eq!(store.run(&chat, "cat a d/b; echo 1 > a; rm -r d; echo 2 > d").await, "onetwo");
    chat.ask(r#"!write {"file_path": "/mnt/memory/both/é/new", "content": "3"}"#).await;
    assert_eq!(store.contents().await, ["/a=1", "/d=2", "/é/new=3"]);

    store.remove("/é/new").await;
    store.put("/é", "four").await;
    store.remove("/d").await;
    store.put("/d/c", "five").await;
    assert_eq!(store.run(&chat, "cat é d/c; find . -type f | wc -l").await, "fourfive3");
    let written = ["Deleted /d/b", "Modified /a", "Created /d", "Created /é/new"];
    assert_eq!(store.written_by(&chat).await, written);
    assert_eq!(notices(&chat).await, "");

    let request = ListSessionsRequest { memory_store_id: "both".into(), ..Default::default() };
    stack.chat("unmounted").create().await;
    let listed = chat.client().list_sessions(request).await.unwrap().into_inner().sessions;
    assert_eq!(Vec::from_iter(listed.iter().map(|it| &it.session_id)), ["writer"]);

    let request = DeleteMemoryStoreRequest { memory_store_id: "both".into() };
    store.client().delete_memory_store(request).await.unwrap();
    let reborn = Store::create(stack, "both", &[]).await;
    assert_eq!(reborn.run(&chat, "cd /mnt/memory/both; ls | wc -l").await, "0");
    assert_eq!(reborn.contents().await, [""; 0]);
}

async fn a_conflict_keeps_both_versions(stack: &Stack) {
    let files = [("/edited", "old"), ("/forgotten", "old"), ("/removed", "old")];
    let store = Store::create(stack, "shared", &files).await;
    let chat = store.session("rival", false).await;
    let wait = "until [ -e /workspace/go ]; do sleep 0.05; done";
    let change = "rm removed; echo mine | tee edited forgotten new";
    chat.send(&format!("$ cd /mnt/memory/shared; {wait}; {change}")).await;
    chat.until("the command", |kind| matches!(kind, Kind::ToolCallStarted(_)).then_some(())).await;
    for path in ["/edited", "/new", "/removed"] {
        store.put(path, "theirs").await;
    }
    store.remove("/forgotten").await;
    chat.upload("go", b"go").await.unwrap();

    let told = chat.turn(1).await.output;
    assert_has(&told, &["edited was changed or deleted by someone", "removed is not deleted"]);
    assert_eq!(store.contents().await, ["/edited=theirs", "/new=theirs", "/removed=theirs"]);
    let kept = ["Conflicted /edited", "Conflicted /forgotten", "Conflicted /new"];
    assert_eq!(store.written_by(&chat).await, kept);
    let memory_version_id = told[told.find("memver_").unwrap()..][..39].into();
    let request = GetMemoryVersionRequest { memory_store_id: "shared".into(), memory_version_id };
    let version = store.client().get_memory_version(request).await.unwrap().into_inner();
    assert_eq!(version.memory_version.unwrap().content(), "mine\n");

    assert_eq!(store.run(&chat, "cat *; echo merged > edited").await, "theirs".repeat(3));
    assert_eq!(store.contents().await[0], "/edited=merged");
}

async fn what_cannot_be_stored_is_reported_and_left_alone(stack: &Stack) {
    let files = [("/grown", "small"), ("/linked", "text"), ("/shut/in", "text")];
    let store = Store::create(stack, "odd", &files).await;
    let chat = store.session("odd", false).await;
    let token = format!("ghp_{}", "aB3dE6gH9".repeat(4));
    let (start, end) = token.split_at(4);
    let command = format!(
        r"seq 30000 > grown; printf '\377' > binary; ln -sf /etc/passwd linked; chmod 0 shut; mkfifo pipe; printf %s%s {start} {end} > key"
    );
    assert_has(
        &store.run(&chat, &command).await,
        &[
            "binary is not stored: it is not UTF-8",
            "grown is not stored: it is larger",
            "linked is not stored: it is a link",
            "shut is not stored: it cannot be read",
            "pipe was left out",
            "key has a secret in it",
        ],
    );
    let stored = store.contents().await;
    assert_eq!([0, 2, 3].map(|at| &stored[at]), ["/grown=small", "/linked=text", "/shut/in=text"]);
    assert!(stored[1].starts_with("/key=") && !stored[1].contains(end), "{stored:?}");

    store.put("/grown", "other").await;
    let command = "chmod 700 shut; wc -l < grown; wc -c < key";
    assert_eq!(store.run(&chat, command).await, "30000\n40");
    assert_eq!(store.written_by(&chat).await, ["Created /key"]);
}

async fn a_read_only_store_never_changes(stack: &Stack) {
    let store = Store::create(stack, "manual", &[("/a", "one"), ("/b", "two")]).await;
    let chat = store.session("reader", true).await;
    assert_has(&store.run(&chat, "echo 1 > a").await, &["Permission denied"]);
    let told = store.run(&chat, "chmod +w a; echo 1 > a; rm -f b; echo 3 > c").await;
    assert_has(&told, &["a is put back", "b is put back", "c is not stored"]);
    assert_eq!(store.run(&chat, "cat *").await, "onetwo");
    assert_eq!(store.written_by(&chat).await, [""; 0]);
}
