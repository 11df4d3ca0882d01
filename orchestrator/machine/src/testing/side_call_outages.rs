//! How the features' side calls ride out a provider's outage.

use berth_api::v1::ModelFailure::Transient;

use super::*;
use crate::Command;

const MINUTE: Duration = Duration::from_secs(60);

fn named(name: &str) -> ModelSettings {
    ModelSettings { name: name.into(), ..Default::default() }
}

fn with_fallback() -> Agent {
    Agent { fallback_models: vec![named("other/b")], ..Default::default() }
}

fn limited_for_a_minute() -> EffectResult {
    let (failure, error) = (Transient.into(), "no.".into());
    let retry_after = proto_seconds(60);
    EffectResult::ModelFailed(ModelCallFailed { failure, error, retry_after, ..Default::default() })
}

/// A session that is making a summary.
fn summarising(agent: Agent) -> Scenario {
    let mut session = Scenario::new(agent);
    session.turn("Tell a story", &"x".repeat(4_000));
    session.command(Command::Compact(CompactionRequested::default()));
    session
}

fn summary_model(session: &Scenario) -> String {
    assert!(session.is_pending(Kind::SideCallStarted));
    session.last(Kind::SideCallStarted).model.unwrap().name
}

#[test]
fn a_side_call_is_retried_for_fifteen_minutes_too() {
    let mut session = summarising(Agent::default());
    let start = session.now();
    while let Some(due) = session.fail_side_call(Transient, "no.").crash().state().wake_at() {
        assert!(session.state().summary().model_wait.is_some());
        session.wait(due.since(session.now()));
    }
    assert!((15 * MINUTE..16 * MINUTE).contains(&session.now().since(start)));
    assert!(session.last(Kind::ContextCompacted).error.contains("gave up"));
}

#[test]
fn a_side_call_falls_back_unless_it_has_a_model_of_its_own() {
    let mut session = summarising(with_fallback());
    session.finish(Kind::SideCallStarted, limited_for_a_minute());
    assert_eq!(summary_model(&session), "other/b");

    let compaction = Some(Compaction { model: Some(named("test/small")), ..Default::default() });
    let mut session = summarising(Agent { compaction, ..with_fallback() });
    session.finish(Kind::SideCallStarted, limited_for_a_minute()).wait(MINUTE);
    assert_eq!(summary_model(&session), "test/small");
}

#[test]
fn an_interrupt_ends_a_turn_whose_grader_waits() {
    let outcome = Some(OutcomeCriteria { rubric: "It is tidy.".into(), ..Default::default() });
    let mut session = Scenario::new(Agent::default());
    session.send_with("Fix it", TurnOptions { outcome, ..Default::default() }).reply("Done.");
    session.fail_side_call(Transient, "no.").interrupt();
    assert_eq!(session.turn_result().stop_reason(), StopReason::Interrupted);
    assert_eq!(session.state().wake_at(), None);
}

#[test]
fn a_summary_does_not_fall_back_to_a_model_that_could_read_only_part_of_it() {
    let small = ModelSettings { context_window: Some(1_000), ..named("other/b") };
    let mut session = summarising(Agent { fallback_models: vec![small], ..Default::default() });
    session.finish(Kind::SideCallStarted, limited_for_a_minute()).wait(MINUTE);
    assert_eq!(summary_model(&session), DEFAULT_MODEL);
}

#[test]
fn a_grader_that_began_on_a_fallback_can_use_the_turns_own_model() {
    let outcome = Some(OutcomeCriteria { rubric: "It is tidy.".into(), ..Default::default() });
    let mut session = Scenario::new(with_fallback());
    session.send_with("Fix it", TurnOptions { outcome, ..Default::default() });
    session.finish(Kind::ModelCallStarted, limited_for_a_minute()).reply("Done.");
    assert_eq!(summary_model(&session), "other/b");
    session.finish(Kind::SideCallStarted, limited_for_a_minute());
    assert_eq!(summary_model(&session), DEFAULT_MODEL);
}
