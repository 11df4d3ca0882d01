//! A session's policy profile allows or denies each tool call, or asks a person first.

use PolicyAction::{Allow, Ask, Deny};

use super::check_profile;
use crate::testing::*;
use crate::{Command, Rejection, ResolveApproval};

fn rule(pattern: &str, action: PolicyAction) -> PolicyRule {
    PolicyRule { pattern: pattern.into(), action: action.into(), ..Default::default() }
}

fn policy(default_action: PolicyAction, rules: Vec<PolicyRule>) -> Policy {
    Policy { default_action: default_action.into(), rules }
}

fn agent(profile: &str, policy: Policy) -> Agent {
    Agent {
        policies: [(profile.into(), policy)].into(),
        ..agent_with(&["bash", "python", "write"])
    }
}

fn working(default_action: PolicyAction, rules: Vec<PolicyRule>) -> Scenario {
    let mut session = Scenario::new(agent("default", policy(default_action, rules)));
    session.send("Work");
    session
}

fn asking() -> Scenario {
    let mut session = working(Ask, Vec::new());
    session.call_bash("git push");
    session
}

/// What became of the call that the model has just made.
fn action(session: &Scenario) -> PolicyAction {
    if !session.approvals().is_empty() {
        return Ask;
    }
    if !session.running_tools().is_empty() {
        return Allow;
    }
    assert_eq!(session.call_statuses().pop(), Some(CallStatus::PolicyViolation));
    Deny
}

#[test]
fn a_denied_call_is_not_run_and_the_model_gets_the_reason() {
    let mut session =
        working(Deny, vec![PolicyRule { reason: "It deletes.".into(), ..rule("rm", Deny) }]);
    assert_eq!(
        session.call_bash("rm a").last_sent(1),
        ["error: Not run (POLICY_VIOLATION): It deletes."]
    );
    session.call_bash("ls").assert_tool_result(
        CallStatus::PolicyViolation,
        r#"Not run (POLICY_VIOLATION): the policy "default" forbids this call to bash"#,
    );
    assert_eq!(session.count(Kind::SandboxRequested), 0);
}

#[test]
fn the_strictest_matching_rule_wins_and_the_default_applies_when_none_matches() {
    let rules = || vec![rule("push", Ask), rule("force", Deny), rule("git", Allow)];
    for (command, expected) in
        [("git log", Allow), ("git push", Ask), ("git push --force", Deny), ("ls", Deny)]
    {
        assert_eq!(action(working(Deny, rules()).call_bash(command)), expected, "{command}");
    }
}

#[test]
fn a_rule_covers_only_the_tools_and_the_argument_that_it_names() {
    let env =
        PolicyRule { tool: "wr*".into(), argument: "file_path".into(), ..rule(r"\.env", Deny) };
    for (tool, arguments, expected) in [
        ("write", json!({ "file_path": ".env", "content": "" }), Deny),
        ("write", json!({ "file_path": "notes", "content": ".env" }), Allow),
        ("bash", json!({ "command": "cat .env" }), Allow),
    ] {
        assert_eq!(action(working(Allow, vec![env.clone()]).call(tool, arguments)), expected);
    }
}

#[test]
fn one_allowed_value_does_not_allow_the_others() {
    let arguments = json!({ "file_path": ".env", "content": "ls" });
    assert_eq!(action(working(Deny, vec![rule("^ls$", Allow)]).call("write", arguments)), Deny);
}

#[test]
fn a_pattern_that_cannot_be_read_lets_nothing_through() {
    assert_eq!(action(working(Allow, vec![rule("(", Deny)]).call_bash("ls")), Deny);
    assert_eq!(action(working(Deny, vec![rule("(", Allow)]).call_bash("ls")), Deny);
}

#[test]
fn a_call_waits_for_approval_even_across_a_crash() {
    let mut session = asking();
    assert_eq!(session.crash().status(), SessionState::Waiting);
    let asked = session.approvals().remove(0);
    assert_eq!(asked.arguments_json, r#"{"command":"git push"}"#);
    assert_eq!(asked.reason, r#"the policy "default" asks before this call to bash"#);
    assert_eq!(action(session.approve().crash()), Allow);
}

#[test]
fn an_approval_is_for_one_call() {
    let mut session = asking();
    let call_id = session.approvals().remove(0).call_id;
    assert_eq!(action(session.approve().tool_returns("ok").call_bash("git push")), Ask);
    let again = ResolveApproval { call_id, approve: true, ..Default::default() };
    assert_eq!(session.rejection(Command::ResolveApproval(again)), Rejection::NoSuchOpenCall);
}

#[test]
fn a_call_that_a_person_refuses_or_interrupts_is_not_run() {
    asking().refuse("Not yet.").assert_tool_result(
        CallStatus::PolicyViolation,
        "Not run (POLICY_VIOLATION): the user refused this call. Not yet.",
    );
    asking()
        .interrupt()
        .assert_tool_result(CallStatus::NotRun, "Not run: the turn was interrupted.");
}

#[test]
fn a_call_from_a_cell_is_judged_like_any_other() {
    let mut session = working(Allow, vec![rule("rm", Deny)]);
    session
        .call("python", json!({ "code": "work()" }))
        .cell_calls("bash", json!({ "command": "rm a" }));
    assert_eq!(session.call_statuses(), [CallStatus::PolicyViolation]);
    assert!(session.tool_run().cell.answer.unwrap().is_error);
}

#[test]
fn a_session_keeps_the_profile_that_it_chose_after_a_fork_or_rewind() {
    let mut agent = agent("careful", policy(Ask, Vec::new()));
    agent.policies.insert("default".into(), Policy::default());
    let created =
        SessionCreated { agent: Some(agent), policy: "careful".into(), ..Default::default() };
    let mut session = Scenario::create(created);
    assert_eq!(action(session.turn("Hi", "Hello.").fork().send("Work").call_bash("ls")), Ask);
    assert_eq!(action(session.rewind(0).send("Work").call_bash("ls")), Ask);
}

#[test]
fn without_a_default_profile_a_session_must_name_one_or_may_call_no_tool() {
    let agent = Agent { agent_id: "a".into(), ..agent("open", Policy::default()) };
    assert!(check_profile(&agent, "open").is_ok());
    let problem = r#"the agent "a" has no profile "default"; name one of ["open"]"#;
    assert_eq!(check_profile(&agent, "").unwrap_err().to_string(), problem);
    assert_eq!(action(Scenario::new(agent).send("Work").call_bash("ls")), Deny);
}

#[test]
fn a_rule_on_a_command_also_covers_its_workdir() {
    let on_command =
        |pattern, action| PolicyRule { argument: "command".into(), ..rule(pattern, action) };
    let call = json!({ "command": "cat key", "workdir": "secrets" });
    for (default, rule) in
        [(Deny, on_command(r"^cat \w+$", Allow)), (Allow, on_command("secrets", Deny))]
    {
        assert_eq!(action(working(default, vec![rule.clone()]).call("bash", call.clone())), Deny);
        assert_eq!(action(working(default, vec![rule]).call_bash("cat key")), Allow);
    }
}
