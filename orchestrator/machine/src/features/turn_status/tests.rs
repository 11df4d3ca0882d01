use crate::testing::*;

fn with_client_tool() -> Scenario {
    let lookup = ClientTool { name: "lookup".into(), ..Default::default() };
    Scenario::new(Agent { client_tools: vec![lookup], ..Default::default() })
}

#[test]
fn a_wait_is_logged_once_and_again_with_what_an_answer_leaves() {
    let mut session = with_client_tool();
    session.send("Go").call_all([("lookup", json!({ "id": 1 })), ("lookup", json!({ "id": 2 }))]);
    let ids = Vec::from_iter(session.client_calls().into_iter().map(|call| call.call_id));
    session.crash().submit("One").submit("Two");
    let waits = Vec::from_iter(session.events(Kind::TurnWaiting).into_iter().map(|it| it.ids));
    assert_eq!(waits, [&ids[..], &ids[1..]]);
}

#[test]
fn the_end_of_a_turn_counts_the_messages_that_are_left() {
    let mut session = with_client_tool();
    session.send("One").send("Two").reply("1").reply("2");
    let ends = session.events(Kind::TurnEnded);
    assert_eq!(Vec::from_iter(ends.iter().map(|it| it.queued_messages)), [Some(1), Some(0)]);
    assert_eq!(ends[1].session_usage, session.state().summary().usage);
}
