//! Tests the limits on the web tools and their results, against a site on loopback.

use axum::Router;
use axum::extract::Path;
use axum::response::{Html, IntoResponse, Json, Redirect, Response};
use axum::routing::get;
use berth_tests::Launch;
use berth_tests::model::Reply;
use serde_json::json;
use tokio::net::TcpListener;

use crate::rows::*;
use crate::stack::Stack;
use crate::tally::Tally;
use crate::{KIB, MIB};

async fn page(Path((kind, n)): Path<(String, usize)>) -> Response {
    let result = |url| json!({ "url": url });
    match kind.as_str() {
        "redirects" if n > 0 => Redirect::to(&(n - 1).to_string()).into_response(),
        // The parser adds `html` and `body`, and the text is a level too.
        "depth" => Html("<div>".repeat(n - 3) + "deep").into_response(),
        "table" => Html(format!("<table><tr><td colspan={n}>wide")).into_response(),
        "results" => Json(json!({ "results": list(n, result) })).into_response(),
        "field" => Json(json!({ "results": [result(x(n))] })).into_response(),
        _ => x(n).into_response(),
    }
}

#[tokio::test]
async fn pages_searches_and_saved_results_are_limited() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let site = listener.local_addr().unwrap();
    tokio::spawn(
        axum::serve(listener, Router::new().route("/{kind}/{n}", get(page))).into_future(),
    );
    let sandbox = Launch::sandbox().start().await;
    let launch = Launch::orchestrator(&sandbox).flag("allow-private-range", "127.0.0.1/32");
    let (stack, mut tally) = (Stack::of(launch).await, Tally::default());
    let url = |kind: &str, n: usize| format!("http://{site}/{kind}/{n}");

    let search = async |kind, n| {
        let environment = json!({
            "environment_id": "default", "search_url": url(kind, n),
            "network": { "mode": "NETWORK_MODE_LIMITED", "allowed_hosts": [site] },
        });
        stack.api.must("UpdateEnvironment", json!({ "environment": environment })).await;
        stack.tool("web_search", json!({ "query": "tea" })).await.unwrap()
    };
    let results = async |n| search("results", n).await.split("\n\n").count() == n;
    tally.cuts("results", 10, results).await;
    tally.cuts("a result's field", 2_000, async |n| search("field", n).await == x(n)).await;

    let fetch = async |url: String| stack.tool("web_fetch", json!({ "url": url })).await;
    for (kind, limit, words) in [
        ("redirects", 10, "over 10 redirects"),
        ("depth", 512, "too complex"),
        ("table", 10_000_000, "too complex"),
    ] {
        tally.refuses(kind, limit, &[words], async |n| fetch(url(kind, n)).await).await;
    }
    let address = async |n| fetch(padded(&(url("text", 1) + "?"), n, "")).await;
    tally.refuses("an address", 8 * KIB, &["address is over 8192 bytes"], address).await;
    let body = async |n| !fetch(url("text", n)).await.unwrap().contains("first 5 MiB");
    tally.cuts("a body", 5 * MIB, body).await;

    let in_a_cell = async |n| {
        let code = format!("tools.web_fetch(url='{}') == 'x' * {n}", url("text", n));
        stack.tool("python", json!({ "code": code })).await.unwrap().trim() == "True"
    };
    tally.cuts("a result in a cell", 500_000, in_a_cell).await;

    stack.agent(json!({ "toolset": {}, "limits": { "max_tool_result_characters": 100 } })).await;
    let after_cut_results = async |sizes: Vec<usize>, command| {
        let calls = sizes.into_iter().map(|size| json!({ "url": url("text", size) }));
        let fetches = calls.fold(Reply::empty(), |reply, call| reply.and_call("web_fetch", call));
        stack.turn([fetches, Reply::bash(command)]).await.unwrap();
        stack.model.last_request().last_result().unwrap().trim().parse::<usize>().unwrap()
    };
    let count = async |n| {
        after_cut_results(Vec::from_iter(200..200 + n), "ls ~/.berth/results | wc -l").await == n
    };
    tally.cuts("whole results waiting", 64, count).await;
    let size = async |n| after_cut_results(vec![n], "cat ~/.berth/results/* | wc -c").await == n;
    tally.cuts("a whole result", 2_500_000, size).await;
}
