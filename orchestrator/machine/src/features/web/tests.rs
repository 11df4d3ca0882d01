//! `web_fetch` and `web_search`: read-only tools that the orchestrator runs itself.

use berth_api::sandbox::v1::{Network, NetworkMode};

use super::{WebCall, Work};
use crate::testing::*;

const SEARCH_URL: &str = "https://search.invalid";

fn working(mode: NetworkMode, search_url: &str) -> Scenario {
    let network = Some(Network { mode: mode.into(), ..Default::default() });
    let mut session = Scenario::create(SessionCreated {
        agent: Some(agent_with(&["web_fetch", "web_search"])),
        environment: Some(Environment {
            network,
            search_url: search_url.into(),
            ..Default::default()
        }),
        ..Default::default()
    });
    session.send("Research");
    session
}

fn online() -> Scenario {
    working(NetworkMode::Open, SEARCH_URL)
}

fn running_call(session: &Scenario) -> WebCall {
    session.work::<Work>(Kind::ToolCallStarted).call
}

#[test]
fn fetching_needs_a_network_and_searching_also_needs_a_search_url() {
    assert!(working(NetworkMode::Unspecified, SEARCH_URL).tool_names().is_empty());
    assert_eq!(working(NetworkMode::Limited, "").tool_names(), ["web_fetch"]);
    assert_eq!(online().tool_definitions(), include_str!("tests/tools.txt"));
}

#[test]
fn calls_run_together_and_need_no_sandbox() {
    let mut session = online();
    session
        .call_all([("web_search", json!({ "query": "q" })), ("web_fetch", json!({ "url": "u" }))]);
    assert_eq!(session.running_tools(), ["web_search", "web_fetch"]);
    assert_eq!(running_call(&session), WebCall::Search { query: "q".into() });
    assert_eq!(running_call(session.tool_returns("hits")), WebCall::Fetch { url: "u".into() });
    assert_eq!(session.tool_returns("page").last_sent(2), ["result: hits", "result: page"]);
    assert_eq!(session.count(Kind::SandboxRequested), 0);
}

#[test]
fn a_call_is_made_again_after_a_crash() {
    let mut session = online();
    session
        .call("web_fetch", json!({ "url": "u" }))
        .assert_resumes_after_crash(Kind::ToolCallStarted);
    session.tool_returns("page").assert_tool_result(CallStatus::Ran, "page");
}

#[test]
fn a_call_without_its_argument_is_not_run() {
    online().call("web_fetch", json!({})).assert_tool_result(
        CallStatus::NotRun,
        "Not run: invalid arguments: web_fetch: missing field `url`.",
    );
}
