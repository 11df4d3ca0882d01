//! Code mode: Python cells that call tools, or outlast their call.

use crate::CallEnd;
use crate::testing::*;

const STILL_RUNNING: &str = r#"[The cell is still running. Call python with running_cell "wait" and a long wait_ms, or "stop" to end it.]"#;

fn agent(mode: CodeMode) -> Agent {
    let client_tools = vec![client_tool("lookup")];
    Agent { code_mode: mode.into(), client_tools, ..agent_with(&["python", "bash"]) }
}

fn running_cell(mode: CodeMode) -> Scenario {
    let mut session = Scenario::new(agent(mode));
    session.send("Work").call("python", json!({ "code": "work()" }));
    session
}

#[test]
fn a_nested_result_goes_to_the_cell_and_not_to_the_model() {
    let mut session = running_cell(CodeMode::On);
    let execution_id = session.tool_run().execution_id;
    let resumed =
        session.cell_calls("bash", json!({ "command": "ls" })).tool_returns("a").tool_run();
    assert_eq!(resumed.execution_id, execution_id);
    assert_eq!(resumed.cell.answer.unwrap().text, "a");
    session.tool_returns("1 file");
    assert_eq!(
        session.sent(),
        ["user: Work", r#"agent calls python {"code":"work()"}"#, "result: 1 file"]
    );
    assert_eq!(session.reply("Done.").turn_result().tool_calls, 2);
}

#[test]
fn a_cell_can_call_every_tool_but_python_unless_code_mode_is_off() {
    assert_eq!(running_cell(CodeMode::On).tool_run().cell.tools, ["bash", "lookup"]);
    let mut session = running_cell(CodeMode::Off);
    assert!(session.tool_run().cell.tools.is_empty());
    assert!(session.cell_calls("lookup", json!({})).tool_run().cell.answer.unwrap().is_error);
}

#[test]
fn in_code_only_mode_the_other_tools_are_listed_in_the_description_of_python() {
    let session = running_cell(CodeMode::Only);
    assert_eq!(session.tool_names(), ["python"]);
    let listed = "\n\ntools.lookup:  Arguments: {\"type\":\"object\",\"properties\":{}}\n";
    assert!(session.tool_definitions().contains(listed));
}

#[test]
fn a_cell_has_no_limit_and_yields_unless_its_timeout_comes_first() {
    let mut session = running_cell(CodeMode::On);
    let run = session.tool_run();
    assert_eq!((run.timeout, run.yield_at), (None, Some(session.now() + seconds(60))));
    session.tool_returns("ok").call("python", json!({ "code": "fast()", "timeout_ms": 6_000 }));
    assert_eq!(session.tool_run().yield_at, None);
}

#[test]
fn the_model_can_wait_for_a_cell_that_yielded() {
    let mut session = running_cell(CodeMode::On);
    let execution_id = session.tool_run().execution_id;
    session
        .cell_yields("10%")
        .assert_tool_result(CallStatus::Ran, &format!("10%\n{STILL_RUNNING}"));
    let wait = session.call("python", json!({ "running_cell": "wait" })).tool_run();
    assert_eq!((wait.execution_id, wait.shown.stdout), (execution_id, 3));
    session.tool_returns("100%").reply("Done.").assert_completed("Done.");
}

#[test]
fn the_model_can_stop_a_cell_that_yielded() {
    let mut session = running_cell(CodeMode::On);
    session.cell_yields("10%").call("python", json!({ "running_cell": "stop" }));
    assert!(session.is_cancelled(Kind::ToolCallStarted));
}

#[test]
fn only_one_cell_runs_at_a_time() {
    let mut session = running_cell(CodeMode::On);
    session.cell_yields("10%").call("python", json!({ "code": "other()" }));
    session.assert_tool_result(CallStatus::NotRun, &format!("Not run. {STILL_RUNNING}"));
}

#[test]
fn waiting_for_a_cell_that_has_ended_is_refused() {
    let mut session = running_cell(CodeMode::On);
    session.tool_returns("ok").call("python", json!({ "running_cell": "wait" }));
    session.assert_tool_result(CallStatus::NotRun, "No cell is running. Pass `code` to run one.");
}

#[test]
fn a_cell_is_killed_when_its_turn_ends() {
    let ended = |confirmed| {
        let mut session = running_cell(CodeMode::On);
        session.cell_yields("10%").reply("Done.").assert_resumes_after_crash(Kind::CellStopping);
        session.cell_stops(confirmed);
        session
    };
    ended(true).assert_completed("Done.");
    ended(false)
        .assert_stopped(StopReason::CleanupUnconfirmed, "a Python cell may still be running");
}

#[test]
fn a_cell_that_waits_for_the_client_survives_a_crash() {
    let mut session = running_cell(CodeMode::On);
    session.cell_calls("lookup", json!({})).crash().submit("found");
    session.assert_resumes_after_crash(Kind::CellResumed);
    assert!(session.tool_run().cell.has_begun);
}

#[test]
fn a_cell_that_has_begun_is_never_started_again() {
    let mut session = running_cell(CodeMode::On);
    session.cell_calls("lookup", json!({})).submit("found").end_tool(CallEnd::Undelivered);
    session.assert_tool_result(CallStatus::Unknown, UNKNOWN_RESULT);
}

#[test]
fn parking_ends_a_waiting_cell() {
    let mut session = running_cell(CodeMode::On);
    session.cell_calls("lookup", json!({})).park();
    assert_eq!(session.call_statuses(), [CallStatus::Unknown, CallStatus::Cancelled]);
    assert!(session.tool_result().text.starts_with(
        "The cell was ended part-way, while it waited for a tool, because its sandbox stopped. \
         It was not run again.\n\n[Your sandbox was reset"
    ));
}
