//! How failed model calls are retried, and when a fallback model takes over.

use berth_api::v1::ModelFailure::{BadReply, Permanent, Queued, Transient, Unreachable};

use crate::testing::*;
use crate::{Command, EffectResult, Time};

const MINUTE: Duration = Duration::from_secs(60);

fn asking(agent: Agent) -> Scenario {
    let mut session = Scenario::new(agent);
    session.send("Hi");
    session
}

fn with_retries(count: i32) -> Agent {
    let limits = Limits { max_model_retries: Some(count), ..Default::default() };
    Agent { limits: Some(limits), ..Default::default() }
}

fn named(name: &str) -> ModelSettings {
    ModelSettings { name: name.into(), ..Default::default() }
}

fn with_fallbacks(names: &[&str]) -> Agent {
    Agent {
        fallback_models: names.iter().map(|name| named(name)).collect(),
        client_tools: vec![client_tool("fetch")],
        ..Default::default()
    }
}

fn failure(kind: ModelFailure) -> ModelCallFailed {
    ModelCallFailed { failure: kind.into(), error: "no.".into(), ..Default::default() }
}

fn limited(wait_seconds: u64) -> ModelCallFailed {
    ModelCallFailed { retry_after: proto_seconds(wait_seconds), ..failure(Transient) }
}

fn model_called(session: &Scenario) -> &str {
    assert!(session.is_model_called());
    &session.prompt().settings.name
}

/// Fails the call in flight, restarts if the next has to wait, and returns how long that was.
fn fail_and_wait(session: &mut Scenario, failed: ModelCallFailed) -> Duration {
    let Some(due) = session.fail_model_with(failed).state().wake_at() else {
        return Duration::ZERO;
    };
    let wait = due.since(session.now());
    session.crash().wait(wait);
    wait
}

/// Fails every call until the turn ends, and returns the waits between them.
fn fail_all(session: &mut Scenario, failed: ModelCallFailed) -> Vec<Duration> {
    let mut waits = Vec::new();
    while session.is_turn_running() {
        waits.push(fail_and_wait(session, failed.clone()));
        assert!(waits.len() < 300, "the turn never ends");
    }
    waits
}

#[test]
fn an_outage_is_retried_for_fifteen_minutes_across_restarts() {
    let mut session = asking(Agent::default());
    let waits = fail_all(&mut session, failure(Transient));
    let millis = [500, 1_000, 2_000, 4_000, 8_000, 16_000, 30_000, 30_000];
    assert_eq!(waits[..8], millis.map(Duration::from_millis));
    assert!((15 * MINUTE..16 * MINUTE).contains(&waits.iter().sum()));
    session.assert_stopped(StopReason::ModelError, "no. Berth gave up after 15 minutes.");
}

#[test]
fn each_step_has_its_own_fifteen_minutes() {
    let mut session = asking(with_fallbacks(&[]));
    for _ in 0..3 {
        fail_and_wait(&mut session, limited(600));
        session.call("fetch", json!({})).submit("ok");
    }
    session.reply("Done.").assert_completed("Done.");
}

#[test]
fn sessions_that_fail_at_almost_the_same_time_retry_at_different_times() {
    let mut session = asking(Agent::default());
    session.wait(Duration::from_micros(200));
    assert_eq!(fail_and_wait(&mut session, failure(Transient)), Duration::from_millis(600));
}

#[test]
fn a_chosen_number_of_retries_holds_however_long_they_take() {
    for kind in [Transient, BadReply] {
        for retries in [0, 2, 60] {
            let mut session = asking(with_retries(retries));
            assert_eq!(fail_all(&mut session, failure(kind)).len(), retries as usize + 1);
            session.assert_stopped(StopReason::ModelError, "no.");
        }
    }
}

