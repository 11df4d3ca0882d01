//! Users' hook services: those that decide fail closed and are asked once, and those that observe
//! never hold up a turn.

use super::{Work, WorkResult};
use crate::testing::*;

fn hook(name: &str, point: HookPoint) -> Hook {
    Hook { name: name.into(), points: vec![point.into()], ..Default::default() }
}

fn with_hooks(hooks: Vec<Hook>) -> Scenario {
    Scenario::new(Agent { hooks, ..agent_with(&["bash", "read"]) })
}

/// A session with one hook, which has been sent the message `Work`.
fn working(point: HookPoint) -> Scenario {
    let mut session = with_hooks(vec![hook("audit", point)]);
    session.send("Work");
    session
}

fn decision(decision: Decision, reason: &str) -> WorkResult {
    let answer =
        HookAnswered { decision: decision.into(), reason: reason.into(), ..Default::default() };
    WorkResult(answer)
}

fn allow() -> WorkResult {
    decision(Decision::Allow, "")
}

fn deny(reason: &str) -> WorkResult {
    decision(Decision::Deny, reason)
}

fn replace(text: &str) -> WorkResult {
    WorkResult(HookAnswered {
        decision: Decision::Allow.into(),
        replacement: Some(text.into()),
        ..Default::default()
    })
}

fn time_out() -> WorkResult {
    WorkResult(HookAnswered { error: "timed out".into(), ..Default::default() })
}

fn question(session: &Scenario) -> DecideRequest {
    let Work::Decide { request, .. } = session.work(Kind::HookCalled) else { panic!() };
    *request
}

fn observed(session: &Scenario) -> Kind {
    let Work::Observe { request, .. } = session.work(Kind::HookCalled) else { panic!() };
    request.event.unwrap().kind.unwrap()
}

#[test]
fn input_hooks_are_asked_in_order_and_each_sees_the_rewrite_before_it() {
    let mut session = with_hooks(vec![hook("a", HookPoint::Input), hook("b", HookPoint::Input)]);
    assert_eq!(question(session.send("One")).text, "One");
    assert_eq!(question(session.finish(Kind::HookCalled, replace("Two"))).text, "Two");
    assert_eq!(session.finish(Kind::HookCalled, allow()).sent(), ["user: Two"]);
    assert_eq!(session.last(Kind::MessageReceived).content, [text("One")]);
}

