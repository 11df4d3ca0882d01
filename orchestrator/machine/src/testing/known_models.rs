//! Tests the catalog's facts across features: which models are looked up, and what they change.

use crate::Command;
use crate::testing::*;

const OTHER: &str = "test/other";

fn named(name: &str) -> Option<ModelSettings> {
    Some(ModelSettings { name: name.into(), ..Default::default() })
}

fn window(tokens: i32) -> ModelFacts {
    ModelFacts { context_window: Some(tokens), ..Default::default() }
}

/// A price for each token, of any kind.
fn priced(price: f64) -> ModelFacts {
    let prices = Prices { input: price * 1e6, output: price * 1e6, ..Default::default() };
    ModelFacts { prices: Some(prices), ..window(100_000) }
}

fn set_model(model: Option<ModelSettings>) -> Command {
    Command::SetModel(Box::new(ModelChanged { model, ..Default::default() }))
}

fn wanted(session: &Scenario, commands: &[Command]) -> Vec<String> {
    Vec::from_iter(session.state().models_to_describe(commands))
}

fn summarised_by(name: &str) -> Agent {
    let compaction = Some(Compaction { model: named(name), ..Default::default() });
    Agent { compaction, ..Default::default() }
}

fn graded_by(name: &str) -> TurnOptions {
    let outcome =
        OutcomeCriteria { rubric: "Good".into(), grader: named(name), ..Default::default() };
    TurnOptions { outcome: Some(outcome), ..Default::default() }
}

fn spoken_by(name: &str) -> TurnOptions {
    let one = Participant { agent_id: "one".into(), model: named(name), ..Default::default() };
    let round = RoundRobin { participants: vec![one], ..Default::default() };
    TurnOptions { round_robin: Some(round), ..Default::default() }
}

#[test]
fn every_model_that_a_command_may_use_is_looked_up() {
    let session = Scenario::new(summarised_by("test/summary"));
    for options in [graded_by(OTHER), spoken_by(OTHER)] {
        let mut send = message("Hi");
        send.message.options = Some(options);
        assert_eq!(
            wanted(&session, &[Command::Send(send)]),
            [DEFAULT_MODEL, OTHER, "test/summary"]
        );
    }
    assert_eq!(wanted(&session, &[set_model(named(OTHER))]), [OTHER, "test/summary"]);
    assert_eq!(wanted(&session, &[]), [""; 0]);
}

#[test]
fn a_turn_that_began_without_facts_gets_them_when_it_is_resumed() {
    let mut session = Scenario::new(Agent::default());
    session.send("Hi").crash();
    assert_eq!(wanted(&session, &[]), [DEFAULT_MODEL]);
    session.describe(DEFAULT_MODEL, priced(1.0)).reply_with(vec![text("Hello")], tokens(3));
    assert_eq!(session.turn_result().usage.unwrap().cost, 3.0);
    assert_eq!(wanted(session.send("More"), &[]), [""; 0]);
}

#[test]
fn only_news_is_logged_and_a_silent_provider_takes_none_away() {
    let mut session = Scenario::new(Agent::default());
    session.describe(OTHER, ModelFacts::default());
    assert_eq!(session.count(Kind::ModelsDescribed), 0);
    session.describe(OTHER, priced(1.0)).describe(OTHER, priced(1.0));
    session.describe(OTHER, ModelFacts::default());
    assert_eq!(session.count(Kind::ModelsDescribed), 1);
}

#[test]
fn new_prices_apply_to_later_calls_and_unpriced_tokens_are_counted_apart() {
    let mut session = Scenario::new(Agent::default());
    session.send("One").reply_with(vec![text("1")], tokens(5));
    session.describe(DEFAULT_MODEL, priced(1.0)).send("Two").reply_with(vec![text("2")], tokens(1));
    session
        .describe(DEFAULT_MODEL, priced(10.0))
        .send("Three")
        .reply_with(vec![text("3")], tokens(1));
    let usage = session.crash().state().summary().usage.unwrap();
    assert_eq!((usage.cost, usage.unpriced_tokens, usage.output_tokens), (11.0, 5, 7));
}

