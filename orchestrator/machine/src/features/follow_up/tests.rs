//! A model that announces a tool call and makes none is prompted to make it.

use crate::testing::*;

const ANNOUNCEMENT: &str = "Let me check the file.";

fn working(agent: Agent) -> Scenario {
    let mut session = Scenario::new(agent);
    session.send("Work");
    session
}

#[test]
fn a_reply_that_ends_by_announcing_an_action_is_sent_back() {
    assert_eq!(
        working(agent_with(&["bash"])).reply(ANNOUNCEMENT).last_sent(1),
        ["berth: [You announced an action but called no tool. Make the call now, or give your \
          final answer.]"]
    );
}

#[test]
fn an_offer_or_an_announcement_that_was_acted_on_is_an_answer() {
    for answer in ["Let me know if you need more.", "Let me check. It is 42.", "Shall I run it?"] {
        working(agent_with(&["bash"])).reply(answer).assert_completed(answer);
    }
}

#[test]
fn the_model_is_prompted_twice_in_each_turn_even_across_a_crash() {
    let mut session = working(agent_with(&["bash"]));
    session.reply(ANNOUNCEMENT).reply(ANNOUNCEMENT).crash();
    session.reply(ANNOUNCEMENT).assert_completed(ANNOUNCEMENT);
    assert!(session.send("Again").reply(ANNOUNCEMENT).is_model_called());
}

#[test]
fn a_model_with_no_tools_or_no_steps_left_is_not_prompted() {
    let limits = Some(Limits { max_steps: Some(1), ..Default::default() });
    for agent in [Agent::default(), Agent { limits, ..agent_with(&["bash"]) }] {
        working(agent).reply(ANNOUNCEMENT).assert_completed(ANNOUNCEMENT);
    }
}