#[test]
fn a_message_is_dropped_unless_its_hook_allows_it() {
    for (answer, detail) in [
        (deny("Off topic."), "Off topic."),
        (decision(Decision::Ask, "Unsure."), "Unsure."),
        (decision(Decision::Unspecified, ""), r#"the hook "audit" did not allow it"#),
        (time_out(), r#"the hook "audit" gave no answer: timed out"#),
    ] {
        let mut session = working(HookPoint::Input);
        assert_eq!(
            session.finish(Kind::HookCalled, answer).last(Kind::MessageDropped).detail,
            detail
        );
        assert_eq!(session.count(Kind::TurnStarted), 0);
    }
}

#[test]
fn a_call_that_a_hook_denies_is_not_run_and_the_model_gets_the_reason() {
    let mut session = working(HookPoint::BeforeTool);
    session.call_bash("rm -r .").finish(Kind::HookCalled, deny("Too broad."));
    session
        .assert_tool_result(CallStatus::PolicyViolation, "Not run (POLICY_VIOLATION): Too broad.");
    assert_eq!(session.count(Kind::ToolCallStarted), 0);
}

#[test]
fn rewritten_arguments_are_what_runs_and_are_checked_again() {
    let mut session = working(HookPoint::BeforeTool);
    session.call_bash("rm -r .").finish(Kind::HookCalled, replace(r#"{"command":"ls"}"#));
    let ls = bash_invocation("ls");
    assert_eq!(session.tool_run().invocation, ls);
    session.tool_returns("a").call_bash("make").finish(Kind::HookCalled, replace("{}"));
    assert_eq!(session.call_statuses(), [CallStatus::Ran, CallStatus::NotRun]);
}

#[test]
fn a_hook_can_pass_a_call_to_a_person() {
    let mut session = working(HookPoint::BeforeTool);
    session
        .call_bash("git push")
        .finish(Kind::HookCalled, decision(Decision::Ask, "It publishes."));
    assert_eq!(session.approvals()[0].reason, "It publishes.");
    assert_eq!(session.approve().running_tools(), ["bash"]);
}

#[test]
fn a_tool_hook_hears_only_of_the_tools_that_it_names() {
    let mut session =
        with_hooks(vec![Hook { tool: "r*".into(), ..hook("a", HookPoint::BeforeTool) }]);
    session
        .send("Work")
        .call_bash("ls")
        .tool_returns("a")
        .call("read", json!({ "file_path": "a" }));
    assert_eq!(question(&session).tool_call.unwrap().name, "read");
}

#[test]
fn nobody_sees_a_result_until_its_hook_has_passed_or_replaced_it() {
    let mut session = working(HookPoint::AfterTool);
    assert!(!session.call_bash("env").tool_run().is_live);
    assert_eq!(question(session.tool_returns("private")).tool_result.unwrap().text, "private");
    assert_eq!(session.finish(Kind::HookCalled, replace("clean")).last_sent(1), ["result: clean"]);
    assert!(!session.can_clients_read("private"));
}

#[test]
fn a_result_that_a_hook_denies_is_withheld() {
    let mut session = working(HookPoint::AfterTool);
    session.call_bash("env").tool_returns("private").finish(Kind::HookCalled, deny("No."));
    let withheld = "The call ran, but its result is withheld (POLICY_VIOLATION): No.";
    session.assert_tool_result(CallStatus::PolicyViolation, withheld);
}

#[test]
fn a_completion_hook_sends_the_model_back_three_times_and_then_fails_the_turn() {
    let mut session = working(HookPoint::Completion);
    for _ in 0..4 {
        session.reply("Done.").finish(Kind::HookCalled, deny("No tests."));
    }
    assert_eq!(session.notices("completion"), ["[The work is not accepted yet: No tests.]"; 3]);
    session.assert_stopped(StopReason::PolicyViolation, "No tests.");
}

#[test]
fn a_completion_hook_that_does_not_answer_fails_the_turn_at_once() {
    let mut session = working(HookPoint::Completion);
    session.reply("Done.").finish(Kind::HookCalled, time_out());
    let error = r#"the hook "audit" gave no answer: timed out"#;
    session.assert_stopped(StopReason::PolicyViolation, error);
}

#[test]
fn clients_see_an_answer_only_as_its_output_hook_leaves_it() {
    let mut session = working(HookPoint::Output);
    session
        .reply("The first draft")
        .finish(Kind::HookCalled, replace("Final"))
        .assert_completed("Final");
    session.send("Again").reply("The second draft");
    session.finish(Kind::HookCalled, deny("The second draft is rude."));
    session.assert_stopped(StopReason::PolicyViolation, "[the answer] is rude.");
    assert!(!session.can_clients_read("draft"));
}

#[test]
fn observers_hear_of_one_event_at_a_time_and_hold_no_turn_up() {
    let mut session =
        with_hooks(vec![hook("a", HookPoint::ModelCall), hook("b", HookPoint::TurnEnded)]);
    session.turn("Hi", "Hello.");
    assert_eq!(session.effects(Kind::HookCalled).len(), 1);
    assert!(matches!(observed(&session), Kind::ModelCallFinished(_)));
    assert!(matches!(observed(session.finish(Kind::HookCalled, time_out())), Kind::TurnEnded(_)));
    assert!(!session.finish(Kind::HookCalled, allow()).state().is_busy());
}

#[test]
fn after_a_crash_an_open_question_is_repeated_and_a_logged_answer_is_not_asked_for_again() {
    let mut session = working(HookPoint::BeforeTool);
    session.pause_sandbox().call_bash("make").assert_resumes_after_crash(Kind::HookCalled);
    session.finish(Kind::HookCalled, allow()).crash().resume_sandbox();
    assert_eq!(session.running_tools(), ["bash"]);
    assert_eq!(session.count(Kind::HookCalled), 1);
}

#[test]
fn an_observer_still_hears_of_an_event_after_a_rewind_but_not_again_from_a_fork() {
    let mut session = working(HookPoint::TurnEnded);
    assert!(!session.reply("Done.").fork().state().is_busy());
    assert!(!session.fork_at(1).state().is_busy());
    assert!(matches!(observed(session.rewind(0)), Kind::TurnEnded(_)));
}

#[test]
fn a_fork_does_not_reuse_the_decision_on_a_message_that_its_source_had_queued() {
    let mut session = working(HookPoint::Input);
    session.finish(Kind::HookCalled, allow()).send("Next").finish(Kind::HookCalled, allow());
    assert_eq!(question(session.reply("Done.").fork_at(1).send("Next")).text, "Next");
}
