//! A session's budget covers all of its turns and sub-agents, and raising it resumes the work.

use crate::testing::*;
use crate::{Command, Rejection, UpdateSession};

const REACHED: &str = "the session reached its budget of $2; raise or remove it to go on";

/// With a budget of $2, where 1,000 tokens cost $1.
fn budgeted() -> Scenario {
    let prices = Some(Prices { output: 1_000.0, ..Default::default() });
    with_model(ModelSettings { prices, ..Default::default() })
}

fn with_model(model: ModelSettings) -> Scenario {
    let client_tools = vec![client_tool("lookup")];
    let agent = Agent { model: Some(model), client_tools, ..agent_with(&["spawn_agent"]) };
    let budget = Some(SessionBudget { max_cost: 2.0 });
    Scenario::create(SessionCreated { agent: Some(agent), budget, ..Default::default() })
}

fn set(max_cost: f64) -> Command {
    let budget = Some(SessionBudget { max_cost });
    Command::Update(Box::new(UpdateSession { budget, ..Default::default() }))
}

fn remove() -> Command {
    Command::Update(Box::new(UpdateSession { remove_budget: true, ..Default::default() }))
}

fn spend(session: &mut Scenario, count: i64) -> &mut Scenario {
    session.reply_with(vec![tool_call("lookup", json!({}))], tokens(count)).submit("found")
}

fn stopped() -> Scenario {
    let mut session = budgeted();
    session.send("One").reply_with(vec![text("Done.")], tokens(1_000)).send("Two");
    assert!(spend(&mut session, 999).is_model_called());
    spend(&mut session, 2).assert_stopped(StopReason::BudgetReached, REACHED);
    session
}

#[test]
fn nothing_calls_the_model_once_the_turns_together_have_spent_it() {
    let mut session = stopped();
    let calls = session.count(Kind::ModelCallStarted);
    session.send("Three").assert_stopped(StopReason::BudgetReached, REACHED);
    session.rewind(0).send("Four").assert_stopped(StopReason::BudgetReached, REACHED);
    assert_eq!(session.count(Kind::ModelCallStarted), calls);
    assert_eq!(session.rejection(Command::Compact(Default::default())), Rejection::BudgetReached);
}

#[test]
fn raising_or_removing_it_resumes_the_request() {
    let resumed = ["user: [The budget has been raised. Go on with this request.]\n\nTwo"];
    let mut session = stopped();
    assert_eq!(session.crash().command(set(3.0)).last_sent(1), resumed);
    spend(&mut session, 1_000);
    assert_eq!(session.turn_result().stop_reason(), StopReason::BudgetReached);
    assert_eq!(session.command(remove()).last_sent(1), resumed);
    spend(&mut session, 9_000).reply("Done.").assert_completed("Done.");
}

#[test]
fn only_work_that_it_stopped_is_resumed() {
    assert!(!budgeted().turn("One", "Done.").command(set(3.0)).is_turn_running());
    assert!(!stopped().rewind(1).command(set(3.0)).is_turn_running());
    assert!(!stopped().fork().command(set(3.0)).is_turn_running());
}

#[test]
fn it_cannot_be_added_or_set_below_what_is_spent() {
    assert_eq!(stopped().rejection(set(2.0005)), Rejection::BudgetTooLow);
    assert_eq!(Scenario::new(Agent::default()).rejection(set(3.0)), Rejection::NoBudget);
    assert_eq!(budgeted().command(remove()).rejection(set(3.0)), Rejection::NoBudget);
}

#[test]
fn a_model_with_no_price_is_not_called() {
    let mut session = with_model(ModelSettings::default());
    let result = session.send("One").turn_result();
    assert_eq!(result.stop_reason(), StopReason::BudgetReached);
    assert!(result.error.contains("the price of test/model is unknown"));
    assert!(session.command(remove()).is_model_called());
}

#[test]
fn a_fork_has_the_budget_and_has_spent_nothing() {
    let mut fork = stopped().fork();
    assert!(fork.send("Three").is_model_called());
    spend(&mut fork, 2_000).assert_stopped(StopReason::BudgetReached, REACHED);
}

#[test]
fn sub_agents_share_what_is_left() {
    let mut session = budgeted();
    spend(session.send("Work"), 1_000);
    let task = || ("spawn_agent", json!({"prompt": "Count"}));
    let started = session.call_all([task(), task()]).events(Kind::ThreadStarted);
    let shares = Vec::from_iter(started.iter().map(|it| it.limits.unwrap().max_cost));
    assert_eq!(shares, [Some(0.5), Some(0.5)]);
}

#[test]
fn no_grader_starts_beyond_it_but_a_verdict_that_was_paid_for_stands() {
    let outcome = Some(OutcomeCriteria { rubric: "It is tidy.".into(), ..Default::default() });
    let options = TurnOptions { outcome, ..Default::default() };
    let mut session = budgeted();
    session.send_with("Fix it", options).reply_with(vec![text("Done.")], tokens(2_000));
    session.assert_stopped(StopReason::BudgetReached, REACHED);
    assert_eq!(session.count(Kind::SideCallStarted), 0);

    session.command(set(3.0)).reply("Done.");
    let content = vec![text(r#"{"verdict": "satisfied", "feedback": "Good."}"#)];
    let stop = ModelStop::Finished.into();
    let grade = ModelCallFinished { content, stop, usage: tokens(2_000), ..Default::default() };
    session.finish(Kind::SideCallStarted, crate::EffectResult::Replied(grade));
    session.assert_completed("Done.");
}
