//! Arguments are obeyed or refused, never dropped.

use crate::built_in_tools;
use crate::testing::*;

#[test]
fn every_built_in_tool_refuses_an_unknown_argument_and_lists_its_own() {
    for tool in built_in_tools() {
        let refusal = tool.arguments(r#"{"cwd": "/tmp"}"#).unwrap_err().to_string();
        assert!(refusal.starts_with(r#"there is no argument "cwd""#), "{}: {refusal}", tool.name());
    }
}

#[test]
fn a_call_with_an_unknown_argument_does_not_run() {
    let mut session = Scenario::new(agent_with(&["bash"]));
    session.send("Tidy").call("bash", json!({ "command": "rm *.log", "cwd": "scratch" }));
    assert_eq!(session.call_statuses(), [CallStatus::NotRun]);
    assert_eq!(session.count(Kind::SandboxRequested), 0);
}

#[test]
fn a_quoted_value_is_converted_before_the_cap_and_the_policy_see_it() {
    let mut agent = agent_with(&["bash"]);
    agent.toolset.as_mut().unwrap().overrides[0].max_arguments =
        [("timeout_ms".into(), 9e3)].into();
    let rule = PolicyRule {
        argument: "restart".into(),
        pattern: "^true$".into(),
        action: PolicyAction::Deny.into(),
        ..Default::default()
    };
    agent.policies =
        [("default".into(), Policy { rules: vec![rule], ..Default::default() })].into();
    let mut session = Scenario::new(agent);
    session.send("Go").call("bash", json!({ "restart": " True" }));
    assert_eq!(session.call_statuses(), [CallStatus::PolicyViolation]);
    session.call("bash", json!({ "command": "ls", "timeout_ms": "5000" }));
    assert_eq!(session.tool_run().invocation.timeout(), Some(seconds(5)));
}

#[test]
fn a_client_gets_converted_values_and_the_arguments_that_its_schema_does_not_list() {
    let input_schema_json = r#"{"type":"object","properties":{"n":{"type":"integer"}}}"#.into();
    let client_tools = vec![ClientTool { input_schema_json, ..client_tool("find") }];
    let mut session = Scenario::new(Agent { client_tools, ..Default::default() });
    session.send("Go").call("find", json!({ "n": "7", "extra": "8" }));
    assert_eq!(session.last(Kind::ToolCallDeferred).arguments_json, r#"{"n":7,"extra":"8"}"#);
}

#[test]
fn a_wait_with_a_quoted_value_still_waits_for_the_running_cell() {
    let mut session = Scenario::new(agent_with(&["python"]));
    session.send("Go").call("python", json!({ "code": "work()" }));
    let execution_id = session.tool_run().execution_id;
    session.cell_yields("").call("python", json!({ "running_cell": "Wait", "timeout_ms": "900" }));
    assert_eq!(session.tool_run().execution_id, execution_id);
}
