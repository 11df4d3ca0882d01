//! A model is prompted if it announces a tool call and makes none, prints one, or gives no answer.

use crate::EffectResult;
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

const PRINTED: &str = r#"{"name": "bash", "arguments": {"command": "ls"}}"#;

fn aside(aside: Aside, words: &str) -> ContentBlock {
    ContentBlock { aside: aside.into(), ..text(words) }
}

fn print_call(session: &mut Scenario) -> &mut Scenario {
    session.reply_with(vec![aside(Aside::PrintedCall, PRINTED)], None)
}

#[test]
fn a_printed_call_is_sent_back_twice_and_then_fails_the_turn_with_no_output() {
    let mut session = working(agent_with(&["bash"]));
    assert!(print_call(&mut session).last_sent(1)[0].contains("written as text, so nothing ran"));
    print_call(print_call(&mut session).crash());
    session.assert_stopped(
        StopReason::ModelError,
        "the model printed its tool call as text; turn on the server's tool call parser for this \
         model",
    );
    assert_eq!(session.turn_result().output, "");
}

#[test]
fn only_printed_calls_in_a_row_use_up_the_tries() {
    let mut session = working(agent_with(&["bash"]));
    for step in 0..4 {
        print_call(&mut session).call_bash(&format!("echo {step}")).tool_returns("ok");
    }
    session.reply("Done.").assert_completed("Done.");
}

#[test]
fn a_printed_call_is_no_answer_even_with_no_steps_or_tries_left() {
    for (limits, reason) in [
        (Limits { max_steps: Some(1), ..Default::default() }, StopReason::MaxSteps),
        (Limits { max_follow_ups: Some(0), ..Default::default() }, StopReason::ModelError),
    ] {
        let mut session = working(Agent { limits: Some(limits), ..agent_with(&["bash"]) });
        let result = print_call(&mut session).turn_result();
        assert_eq!((result.stop_reason(), result.output.as_str()), (reason, ""));
    }
}

#[test]
fn a_printed_call_that_is_cut_off_gets_another_try() {
    let mut session = working(agent_with(&["bash"]));
    let reply = ModelCallFinished {
        content: vec![aside(Aside::PrintedCall, &PRINTED[..30])],
        stop: ModelStop::MaxOutputTokens.into(),
        ..Default::default()
    };
    for _ in 0..3 {
        session.finish(Kind::ModelCallStarted, EffectResult::Replied(reply.clone()));
    }
    assert!(session.notices("unanswered")[1].contains("cut off"));
    assert_eq!(session.turn_result().stop_reason(), StopReason::MaxOutputTokens);
}

#[test]
fn json_that_fits_the_output_schema_is_an_answer_and_not_a_call() {
    let asking = |required: &str| {
        let output_schema_json = json!({ "type": "object", "required": [required] }).to_string();
        working(Agent { output_schema_json, ..agent_with(&["bash"]) })
    };
    print_call(&mut asking("name")).assert_completed(PRINTED);
    assert_eq!(print_call(&mut asking("total")).notices("unanswered").len(), 1);
}

#[test]
fn a_reply_of_only_thinking_or_commentary_is_sent_back() {
    let thinking = crate::block(content_block::Block::Reasoning(Reasoning { text: "Hm.".into() }));
    for part in [thinking, aside(Aside::Commentary, "Adding.")] {
        let mut session = working(Agent::default());
        session.reply_with(vec![part.clone()], None);
        assert!(session.last_sent(1)[0].contains("no answer and no tool call"));
        session.reply_with(vec![part, text("5")], None).assert_completed("5");
    }
}