#[test]
fn the_wait_that_the_provider_asks_for_is_obeyed_unless_it_is_longer_than_any_outage() {
    for asked in [7, 600] {
        assert_eq!(fail_and_wait(&mut asking(Agent::default()), limited(asked)), seconds(asked));
    }
    let mut session = asking(Agent::default());
    let error = "no. The provider asks for a wait of 16 minutes, and Berth waits 15 at most.";
    session.fail_model_with(limited(901)).assert_stopped(StopReason::ModelError, error);
}

#[test]
fn a_provider_that_always_asks_for_a_tiny_wait_is_called_less_and_less_often() {
    let retry_after = Duration::from_millis(1).try_into().ok();
    let mut session = asking(Agent::default());
    let mut wait =
        || fail_and_wait(&mut session, ModelCallFailed { retry_after, ..failure(Transient) });
    let waits = [(); 8].map(|()| wait());
    assert!(waits[0] < Duration::from_millis(100) && waits[7] > seconds(3), "{waits:?}");
}

#[test]
fn a_reply_that_is_always_bad_is_asked_for_four_times_even_after_an_outage() {
    let mut session = asking(Agent::default());
    for _ in 0..5 {
        fail_and_wait(&mut session, failure(Transient));
    }
    assert_eq!(fail_all(&mut session, failure(BadReply)).len(), 4);
}

#[test]
fn no_connection_is_an_outage_only_at_an_address_that_has_answered() {
    let refused = |address_id| ModelCallFailed { address_id, ..failure(Unreachable) };
    let mut session = asking(Agent::default());
    session.fail_model_with(refused(1)).assert_stopped(StopReason::ModelError, "no.");
    session.send("Hi").fail_model_with(refused(1)).assert_stopped(StopReason::ModelError, "no.");

    let reply =
        ModelCallFinished { content: vec![text("Hi.")], address_id: 1, ..Default::default() };
    session.send("Hi").finish(Kind::ModelCallStarted, EffectResult::Replied(reply)).crash();
    assert!(fail_and_wait(session.send("Hi"), refused(1)) > Duration::ZERO);
    assert_eq!(session.last(Kind::ModelCallFailed).failure(), Transient);
    session.fail_model_with(refused(2)).assert_stopped(StopReason::ModelError, "no.");
}

#[test]
fn clients_see_why_a_turn_waits_and_an_interrupt_ends_it_at_once() {
    let mut session = asking(Agent::default());
    let after = |span| Some((session.now() + span).into());
    let retry = Some(Retry { time: after(MINUTE), deadline: after(15 * MINUTE) });
    session.fail_model_with(limited(60));
    let wait = ModelWait { model_name: DEFAULT_MODEL.into(), reason: "no.".into(), retry };
    assert_eq!(session.state().summary().model_wait, Some(wait));
    session.interrupt().assert_stopped(StopReason::Interrupted, "the turn was interrupted");
    assert_eq!((session.state().summary().model_wait, session.state().wake_at()), (None, None));
}

#[test]
fn a_queued_call_uses_no_retry_and_keeps_its_place() {
    let mut session = asking(with_retries(0));
    let joined = session.now();
    for _ in 0..3 {
        session.fail_model_with(failure(Queued)).wait(seconds(10)).crash();
        assert_eq!(session.prompt().waiting_since, Some(joined));
    }
    assert_eq!(session.last(Kind::ModelCallStarted).attempt, 1);
}

#[test]
fn a_queue_is_waited_in_for_as_long_as_it_moves() {
    let queued = |last_reply: Time| ModelCallFailed {
        last_reply_time: Some(last_reply.into()),
        retry_after: proto_seconds(60),
        ..failure(Queued)
    };
    let mut session = asking(Agent::default());
    for _ in 0..30 {
        let failed = queued(session.now());
        fail_and_wait(&mut session, failed);
    }
    let stalled = queued(session.now());
    assert_eq!(fail_all(&mut session, stalled).iter().sum::<Duration>(), 15 * MINUTE);
}

