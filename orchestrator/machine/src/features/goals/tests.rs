//! While a goal is active, an agent that answers is sent back to work.

use crate::testing::*;
use crate::{ChangeGoal, Command, Rejection};

const ANNOUNCEMENT: &str = "berth: [Work toward this goal, and call update_goal once it is \
    achieved. The user's latest message comes before it:\nShip it]";
const CONTINUATION: &str = "berth: [Your goal is still active. Go on with it, or call update_goal \
    if it is achieved, if you are blocked, or if the user's latest message sets it aside.]";

fn set_goal(objective: &str, budget: GoalBudget) -> Command {
    let goal = Goal {
        objective: objective.into(),
        state: GoalState::Active.into(),
        budget: Some(budget),
        ..Default::default()
    };
    Command::ChangeGoal(ChangeGoal { goal: Some(goal) })
}

fn set_state(state: GoalState) -> Command {
    let goal = Goal { state: state.into(), ..Default::default() };
    Command::ChangeGoal(ChangeGoal { goal: Some(goal) })
}

fn with_budget(budget: GoalBudget) -> Scenario {
    let mut session = Scenario::new(Agent::default());
    session.command(set_goal("Ship it", budget));
    session
}

fn with_goal() -> Scenario {
    with_budget(GoalBudget::default())
}

fn goal(session: &Scenario) -> Goal {
    session.state().goal().unwrap().clone()
}

#[test]
fn setting_a_goal_starts_no_turn_and_the_model_hears_of_it_before_the_next_message() {
    let mut session = with_goal();
    assert_eq!(session.status(), SessionState::Idle);
    assert_eq!(session.send("Start").sent(), [ANNOUNCEMENT, "user: Start"]);
}

#[test]
fn update_goal_comes_with_the_first_goal_whatever_the_turn_allows() {
    assert!(Scenario::new(Agent::default()).send("Hi").tool_names().is_empty());
    let options = TurnOptions { allowed_tools: vec!["read".into()], ..Default::default() };
    let definitions = with_goal().send_with("Start", options).tool_definitions();
    assert_eq!(definitions, include_str!("tests/tools.txt"));
}

#[test]
fn an_answer_sends_the_agent_back_to_work_even_across_a_crash() {
    let mut session = with_goal();
    session.send("Start").reply("Half done.").crash();
    assert_eq!(session.last_sent(2), ["agent: Half done.", CONTINUATION]);
    assert_eq!(goal(&session).continuations, 1);
}

#[test]
fn the_agent_ends_the_work_by_settling_the_goal() {
    for (status, state) in [
        ("completed", GoalState::Completed),
        ("blocked", GoalState::Blocked),
        ("paused", GoalState::Paused),
    ] {
        let mut session = with_goal();
        session.send("Start").call("update_goal", json!({ "status": status, "note": "Because." }));
        assert_eq!(session.last_sent(1), ["result: The goal is updated."]);
        session.reply("Done.").assert_completed("Done.");
        assert_eq!((goal(&session).state(), goal(&session).note), (state, "Because.".into()));
    }
}

#[test]
fn the_agent_cannot_change_a_goal_that_is_not_active() {
    let mut session = with_goal();
    session.command(set_state(GoalState::Paused)).send("Start");
    assert_eq!(session.notices("goal"), ["[This goal is set aside for now:\nShip it]"]);
    session.call("update_goal", json!({ "status": "completed" }));
    assert_eq!(session.last_sent(1), ["error: There is no active goal."]);
}

#[test]
fn a_client_can_settle_the_goal_in_the_middle_of_a_turn() {
    let mut session = with_goal();
    session.send("Start").command(set_state(GoalState::Completed));
    session.reply("Half done.").assert_completed("Half done.");
    assert_eq!(session.send("Next").last_sent(2)[0], "berth: [This goal is completed:\nShip it]");
}

#[test]
fn a_cleared_goal_is_withdrawn_and_its_tool_stays_so_that_the_prompt_cache_holds() {
    let mut session = with_goal();
    session.send("Start").command(Command::ChangeGoal(ChangeGoal { goal: None })).reply("Done.");
    assert_eq!(session.send("Next").last_sent(2)[0], "berth: [Your goal has been withdrawn.]");
    assert_eq!(session.count(Kind::ContextOpened), 1);
    assert_eq!(session.rejection(set_state(GoalState::Active)), Rejection::NoGoal);
}

#[test]
fn the_turn_stops_when_the_continuations_are_spent_and_resuming_renews_them() {
    let mut session = with_budget(GoalBudget { max_continuations: Some(2), ..Default::default() });
    session.send("Start").reply("One.").reply("Two.").reply("Three.");
    let error = "the goal used its budget of 2 continuations; resume it to go on";
    session.assert_stopped(StopReason::GoalSpent, error);
    assert_eq!(goal(&session).state(), GoalState::Spent);
    assert_eq!(goal(session.command(set_state(GoalState::Active))).continuations, 0);
}

#[test]
fn the_token_budget_counts_across_turns() {
    let mut session = with_budget(GoalBudget { max_total_tokens: Some(100), ..Default::default() });
    session.send("Start").reply_with(vec![text("One.")], tokens(60)).interrupt();
    session.send("Go on").reply_with(vec![text("Two.")], tokens(40));
    let error = "the goal used its budget of 100 tokens; resume it to go on";
    session.assert_stopped(StopReason::GoalSpent, error);
}

#[test]
fn the_goal_goes_back_with_the_conversation_and_not_with_the_files() {
    let mut session = with_goal();
    session.send("Start").interrupt().command(set_goal("Test it", GoalBudget::default()));
    assert_eq!(goal(&session.fork()).objective, "Test it");
    assert_eq!(goal(&session.fork_at(1)).objective, "Ship it");
    assert_eq!(goal(session.rewind_only(RewindScope::Files, 1)).objective, "Test it");
    session.rewind_only(RewindScope::Conversation, 1).send("Go on");
    assert_eq!(goal(&session).objective, "Ship it");
    assert_eq!(session.sent().iter().filter(|line| *line == ANNOUNCEMENT).count(), 2);
}

#[test]
fn a_rewind_to_before_the_goal_removes_it() {
    let mut session = Scenario::new(Agent::default());
    session.turn("Hi", "Hello.").command(set_goal("Ship it", GoalBudget::default())).rewind(1);
    assert_eq!(session.turn("Bye", "Bye.").state().goal(), None);
}
