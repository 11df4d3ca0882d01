//! Which tools the model has, and how each call gets exactly one result.

use crate::testing::*;
use crate::tools::{BashCall, Invocation};
use crate::{CallEnd, CancelCall, Command, Rejection, SandboxFault, ToolOutput};

const SANDBOX_TOOLS: [&str; 7] = ["bash", "python", "read", "write", "edit", "glob", "grep"];

fn working() -> Scenario {
    let mut session = Scenario::new(agent_with(&SANDBOX_TOOLS));
    session.send("Work");
    session
}

/// A running turn whose only tool is `bash`, with these settings.
fn working_with_bash(settings: ToolOverride) -> Scenario {
    let bash = ToolOverride { name: "bash".into(), enabled: Some(true), ..settings };
    let toolset =
        Toolset { default_enabled: Some(false), overrides: vec![bash], ..Default::default() };
    let mut session = Scenario::new(Agent { toolset: Some(toolset), ..Default::default() });
    session.send("Work");
    session
}

fn read(path: &str) -> (&'static str, serde_json::Value) {
    ("read", json!({ "file_path": path }))
}

fn bash(command: &str) -> (&'static str, serde_json::Value) {
    ("bash", json!({ "command": command }))
}

#[test]
fn the_sandbox_tools_are_described_to_the_model() {
    assert_eq!(working().tool_definitions(), include_str!("tools.txt"));
}

#[test]
fn an_agent_with_no_toolset_has_no_tools_and_an_empty_toolset_has_the_defaults() {
    assert!(Scenario::new(Agent::default()).send("Hi").tool_names().is_empty());
    let agent = Agent { toolset: Some(Toolset::default()), ..Default::default() };
    assert_eq!(Scenario::new(agent).send("Hi").tool_names()[..7], SANDBOX_TOOLS);
}

#[test]
fn allowed_tools_narrow_the_list_for_one_turn() {
    let mut session = Scenario::new(agent_with(&SANDBOX_TOOLS));
    let options = TurnOptions { allowed_tools: vec!["g*".into()], ..Default::default() };
    assert_eq!(session.send_with("Look", options).tool_names(), ["glob", "grep"]);
    assert_eq!(session.reply("Seen.").send("Work").tool_names(), SANDBOX_TOOLS);
}

