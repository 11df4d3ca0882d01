//! Tests the limits on memories, profiles and searches.

use serde_json::json;

use crate::KIB;
use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;

#[tokio::test]
async fn memories_and_searches_are_limited() {
    let (stack, mut tally) = (Stack::alone().await, Tally::default());
    let api = &stack.api;
    let rows = [most("text", 4 * KIB, text), most("identity", 256, text)];
    tally.fields(api, "CreateMemory", json!({ "text": "Tea" }), rows).await;
    let profile = json!({ "profile": { "identity": "a", "text": "A nurse" } });
    let rows = [most("profile.text", 8 * KIB, text), most("profile.identity", 256, text)];
    tally.fields(api, "SetProfile", profile, rows).await;

    let remember = async |identity: &str, text: String| {
        api.must("CreateMemory", json!({ "identity": identity, "text": text })).await
    };
    let finds = async |query: String| {
        let found = api.must("ListMemories", json!({ "identity": "ann", "query": query })).await;
        !found["memories"].is_null()
    };
    remember("ann", format!("zurich {} {}", padded("", 64, "q"), padded("", 65, "q"))).await;
    tally.cuts("a query", 4 * KIB, async |n| finds(format!("{:>n$}", "zurich")).await).await;
    let words = |n| String::from_iter((1..n).map(|index| format!("w{index} "))) + "zurich";
    tally.cuts("a query's words", 128, async |n| finds(words(n)).await).await;
    tally.cuts("a word", 64, async |n| !finds(padded("", n, "z")).await).await;

    stack.agent(json!({ "memory": { "save": "SAVE_POLICY_NEVER" } })).await;
    let task = async |n| {
        let answer =
            stack.run(json!({ "user_id": "ann", "task": format!("{:->n$}", "zurich") })).await;
        answer.unwrap()["memory"]["path"] == "RETRIEVAL_PATH_SEARCH"
    };
    tally.cuts("a task as a query", 2_000, task).await;
    let shown = async |n: usize| {
        remember(&n.to_string(), x(n)).await;
        stack.run(json!({ "user_id": n.to_string(), "task": "Go" })).await.unwrap();
        stack.model.last_request().user_texts().concat().contains(&x(n))
    };
    tally.cuts("a recalled memory", 2_000, shown).await;
}