#[test]
fn a_model_that_a_client_chooses_during_an_outage_is_called_at_once() {
    let mut session = asking(Agent::default());
    let change = ModelChanged { model: Some(named("test/other")), ..Default::default() };
    session.fail_model_with(limited(60)).command(Command::SetModel(Box::new(change)));
    assert_eq!(model_called(&session), "test/other");
}

#[test]
fn a_fallback_takes_over_after_ten_seconds_in_a_new_epoch_with_its_own_settings() {
    let prices = Some(Prices { output: 3.0, ..Default::default() });
    let fallback = ModelSettings { context_window: Some(9_000), prices, ..named("other/b") };
    let model = Some(ModelSettings { temperature: Some(1.0), ..Default::default() });
    let mut session =
        asking(Agent { model, fallback_models: vec![fallback.clone()], ..Default::default() });
    let epoch = session.prompt().context_sequence;
    for _ in 0..5 {
        assert_eq!(model_called(&session), DEFAULT_MODEL);
        fail_and_wait(&mut session, failure(Transient));
    }
    assert_eq!(session.prompt().settings, fallback);
    assert!(session.prompt().context_sequence > epoch);
    assert_eq!(session.last(Kind::ContextOpened).model_name, "other/b");
    session.reply_with(vec![text("Done.")], tokens(1_000));
    assert_eq!(session.turn_result().usage.unwrap().cost, 0.003);
    assert_eq!(model_called(session.send("Again")), DEFAULT_MODEL);
}

#[test]
fn a_long_turn_tries_its_own_model_again_after_five_minutes() {
    let mut session = asking(with_fallbacks(&["other/b"]));
    session.fail_model_with(limited(60));
    for (wait, model) in [(4 * MINUTE, "other/b"), (MINUTE, DEFAULT_MODEL)] {
        session.call("fetch", json!({})).wait(wait).crash().submit("ok");
        assert_eq!(model_called(&session), model);
    }
    assert_eq!(session.last(Kind::ModelChanged).reason(), ModelChangeReason::Return);
}

#[test]
fn when_every_model_fails_the_one_that_is_due_first_is_called() {
    let mut session = asking(with_fallbacks(&["other/b", "other/c"]));
    for (model, asked) in [(DEFAULT_MODEL, 100), ("other/b", 40), ("other/c", 200)] {
        assert_eq!(model_called(&session), model);
        fail_and_wait(&mut session, limited(asked));
    }
    assert_eq!(model_called(&session), "other/b");
    assert_eq!(fail_and_wait(&mut session, limited(500)), seconds(60));
    assert_eq!(model_called(&session), DEFAULT_MODEL);
    fail_all(&mut session, failure(Transient));
    assert_eq!(session.turn_result().error.matches("gave up").count(), 3);
}

#[test]
fn a_wrong_key_is_not_hidden_by_a_fallback_and_a_broken_fallback_does_not_end_the_turn() {
    let mut session = asking(with_fallbacks(&["other/b"]));
    session.fail_model(Permanent, "bad key").assert_stopped(StopReason::ModelError, "bad key");

    session
        .send("Hi")
        .fail_model(Unreachable, "typo")
        .assert_stopped(StopReason::ModelError, "typo");

    session.send("Hi").fail_model_with(limited(60));
    assert_eq!(fail_and_wait(&mut session, failure(Permanent)), MINUTE);
    assert_eq!(model_called(&session), DEFAULT_MODEL);
}

#[test]
fn a_model_that_was_given_up_is_called_again_if_a_client_chooses_it() {
    let mut session = asking(with_fallbacks(&["other/b"]));
    session.fail_model_with(limited(60)).fail_model(Permanent, "bad key");
    let changed = ModelChanged { model: Some(named("other/b")), ..Default::default() };
    session.command(Command::SetModel(Box::new(changed))).wait(MINUTE);
    assert_eq!(model_called(&session), "other/b");
}
