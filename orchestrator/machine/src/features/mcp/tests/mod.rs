//! The tools of MCP servers: listed once for each session, and called like any other tool.

mod input;
mod offer;

use berth_api::v1::mcp_server::Transport;

use super::{McpCall, Operation, Work, WorkResult};
use crate::testing::*;
use crate::{CallEnd, Command, SandboxFault, UpdateSession};

fn with_server(transport: Transport) -> Scenario {
    let server = McpServer { name: "crm".into(), transport: Some(transport), ..Default::default() };
    Scenario::new(Agent { mcp_servers: vec![server], ..Default::default() })
}

/// A turn that waits for the tools of an HTTP server.
fn listing() -> Scenario {
    let mut session = with_server(Transport::Url("http://crm.invalid".into()));
    session.send("Work");
    session
}

fn listed() -> Scenario {
    let mut session = listing();
    session.finish(Kind::McpListingStarted, tools());
    session
}

fn tool(name: &str, read_only: bool) -> McpTool {
    let input_schema_json = r#"{"type":"object","required":["id"]}"#.into();
    let definition = ToolDefinition { name: name.into(), input_schema_json, ..Default::default() };
    McpTool { definition: Some(definition), read_only, ..Default::default() }
}

fn tools() -> WorkResult {
    let tools = vec![tool("orders.find", true), tool("update", false)];
    WorkResult::Listed(McpListingFinished { tools, ..Default::default() })
}

fn running_call(session: &Scenario) -> McpCall {
    let Work::Call(call) = session.work(Kind::ToolCallStarted) else { panic!() };
    *call
}

#[test]
fn the_first_model_call_waits_for_the_listing_even_across_a_crash() {
    let mut session = listing();
    assert!(!session.assert_resumes_after_crash(Kind::McpListingStarted).is_model_called());
    session.finish(Kind::McpListingStarted, tools());
    assert_eq!(session.tool_names(), ["crm__orders_find", "crm__update"]);
}

#[test]
fn the_list_is_kept_in_later_turns_and_after_a_fork_or_rewind() {
    let mut session = listed();
    session.reply("Done.").turn("Again", "Done.");
    assert_eq!(session.fork().send("Other").tool_names().len(), 2);
    assert_eq!(session.rewind(0).send("Other").tool_names().len(), 2);
    assert_eq!(session.count(Kind::McpListingStarted), 1);
}

#[test]
fn an_update_has_only_a_changed_server_listed_again() {
    let mut session = listed();
    let mut agent = session.reply("Done.").last(Kind::SessionCreated).agent.unwrap();
    let update = |agent: &Agent| {
        let update = UpdateSession { agent: Some(agent.clone()), ..Default::default() };
        Command::Update(Box::new(update))
    };
    agent.client_tools.push(client_tool("lookup"));
    session.command(update(&agent)).turn("Again", "Done.");
    assert_eq!(session.count(Kind::McpListingStarted), 1);
    agent.mcp_servers[0].transport = Some(Transport::Url("http://other.invalid".into()));
    assert!(session.command(update(&agent)).send("More").is_pending(Kind::McpListingStarted));
}

#[test]
fn after_a_failed_listing_the_turn_goes_on_and_the_next_one_asks_again() {
    let mut session = listing();
    session.finish(Kind::McpListingStarted, WorkResult::NotListed { error: "refused".into() });
    assert_eq!(
        session.sent(),
        ["user: Work", r#"berth: [The tools of "crm" are unavailable in this turn: refused]"#]
    );
    assert!(session.tool_names().is_empty());
    assert!(session.reply("I cannot.").send("Again").is_pending(Kind::McpListingStarted));
}

#[test]
fn a_call_goes_to_the_server_under_its_own_name_and_needs_no_sandbox() {
    let mut session = listed();
    let call = running_call(session.call("crm__orders_find", json!({ "id": 7 })));
    let operation = Operation::CallTool { name: "orders.find".into(), uses_headers: false };
    assert_eq!((call.operation, &*call.arguments_json), (operation, r#"{"id":7}"#));
    assert_eq!(session.tool_returns("Shipped.").last_sent(1), ["result: Shipped."]);
    assert_eq!(session.count(Kind::SandboxRequested), 0);
}

#[test]
fn arguments_are_checked_against_the_servers_schema() {
    assert_eq!(listed().call("crm__update", json!({})).call_statuses(), [CallStatus::NotRun]);
}

#[test]
fn only_read_only_tools_run_together() {
    let running = |tool| listed().call_all(vec![(tool, json!({ "id": 7 })); 2]).running_tools();
    assert_eq!(running("crm__orders_find").len(), 2);
    assert_eq!(running("crm__update").len(), 1);
}

#[test]
fn a_write_that_a_crash_cut_short_is_not_started_again() {
    let mut session = listed();
    session
        .call("crm__update", json!({ "id": 7 }))
        .assert_resumes_after_crash(Kind::ToolCallStarted);
    assert!(!running_call(&session).read_only);
    session.end_tool(CallEnd::Unknown).assert_tool_result(CallStatus::Unknown, UNKNOWN_RESULT);
    assert_eq!(session.count(Kind::ToolCallStarted), 1);
}

#[test]
fn a_stdio_server_runs_in_the_sandbox() {
    let mut session = with_server(Transport::Command("crm".into()));
    let boot_id = session.send("Work").last(Kind::SandboxReady).boot_id;
    session.finish(Kind::McpListingStarted, tools()).call("crm__update", json!({ "id": 7 }));
    assert_eq!(running_call(&session).boot.unwrap().id, boot_id);
}

#[test]
fn the_turn_fails_if_the_sandbox_of_a_stdio_server_cannot_start() {
    let mut session = with_server(Transport::Command("crm".into()));
    session
        .pause_sandbox()
        .send("Work")
        .fail_to_start_sandbox(SandboxFault::Broken("no image".into()));
    session.assert_stopped(StopReason::SandboxError, "no image");
}