#[test]
fn a_result_goes_back_to_the_model_and_an_error_does_not_end_the_turn() {
    let mut session = working();
    session.call_bash("make").tool_fails("exit 2");
    assert_eq!(session.last_sent(2), [r#"agent calls bash {"command":"make"}"#, "error: exit 2"]);
    assert_eq!(session.call_statuses(), [CallStatus::Ran]);
    session.reply("It does not build.").assert_completed("It does not build.");
    assert_eq!(session.turn_result().tool_calls, 1);
}

#[test]
fn calls_run_in_order_and_only_neighbouring_reads_run_together() {
    let mut session = working();
    session.call_all([read("a"), read("b"), bash("make"), read("c")]);
    assert_eq!(session.running_tools(), ["read", "read"]);
    assert_eq!(session.tool_returns("a").running_tools(), ["read"]);
    assert_eq!(session.tool_returns("b").running_tools(), ["bash"]);
    assert_eq!(session.tool_returns("ok").running_tools(), ["read"]);
    assert!(!session.is_model_called());
}

#[test]
fn at_most_sixteen_calls_run_together() {
    assert_eq!(working().call_all(vec![read("a"); 17]).running_tools().len(), 16);
}

#[test]
fn a_call_to_an_unknown_tool_or_with_bad_arguments_is_not_run() {
    let mut session = working_with_bash(ToolOverride::default());
    session.call("deploy", json!({})).assert_tool_result(
        CallStatus::NotRun,
        r#"The tool "deploy" does not exist. Your tools are: [bash]."#,
    );
    session.call("bash", json!({})).assert_tool_result(
        CallStatus::NotRun,
        "Not run: invalid arguments: bash: missing field `command`; give a command to run, or a `job` to wait for.",
    );
    assert_eq!(session.count(Kind::SandboxRequested), 0);
}

#[test]
fn pinned_arguments_are_hidden_and_always_passed_and_a_cap_lowers_a_value() {
    let mut session = working_with_bash(ToolOverride {
        pinned_arguments_json: r#"{"restart":true}"#.into(),
        max_arguments: [("timeout_ms".into(), 5_000.0)].into(),
        ..Default::default()
    });
    assert!(!session.tool_definitions().contains(r#""restart":"#));
    session.call("bash", json!({ "command": "ls", "restart": false, "timeout_ms": 9_000 }));
    let command = Some("ls".into());
    let expected =
        BashCall { command, restart: Some(true), timeout_ms: Some(5_000), ..Default::default() };
    assert_eq!(session.tool_run().invocation, Invocation::Bash(expected));
}

#[test]
fn a_tool_that_ends_the_turn_does_so_only_when_it_succeeds() {
    let mut session = working_with_bash(ToolOverride { ends_turn: true, ..Default::default() });
    session.call_bash("make").tool_fails("exit 2");
    session.call_bash("make").tool_returns("built").assert_completed("built");
}

#[test]
fn cancelling_a_call_kills_it_and_the_turn_goes_on() {
    let mut session = working();
    let call_id = session.call_bash("sleep 99").tool_run().call_id;
    let cancel = Command::CancelCall(CancelCall { call_id });
    assert!(session.command(cancel.clone()).is_cancelled(Kind::ToolCallStarted));
    session.end_tool(CallEnd::Cancelled(ToolOutput::error("killed")));
    session.assert_tool_result(CallStatus::Cancelled, "killed");
    assert!(session.is_model_called());
    assert_eq!(session.rejection(cancel), Rejection::NoSuchOpenCall);
}

#[test]
fn an_interrupt_gives_every_open_call_a_result() {
    let mut session = working();
    session.call_all([bash("sleep 99"), bash("make")]).interrupt();
    session.end_tool(CallEnd::Cancelled(ToolOutput::error("killed")));
    assert_eq!(session.call_statuses(), [CallStatus::Cancelled, CallStatus::NotRun]);
    assert_eq!(session.tool_result().text, "Not run: the turn was interrupted.");
    session.assert_stopped(StopReason::Interrupted, "the turn was interrupted");
}

#[test]
fn a_turn_does_not_succeed_while_a_cancelled_command_may_be_running() {
    let mut session = working();
    let call_id = session.call_bash("sleep 99").tool_run().call_id;
    session.command(Command::CancelCall(CancelCall { call_id }));
    session.end_tool(CallEnd::CancelUnconfirmed).reply("Done.");
    session
        .assert_stopped(StopReason::CleanupUnconfirmed, "a cancelled command may still be running");
}

#[test]
fn after_a_crash_a_command_is_reattached_and_never_started_again() {
    let mut session = working();
    session.call_bash("make").assert_resumes_after_crash(Kind::ToolCallStarted);
    session.end_tool(CallEnd::Unknown).assert_tool_result(CallStatus::Unknown, UNKNOWN_RESULT);
    assert_eq!(session.count(Kind::ToolCallStarted), 1);
}

#[test]
fn a_call_that_never_reached_the_sandbox_starts_again_on_the_new_boot() {
    let mut session = working();
    let first = session.call_bash("make").tool_run();
    let second = session.end_tool_with_fault(CallEnd::Undelivered, SandboxFault::Reset).tool_run();
    assert_eq!(second.call_id, first.call_id);
    assert_ne!(second.boot_id, first.boot_id);
    assert_eq!(session.tool_returns("ok").reply("Done.").turn_result().tool_calls, 1);
}

#[test]
fn a_turn_gives_up_on_a_sandbox_that_keeps_stopping() {
    let mut session = working();
    session.call_bash("make");
    for _ in 0..4 {
        session.end_tool_with_fault(CallEnd::Undelivered, SandboxFault::Reset);
    }
    let error = "the sandbox keeps stopping; see the sandbox service's log";
    session.assert_stopped(StopReason::SandboxError, error);
}

#[test]
fn a_started_call_that_this_build_cannot_run_ends_as_unknown() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.send("Work").call_bash("make");
    session.restart_with_rewritten_log(|kind| {
        if let Kind::SessionCreated(created) = kind {
            created.agent = Some(agent_with(&["read"]));
        }
    });
    session.assert_tool_result(CallStatus::Unknown, UNKNOWN_RESULT);
    assert!(session.is_model_called());
}