#[test]
fn a_long_prompt_is_priced_whole_at_the_long_context_rates() {
    let long =
        LongContextPrices { above_tokens: 10, input: 2e6, output: 3e6, ..Default::default() };
    let mut facts = priced(1.0);
    facts.prices.as_mut().unwrap().long_context = Some(long);
    let mut session = Scenario::new(Agent::default());
    session.describe(DEFAULT_MODEL, facts);
    for (cache_read_tokens, cost) in [(6, 11.0), (7, 25.0)] {
        let usage = Usage { input_tokens: 4, cache_read_tokens, ..tokens(1).unwrap() };
        session.send(&cost.to_string()).reply_with(vec![text("Done")], Some(usage));
        assert_eq!(session.turn_result().usage.unwrap().cost, cost);
    }
}

#[test]
fn a_clients_settings_win_and_it_cannot_supply_facts() {
    let chosen =
        ModelSettings { prices: priced(2.0).prices, facts: Some(window(1)), ..Default::default() };
    let mut session = Scenario::new(Agent { model: Some(chosen), ..Default::default() });
    session.describe(DEFAULT_MODEL, priced(1.0)).send("Hi");
    assert_eq!(session.prompt().settings.facts, Some(priced(1.0)));
    session.reply_with(vec![text("Hello")], tokens(1));
    assert_eq!(session.turn_result().usage.unwrap().cost, 2.0);
}

#[test]
fn each_model_has_its_own_facts_wherever_it_is_named() {
    let mut session = Scenario::new(summarised_by(OTHER));
    session.describe(DEFAULT_MODEL, priced(1.0)).describe(OTHER, priced(2.0)).turn("Hi", "Hello");
    session.command(Command::Compact(CompactionRequested::default()));
    assert_eq!(session.last(Kind::SideCallStarted).model.unwrap().facts, Some(priced(2.0)));
    session.reply_to_side_call("Greetings").send_with("Speak", spoken_by(OTHER));
    assert_eq!(session.prompt().settings.facts, Some(priced(2.0)));

    session.interrupt().send("Again").command(set_model(named("test/unknown")));
    session.reply_with(vec![tool_call("missing", json!({}))], tokens(1));
    assert_eq!(session.last(Kind::ModelCallFinished).usage.unwrap().cost, 1.0);
    assert_eq!(session.prompt().settings.facts, None);
}

#[test]
fn a_cost_limit_needs_a_price_for_every_model_that_the_turn_may_use() {
    let limits = Some(Limits { max_cost: Some(5.0), ..Default::default() });
    for (agent, options) in [
        (summarised_by(OTHER), TurnOptions::default()),
        (Agent::default(), graded_by(OTHER)),
        (Agent::default(), spoken_by(OTHER)),
    ] {
        let mut session = Scenario::new(Agent { limits, ..agent });
        session.describe(DEFAULT_MODEL, priced(1.0)).send_with("One", options.clone());
        assert_eq!(session.turn_result().stop_reason(), StopReason::MaxCost);
        assert!(session.turn_result().error.contains(OTHER));
        assert!(session.describe(OTHER, priced(1.0)).send_with("Two", options).is_model_called());
    }
}

#[test]
fn a_request_that_seems_too_large_is_held_back_only_from_a_server_that_would_cut_it() {
    for enforce_window in [false, true] {
        let mut session = Scenario::new(Agent::default());
        session.describe(DEFAULT_MODEL, ModelFacts { enforce_window, ..window(1_000) });
        assert_eq!(session.send(&"x".repeat(4_000)).is_model_called(), !enforce_window);
    }
}

#[test]
fn a_fallback_has_facts_and_a_model_that_is_retried_is_looked_up_again() {
    let fallback_models = Vec::from_iter(named(OTHER));
    let mut session = Scenario::new(Agent { fallback_models, ..Default::default() });
    assert_eq!(wanted(&session, &[Command::Send(message("Hi"))]), [DEFAULT_MODEL, OTHER]);
    session.describe(DEFAULT_MODEL, priced(1.0)).describe(OTHER, priced(2.0)).send("Hi");
    assert_eq!(wanted(session.fail_model(ModelFailure::Transient, "no."), &[]), [DEFAULT_MODEL]);
    session.wait(seconds(20)).fail_model(ModelFailure::Transient, "no.");
    session.reply_with(vec![text("Hello")], tokens(1));
    assert_eq!(session.turn_result().usage.unwrap().cost, 2.0);
}
