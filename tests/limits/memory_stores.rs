//! Tests the limits on memory stores, their files and their mounts.

use berth_tests::Launch;
use berth_tests::model::Reply;
use serde_json::{Value, json};

use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;
use crate::{KIB, MIB};

/// SQL for a table `n` of the numbers `i` from 1 to `count`.
fn numbers(count: usize) -> String {
    format!("WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})")
}

fn path(bytes: usize) -> Value {
    json!(format!("/{}", x(199)).repeat(5) + &padded("/", bytes - 1_000, "y"))
}

#[tokio::test]
async fn memory_stores_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let api = &stack.api;
    let store =
        async |id: &str| api.call("CreateMemoryStore", json!({ "memory_store_id": id })).await;
    let rows = [most("display_name", 255, text), most("description", 1_024, text)];
    tally.fields(api, "CreateMemoryStore", json!({}), rows).await;

    let create = async |store: &str, path: &str, content: String| {
        let request = json!({ "memory_store_id": store, "path": path, "content": content });
        api.call("CreateMemoryFile", request).await
    };
    store("a").await.unwrap();
    let file = create("a", "/a", x(1)).await.unwrap()["memory_file"]["memory_file_id"].take();
    let rows = [
        most("content", 100 * KIB, text),
        most("path", 1_024, path),
        most("path", 20, |n| json!("/a".repeat(n))),
        most("path", 255, |n| json!(format!("/{}", x(n)))),
    ];
    let update = json!({ "memory_store_id": "a", "memory_file_id": file });
    tally.fields(api, "UpdateMemoryFile", update.clone(), rows).await;

    let is_kept = async |n: usize| {
        let id = format!("history-{n}");
        store(&id).await.unwrap();
        let file = create(&id, "/a", x(1)).await.unwrap()["memory_file"].take();
        let file_id = &file["memory_file_id"];
        stack.sql(&format!("UPDATE memory_stores SET head = {n} - 1 WHERE name = '{id}'"));
        api.must("DeleteMemoryFile", json!({ "memory_store_id": id, "memory_file_id": file_id }))
            .await;
        let first =
            json!({ "memory_store_id": id, "memory_version_id": file["memory_version_id"] });
        api.call("GetMemoryVersion", first).await.is_ok()
    };
    tally.cuts("a store's history", 100_000, is_kept).await;

    // A new store with this many files of this size, and then one more.
    let add_to = async |files: usize, bytes: usize| {
        let id = format!("full-{files}-{bytes}");
        store(&id).await.unwrap();
        stack.sql(&format!(
            "{} INSERT INTO memory_versions SELECT id, -i, i, i, 0, 1, 1, 0, '/' || i, '', {bytes}, '', '', 0, 0, '', ''
             FROM n, memory_stores WHERE name = '{id}'",
            numbers(files)
        ));
        create(&id, "/last", x(1)).await
    };
    let full = ["MEMORY_STORE_FULL"];
    tally.refuses("a store's files", 2_000, &full, async |n| add_to(n - 1, 0).await).await;
    tally.refuses("a store's bytes", 32 * MIB, &full, async |n| add_to(1, n - 1).await).await;

    for index in 0..9 {
        store(&index.to_string()).await.unwrap();
    }
    let mounts = |n| Value::from_iter((0..n).map(|i| json!({ "memory_store_id": format!("{i}") })));
    tally.fields(api, "CreateSession", json!({}), [most("memory_stores", 8, mounts)]).await;
    let instructed = async |n| {
        let mount = json!({ "memory_store_id": "a", "instructions": x(n) });
        api.call("CreateSession", json!({ "memory_stores": [mount] })).await
    };
    tally.refuses("instructions", 4_096, &["memory_stores[0].instructions"], instructed).await;

    let nth_store = async |n: usize| {
        stack.sql(&format!(
            "DELETE FROM memory_stores WHERE request_id = '';
             {} INSERT INTO memory_stores SELECT 'x' || i, 'default', 'x' || i, '', 0, 0, 0, x''
             FROM n WHERE i > (SELECT COUNT(*) FROM memory_stores)",
            numbers(n - 1)
        ));
        store("last").await
    };
    tally.refuses("a tenant's stores", 100_000, &["QUOTA_EXCEEDED"], nth_store).await;
}

#[tokio::test]
async fn a_mounted_folder_is_limited() {
    let sandbox = Launch::sandbox().start().await;
    let (stack, mut tally) = (Stack::of(Launch::orchestrator(&sandbox)).await, Tally::default());
    stack.api.must("CreateMemoryStore", json!({ "memory_store_id": "a" })).await;
    // Runs a command in a new session's folder. It fails if the model is told of `problem`.
    let run = async |command: String, problem: &str| {
        let session = json!({ "memory_stores": [{ "memory_store_id": "a" }] });
        let session = stack.api.must("CreateSession", session).await["session"].take();
        stack.script([Reply::bash(format!("cd /mnt/memory/a; {command}"))]);
        stack.run(json!({ "session_id": session["session_id"], "task": "Go" })).await.unwrap();
        let told = stack.model.last_request().user_texts().concat();
        if told.contains(problem) { Err(told) } else { Ok(()) }
    };
    let file = async |n| run(format!("yes | head -c {n} > file"), "not stored").await;
    tally.refuses("a file", 100 * KIB, &["larger than 102400"], file).await;
    let links = async |n| run(format!("for n in $(seq {n}); do ln -s x $n; done"), "1 more").await;
    tally.refuses("reported files", 20, &[], links).await;
    // The archive's headers count too, so this is in whole MiB.
    let sparse = async |n| run(format!("truncate -s {n}M large"), "could not be synced").await;
    tally.refuses("a folder's size", 255, &["over 256 MiB"], sparse).await;
    // The folder itself and `file` are two of them.
    let entries =
        async |n| run(format!("seq 3 {n} | xargs ln -s -t ."), "could not be synced").await;
    tally.refuses("a folder's entries", 10_000, &["over 10000 entries"], entries).await;
}
