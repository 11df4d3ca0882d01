//! Steering rules: a notice for the model after repeated errors, or near the end of a budget.

use berth_api::v1::steering_rule::Condition;

use crate::testing::*;

const ERRORS: &str = "[Your last three tool calls failed. Read the errors, and try a different \
    approach rather than the same one again.]";
const BUDGET: &str = "[Most of this turn's budget is used. Finish the essentials, then report what \
    is done and what is not.]";

fn working(agent: Agent) -> Scenario {
    let mut session = Scenario::new(Agent { toolset: agent_with(&["bash"]).toolset, ..agent });
    session.send("Work");
    session
}

fn with_max_steps(steps: i32) -> Agent {
    let limits = Some(Limits { max_steps: Some(steps), ..Default::default() });
    Agent { limits, ..Default::default() }
}

fn fail(session: &mut Scenario, times: usize) -> &mut Scenario {
    for _ in 0..times {
        session.call_bash("make").tool_fails("exit 2");
    }
    session
}

fn succeed(session: &mut Scenario, times: usize) -> &mut Scenario {
    for _ in 0..times {
        session.call_bash("ls").tool_returns("a");
    }
    session
}

#[test]
fn each_run_of_three_errors_gets_one_notice_even_across_a_crash() {
    let mut session = working(Agent::default());
    assert!(fail(&mut session, 2).crash().notices("errors").is_empty());
    assert_eq!(fail(&mut session, 1).last_sent(1), [format!("berth: {ERRORS}")]);
    assert_eq!(fail(&mut session, 1).notices("errors"), [ERRORS]);
    assert_eq!(fail(succeed(&mut session, 1), 3).notices("errors"), [ERRORS; 2]);
}

#[test]
fn errors_of_an_earlier_turn_do_not_count() {
    let mut session = working(Agent::default());
    fail(&mut session, 2).reply("It fails.").send("Again");
    assert!(fail(&mut session, 2).notices("errors").is_empty());
}

#[test]
fn the_model_is_warned_once_when_four_fifths_of_a_budget_are_used() {
    let mut session = working(with_max_steps(10));
    assert!(succeed(&mut session, 7).notices("budget").is_empty());
    assert_eq!(succeed(&mut session, 1).notices("budget"), [BUDGET]);
    assert_eq!(succeed(&mut session, 1).notices("budget"), [BUDGET]);
}

#[test]
fn the_built_in_warning_waits_for_the_fourth_step() {
    let limits = Some(Limits { turn_timeout: proto_seconds(10), ..Default::default() });
    let mut session = working(Agent { limits, ..Default::default() });
    assert!(succeed(session.wait(seconds(9)), 3).notices("budget").is_empty());
    assert_eq!(succeed(&mut session, 1).notices("budget"), [BUDGET]);
}

#[test]
fn an_agent_can_replace_the_built_in_rules_with_its_own() {
    let rule =
        |condition, text: &str| SteeringRule { condition: Some(condition), text: text.into() };
    let steering_rules = vec![
        rule(Condition::ConsecutiveErrors(1), "Read it."),
        rule(Condition::BudgetShare(0.4), "Hurry."),
    ];
    let agent = Agent { steering_rules, skip_builtin_steering: true, ..with_max_steps(5) };
    assert_eq!(fail(&mut working(agent), 4).notices(""), ["[Read it.]", "[Hurry.]"]);
}
