//! A turn that keeps making the same call and getting the same result is stopped.

use crate::testing::*;

fn working() -> Scenario {
    let limits = Some(Limits { max_repeats: Some(3), ..Default::default() });
    let mut session = Scenario::new(Agent { limits, ..agent_with(&["bash", "python"]) });
    session.send("Wait for the build");
    session
}

fn poll<'a>(session: &'a mut Scenario, results: &[&str]) -> &'a mut Scenario {
    for result in results {
        session.call_bash("status").tool_returns(result);
    }
    session
}

fn assert_stopped_as_loop(session: &Scenario) {
    session.assert_stopped(
        StopReason::LoopDetected,
        "the model made one call 3 times and got the same result; send a message to redirect it",
    );
}

#[test]
fn the_same_call_with_the_same_result_stops_the_turn_even_across_a_crash() {
    let mut session = working();
    poll(&mut session, &["pending"; 2]).crash();
    assert_stopped_as_loop(poll(&mut session, &["pending"]));
}

#[test]
fn a_call_whose_result_changes_is_not_a_loop() {
    let results = ["pending", "pending", "running", "pending", "pending"];
    assert!(poll(&mut working(), &results).is_model_called());
}

#[test]
fn other_calls_in_between_do_not_hide_a_loop() {
    let mut session = working();
    for command in ["sleep 1", "sleep 2"] {
        poll(&mut session, &["pending"]).call_bash(command).tool_returns("");
    }
    assert_stopped_as_loop(poll(&mut session, &["pending"]));
}

#[test]
fn a_steer_or_a_new_turn_starts_the_count_again() {
    let mut session = working();
    poll(&mut session, &["pending"; 2]).steer("Keep waiting");
    poll(&mut session, &["pending"; 3]).reply("Not yet.").send("Again");
    assert!(poll(&mut session, &["pending"; 2]).is_model_called());
}

#[test]
fn waiting_for_a_long_cell_is_not_a_loop() {
    let mut session = working();
    session.call("python", json!({ "code": "slow()" })).cell_yields("");
    for _ in 0..3 {
        session.call("python", json!({ "running_cell": "wait" })).cell_yields("");
    }
    assert!(session.is_model_called());
}
