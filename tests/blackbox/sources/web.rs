//! Tests `web_fetch` and `web_search` against sites on loopback.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{Html, IntoResponse, Json, Redirect, Response};
use berth_api::sandbox::v1::{Network, NetworkMode};
use berth_api::v1::{Agent, Environment, Limits, StopReason, ToolOutcome};
use berth_tests::eventually;
use berth_tests::model::Message;
use parking_lot::Mutex;
use reqwest::Url;
use serde_json::json;
use tokio::net::TcpListener;

use super::{PIXEL, agent, assert_says, failure, pixel};
use crate::sessions::Stack;

const PAGE: &str = "<head><style>p { color: red }</style></head><script>track()</script>\
    <h1>Tea</h1><p>Green &amp; black. <a href='/more'>More</a></p><ul><li>One<li>Two</ul>";
const TEXT: &str = "# Tea\n\nGreen & black. [More][1]\n* One\n* Two\n\n[1]: /more";

struct Site {
    address: SocketAddr,
    visits: Arc<Mutex<Vec<String>>>,
}

impl Site {
    async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let site = Self { address: listener.local_addr().unwrap(), visits: Arc::default() };
        let visits = site.visits.clone();
        let app = Router::new().fallback(move |request: Request| {
            visits.lock().push(request.uri().path().into());
            answer(Url::parse(&format!("http://site{}", request.uri())).unwrap())
        });
        tokio::spawn(axum::serve(listener, app).into_future());
        site
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    fn fetch(&self, path: &str) -> String {
        format!("!web_fetch {}", json!({ "url": self.url(path) }))
    }

    /// An environment whose network is limited to this site.
    fn environment(&self) -> Environment {
        let allowed_hosts = vec![self.address.to_string()];
        Environment {
            environment_id: "default".into(),
            network: Some(Network {
                mode: NetworkMode::Limited.into(),
                allowed_hosts,
                ..Default::default()
            }),
            search_url: self.url("/search?language=en"),
            ..Default::default()
        }
    }
}

async fn answer(url: Url) -> Response {
    let query: HashMap<_, _> = url.query_pairs().into_owned().collect();
    match url.path() {
        "/page" => Html(PAGE).into_response(),
        "/latin" => ([(CONTENT_TYPE, "text/plain; charset=latin1")], b"<b>caf\xe9").into_response(),
        "/pixel" => pixel().into_response(),
        "/binary" => vec![0u8; 10].into_response(),
        "/go" => Redirect::temporary(&query["to"]).into_response(),
        "/loop" => Redirect::to("loop").into_response(),
        "/hang" => std::future::pending().await,
        "/endless" => {
            let piece = Ok::<_, Infallible>("more\n".repeat(10_000));
            Body::from_stream(futures::stream::repeat(piece)).into_response()
        }
        "/search" if query["format"] == "json" => Json(json!({ "results": [
            { "title": query["q"], "url": "https://a.test/", "content": "In\n  one line" },
            { "title": query["language"], "url": "https://b.test/" },
        ] }))
        .into_response(),
        _ => (StatusCode::NOT_FOUND, "No such page").into_response(),
    }
}

async fn start() -> (Site, Stack) {
    let site = Site::start().await;
    let stack = Stack::with(|launch| launch.flag("allow-private-range", "127.0.0.1/32")).await;
    stack.save_environment(site.environment()).await;
    (site, stack)
}

#[tokio::test]
async fn pages_become_text_with_no_sandbox() {
    let (site, stack) = start().await;
    let chat = stack.chat("a");
    assert_eq!(chat.ask(&site.fetch("/page")).await, TEXT);
    let redirected = format!("[Redirected to {}]\n{TEXT}", site.url("/page"));
    assert_eq!(chat.ask(&site.fetch("/go?to=/page")).await, redirected);
    assert_eq!(chat.ask(&site.fetch("/latin")).await, "<b>café");
    chat.ask(&site.fetch("/pixel")).await;
    assert_eq!(stack.model.last_request().messages.last(), Some(&Message::Image(PIXEL.into())));
    assert!(chat.ask(&site.fetch("/endless")).await.ends_with("[Only the first 5 MiB were read.]"));
    assert!(stack.sandbox.containers().is_empty());
}

#[tokio::test]
async fn a_fetch_that_fails_says_why() {
    let (site, stack) = start().await;
    let chat = stack.chat("a");
    for (task, cause) in [
        (site.fetch("/missing"), "HTTP 404 Not Found"),
        (site.fetch("/binary"), "is not text"),
        (site.fetch("/loop"), "over 10 redirects"),
        (site.fetch("/go?to=data:,hello"), "not an http or https address"),
        (r#"!web_fetch {"url":"tea"}"#.into(), "not an address"),
    ] {
        assert_says(&failure(&chat, &task).await, &[cause]);
    }
    let outcomes = [vec![ToolOutcome::Ran; 4], vec![ToolOutcome::NotRun]].concat();
    assert_eq!(chat.outcomes().await, outcomes);
    chat.send(&site.fetch("/hang")).await;
    eventually("the fetch", async || site.visits.lock().pop().filter(|path| path == "/hang")).await;
    assert_eq!(chat.interrupt().await.unwrap().stop_reason(), StopReason::Interrupted);

    let command_timeout = Some(prost_types::Duration { seconds: 1, nanos: 0 });
    let limits = Some(Limits { command_timeout, ..Default::default() });
    stack.save_agent(Agent { limits, ..agent(Vec::new()) }).await;
    assert_says(&failure(&stack.chat("b"), &site.fetch("/hang")).await, &["over 1s"]);
    assert_eq!(stack.chat("b").outcomes().await, [ToolOutcome::Unknown]);
}

#[tokio::test]
async fn the_environments_allowed_hosts_apply_to_redirects_and_searches_too() {
    let ((site, stack), other) = (start().await, Site::start().await);
    let search_url = other.url("/search");
    stack.save_environment(Environment { search_url, ..site.environment() }).await;
    let redirect = site.fetch(&format!("/go?to={}", other.url("/page")));
    for task in [&other.fetch("/page"), &redirect, r#"!web_search {"query":"tea"}"#] {
        let refusal = failure(&stack.chat("limited"), task).await;
        assert_says(&refusal, &[&other.address.to_string(), "allowed hosts"]);
    }
    assert!(other.visits.lock().is_empty());
    let outcomes = [ToolOutcome::NotRun, ToolOutcome::Ran, ToolOutcome::NotRun];
    assert_eq!(stack.chat("limited").outcomes().await, outcomes);

    let network = Some(Network { mode: NetworkMode::Open.into(), ..Default::default() });
    stack.save_environment(Environment { network, ..site.environment() }).await;
    assert!(stack.chat("open").ask(&redirect).await.ends_with(TEXT));
    let by_name = other.fetch("/page").replace("127.0.0.1", "localhost");
    assert_eq!(stack.chat("open").ask(&by_name).await, TEXT);

    stack.save_environment(Environment { network: None, ..site.environment() }).await;
    assert_says(&failure(&stack.chat("none"), &site.fetch("/page")).await, &["does not exist"]);
}

#[tokio::test]
async fn a_search_gives_titles_addresses_and_snippets() {
    let (site, stack) = start().await;
    let found = stack.chat("a").ask(r#"!web_search {"query":"thé & format=html #1"}"#).await;
    assert_eq!(found, "thé & format=html #1\nhttps://a.test/\nIn one line\n\nen\nhttps://b.test/");

    stack
        .save_environment(Environment { search_url: site.url("/page"), ..site.environment() })
        .await;
    let refusal = failure(&stack.chat("b"), r#"!web_search {"query":"tea"}"#).await;
    assert_says(&refusal, &["search_url", "format=json"]);
}
