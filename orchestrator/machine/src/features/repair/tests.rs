//! What is sent after a provider rejects a request, and what is kept if nothing helps.

use berth_api::v1::content_block::Block;

use super::parts::{OLD_MEDIA, REJECTED_MEDIA, REJECTED_TEXT};
use crate::testing::*;
use crate::{Command, EffectResult, block};

const ERROR: &str = "no, thank you";

fn reject_with(session: &mut Scenario, rejection: RequestRejection) -> &mut Scenario {
    session.fail_model_with(ModelCallFailed {
        failure: ModelFailure::Rejected.into(),
        error: ERROR.into(),
        rejection: Some(rejection),
        ..Default::default()
    })
}

fn reject(session: &mut Scenario, cause: RejectionCause) -> &mut Scenario {
    reject_with(session, RequestRejection { cause: cause.into(), ..Default::default() })
}

/// Plays a provider that rejects each request that `is_bad`, and writes summaries.
fn reject_while(session: &mut Scenario, cause: RejectionCause, is_bad: impl Fn(&str) -> bool) {
    while session.is_turn_running() {
        if session.is_pending(Kind::SideCallStarted) {
            session.reply_to_side_call("A story.");
        } else if is_bad(&session.sent().join("\n")) {
            reject(session, cause);
        } else {
            return;
        }
    }
}

fn show<'a>(session: &'a mut Scenario, request: &str, blobs: &[&str]) -> &'a mut Scenario {
    let image =
        |id: &&str| block(Block::Image(Image { blob_id: id.to_string(), ..Default::default() }));
    let mut send = message(request);
    send.message.content.extend(blobs.iter().map(image));
    session.command(Command::Send(send))
}

fn images(session: &Scenario) -> Vec<String> {
    let parts = session.prompt().messages.iter().flat_map(|message| &message.content);
    let ids = parts.filter_map(|part| match &part.block {
        Some(Block::Image(image)) => Some(image.blob_id.clone()),
        _ => None,
    });
    ids.collect()
}

fn naming(
    session: &Scenario,
    cause: RejectionCause,
    message: usize,
    block: i32,
) -> RequestRejection {
    let Message { sequence, author, .. } = Message::clone(&session.prompt().messages[message]);
    let parts = vec![MessagePart { sequence, author, block, image: None }];
    RequestRejection { cause: cause.into(), parts, tools: Vec::new() }
}

fn repairs(session: &Scenario) -> Vec<Repair> {
    session.events(Kind::RequestRepaired).iter().map(RequestRepaired::repair).collect()
}

fn thought(answer: &str) -> Vec<ContentBlock> {
    let reasoning = Some(Block::Reasoning(Reasoning { text: "Hm".into() }));
    vec![
        ContentBlock { block: reasoning, provider_json: "{}".into(), ..Default::default() },
        text(answer),
    ]
}

fn with_fetch() -> Scenario {
    let input_schema_json =
        r#"{"type":"object","properties":{"n":{"type":"integer","minimum":1}}}"#.into();
    let fetch = ClientTool { input_schema_json, ..client_tool("fetch") };
    Scenario::new(Agent { client_tools: vec![fetch], ..Default::default() })
}

#[test]
fn a_named_image_stays_out_of_later_turns_and_forks_but_not_of_a_rewind_to_before() {
    let mut session = Scenario::new(Agent::default());
    show(&mut session, "Look", &["a", "b"]).reply("Seen.").send("Again");
    let rejection = naming(&session, RejectionCause::Media, 0, 1);
    reject_with(&mut session, rejection).crash();
    assert_eq!(session.sent()[1], format!("user: {REJECTED_MEDIA}"));
    assert!(session.can_clients_read("1 image or PDF is left out"));
    session.reply("Fine.").turn("More", "Yes.");
    assert_eq!(images(&session), ["b"]);
    assert_eq!(images(session.fork_at(2).send("Go")), ["b"]);
    assert_eq!(images(session.rewind(2).turn("Go", "Gone.")), ["b"]);
    assert_eq!(images(session.rewind(1).send("Go")), ["a", "b"]);
}

#[test]
fn an_unnamed_bad_image_costs_only_itself() {
    for cause in [RejectionCause::Media, RejectionCause::Unspecified] {
        let mut session = Scenario::new(Agent::default());
        show(&mut session, "Look", &["old"]).reply_with(thought("Seen."), None);
        show(&mut session, "And these", &["one", "bad", "two"]);
        reject_while(&mut session, cause, |sent| sent.contains("bad"));
        assert_eq!(images(&session), ["old", "one", "two"]);
        assert!(session.sent().concat().contains("Hm"));
    }
}

#[test]
fn under_an_unknown_limit_on_images_the_oldest_go() {
    for (earlier, new) in [(&["a", "b", "c"][..], &["z"][..]), (&["a"], &["w", "x", "y", "z"])] {
        let mut session = Scenario::new(Agent::default());
        show(&mut session, "Look", earlier).reply("Seen.");
        show(&mut session, "More", new);
        reject_while(&mut session, RejectionCause::Media, |sent| {
            sent.matches("blob_id").count() > 2
        });
        assert_eq!(images(&session).len(), 2);
        assert_eq!(images(&session)[1], "z");
        assert_eq!(session.sent()[1], format!("user: {OLD_MEDIA}"));
    }
}

#[test]
fn rejected_reasoning_is_left_out_and_images_stay() {
    let mut session = Scenario::new(Agent::default());
    show(&mut session, "Look", &["a"]).reply_with(thought("Seen."), None).send("Again");
    reject(&mut session, RejectionCause::Reasoning);
    assert_eq!(session.sent()[2..], ["agent: Seen.", "user: Again"]);
    assert_eq!(images(&session), ["a"]);
}

#[test]
fn a_rejected_result_gives_way_to_a_note_and_uses_no_retry() {
    let mut session = with_fetch();
    session.send("Read").call_all([("fetch", json!({})), ("fetch", json!({}))]);
    session.submit("poison").submit("food");
    reject_while(&mut session, RejectionCause::Unspecified, |sent| sent.contains("poison"));
    assert_eq!(session.last_sent(2), [format!("result: {REJECTED_TEXT}"), "result: food".into()]);
    assert_eq!(session.last(Kind::ModelCallStarted).attempt, 1);
    assert_eq!(session.last(Kind::ContextOpened), session.events(Kind::ContextOpened)[0]);
}

#[test]
fn a_turns_own_request_is_never_left_out_but_cannot_fail_the_next_turn() {
    let mut session = Scenario::new(Agent::default());
    session.send("poison");
    let rejection = naming(&session, RejectionCause::Unspecified, 0, 0);
    reject_with(&mut session, rejection).assert_stopped(StopReason::ModelError, ERROR);
    reject_while(session.send("Hi"), RejectionCause::Unspecified, |sent| sent.contains("poison"));
    assert_eq!(session.sent(), [format!("user: {REJECTED_TEXT}"), "user: Hi".into()]);
}

#[test]
fn a_long_conversation_is_summarised_before_anything_new_is_left_out() {
    let mut session = with_fetch();
    session.turn("Tell a story", &"x".repeat(9_000)).send("Read");
    session.call("fetch", json!({})).submit(&"y".repeat(2_000));
    reject_while(&mut session, RejectionCause::Unspecified, |sent| sent.len() > 10_000);
    assert!(session.sent()[0].contains("A story."));
    assert_eq!(session.last_sent(1), [format!("result: {}", "y".repeat(2_000))]);
}

#[test]
fn an_unexplained_rejection_of_a_nearly_full_request_is_an_overflow() {
    let model = ModelSettings { context_window: Some(4_000), ..Default::default() };
    let mut session = Scenario::new(Agent { model: Some(model), ..Default::default() });
    reject(session.send(&"x".repeat(7_000)), RejectionCause::Unspecified);
    assert_eq!(session.turn_result().stop_reason(), StopReason::ContextOverflow);
}

#[test]
fn old_text_that_even_a_summariser_rejects_is_left_out() {
    let mut session = Scenario::new(Agent::default());
    session.turn("poison", "One.").turn("Two", "Three.").send("Four");
    while session.is_turn_running() && session.sent().concat().contains("poison") {
        if session.is_pending(Kind::SideCallStarted) {
            session.fail_side_call(ModelFailure::Rejected, ERROR);
        } else {
            reject(&mut session, RejectionCause::Unspecified);
        }
    }
    assert_eq!(session.sent()[1..], ["agent: One.", "user: Two", "agent: Three.", "user: Four"]);
}

#[test]
fn when_no_repair_helps_nothing_is_lost() {
    let mut session = with_fetch();
    show(&mut session, "Look", &["a", "b"]).reply_with(thought(&"x".repeat(9_000)), None);
    show(&mut session, "Read", &["c"]).call("fetch", json!({ "n": 1 })).submit("Text");
    let before = session.prompt().clone();
    reject(&mut session, RejectionCause::Unspecified).steer("Hurry");
    reject_while(&mut session, RejectionCause::Unspecified, |_| true);
    session.assert_stopped(StopReason::ModelError, ERROR);
    let mut kinds = repairs(&session);
    kinds.dedup();
    use Repair::{FullSummary, Media, Reasoning, Summary, Texts, ToolSchemas, Undone};
    assert_eq!(kinds, [Media, Reasoning, ToolSchemas, Summary, Media, Texts, FullSummary, Undone]);

    session.send("Go on");
    assert!(session.prompt().messages.starts_with(&before.messages));
    assert!(session.sent().contains(&"user: Hurry".into()));
    assert_eq!(session.prompt().context, before.context);
}

#[test]
fn an_interrupt_undoes_a_repair_and_drops_its_summary() {
    let mut session = Scenario::new(Agent::default());
    session.turn("Tell a story", &"x".repeat(9_000)).send("Go on");
    assert!(reject(&mut session, RejectionCause::Unspecified).is_pending(Kind::SideCallStarted));
    assert!(!session.interrupt().is_pending(Kind::SideCallStarted));
    assert_eq!(session.send("Again").sent()[0], "user: Tell a story");
}

#[test]
fn a_named_tool_is_simplified_and_then_left_out_for_that_model() {
    let mut session = with_fetch();
    let rejection = RequestRejection { tools: vec!["fetch".into()], ..Default::default() };
    reject_with(session.send("Hi"), rejection.clone());
    let tool = &session.prompt().context.tools[0];
    assert!(tool.description.contains("minimum") && !tool.input_schema_json.contains("minimum"));
    reject_with(&mut session, rejection);
    assert!(session.last_sent(1)[0].contains("you do not have them: fetch"));
    assert!(session.reply("Hello.").turn("More", "Yes.").tool_names().is_empty());

    let model = Some(ModelSettings { name: "test/other".into(), ..Default::default() });
    let mut send = message("And you?");
    send.message.model = model;
    assert_eq!(session.command(Command::Send(send)).tool_names(), ["fetch"]);
}

#[test]
fn a_refused_turn_is_left_out_of_later_requests_forks_and_summaries() {
    let mut session = with_fetch();
    session.turn("Hi", "Hello.").send("wicked").call("fetch", json!({})).submit("wicked too");
    session.reply_and_stop("No.", ModelStop::Refusal);
    assert_eq!(session.turn_result().output, "No.");
    let note = format!("berth: {}", super::REFUSED);
    let expected = ["user: Hi", "agent: Hello.", &note, "user: Next"];
    assert_eq!(session.fork_at(2).send("Next").sent(), expected);
    assert_eq!(session.send("Next").sent(), expected);
    session.interrupt().command(Command::Compact(Default::default()));
    assert!(!session.side_prompt().1.contains("wicked"));
    assert!(
        !session.reply_to_side_call("A story.").send("Go on").sent().concat().contains("wicked")
    );
}

#[test]
fn a_filter_refuses_the_turn_and_then_the_history_is_suspected() {
    let mut session = Scenario::new(Agent::default());
    session.turn("wicked", "Oh.").turn("Hm", "Yes.").send("One");
    reject(&mut session, RejectionCause::ContentFilter).assert_stopped(StopReason::Refusal, ERROR);
    assert_eq!(repairs(&session), [Repair::RefusedTurn]);
    reject_while(session.send("Two"), RejectionCause::ContentFilter, |it| it.contains("wicked"));
    session.reply("Fine.").assert_completed("Fine.");
}

#[test]
fn a_summary_that_is_unfinished_or_only_thinking_replaces_nothing() {
    let cut = [ModelStop::MaxOutputTokens, ModelStop::Paused, ModelStop::Interrupted];
    let replies = cut.map(|stop| (vec![text("The user")], stop));
    for (content, stop) in replies.into_iter().chain([(thought(" "), ModelStop::Finished)]) {
        let mut session = Scenario::new(Agent::default());
        session.turn("The code is 7431", "Noted.").command(Command::Compact(Default::default()));
        let reply = ModelCallFinished { content, stop: stop.into(), ..Default::default() };
        session.finish(Kind::SideCallStarted, EffectResult::Replied(reply));
        assert!(!session.last(Kind::ContextCompacted).error.is_empty());
        assert_eq!(session.send("Well?").sent()[0], "user: The code is 7431");
    }
}

#[test]
fn a_nearly_full_request_is_summarised_first_and_only_on_trial() {
    let mut session = Scenario::new(Agent::default());
    show(&mut session, "Look", &["a"]).reply(&"x".repeat(30_000)).turn("More", &"y".repeat(30_000));
    reject_while(session.send("Go on"), RejectionCause::Unspecified, |_| true);
    assert_eq!(repairs(&session)[0], Repair::Summary);
    assert_eq!(session.turn_result().stop_reason(), StopReason::ContextOverflow);
    assert_eq!(session.send("Again").sent()[0], "user: Look");
}

fn with_fallback() -> Scenario {
    let fallback = ModelSettings { name: "other/b".into(), ..Default::default() };
    Scenario::new(Agent { fallback_models: vec![fallback], ..Default::default() })
}

fn limit_for_a_minute(session: &mut Scenario) -> &mut Scenario {
    let (failure, retry_after) = (ModelFailure::Transient.into(), proto_seconds(60));
    session.fail_model_with(ModelCallFailed { failure, retry_after, ..Default::default() })
}

#[test]
fn a_fallbacks_reply_does_not_make_a_guess_last() {
    let mut session = with_fallback();
    show(&mut session, "Look", &["a"]).reply("Seen.").send("Again");
    assert!(images(reject(&mut session, RejectionCause::Media)).is_empty());
    assert_eq!(limit_for_a_minute(&mut session).prompt().settings.name, "other/b");
    assert_eq!(images(session.reply("Fine.").send("More")), ["a"]);
}

#[test]
fn a_fallback_that_rejects_or_overflows_leaves_the_turn_to_its_own_model() {
    for failure in [ModelFailure::Rejected, ModelFailure::ContextOverflow] {
        let mut session = with_fallback();
        limit_for_a_minute(show(&mut session, "Look", &["a"]));
        while session.is_model_called() {
            session.fail_model(failure, ERROR);
        }
        assert_eq!(session.crash().wait(seconds(61)).prompt().settings.name, DEFAULT_MODEL);
        assert_eq!(images(&session), ["a"]);
        session.reply("Seen.").assert_completed("Seen.");
    }
}

#[test]
fn a_summary_of_a_refused_turn_goes_only_if_the_next_turn_is_refused_too() {
    for is_refused_again in [false, true] {
        let mut session = with_fetch();
        let plan = berth_api::v1::ContextSet { name: "plan".into(), text: "Free tier".into() };
        session.command(crate::Command::SetContext(plan));
        session.turn("Tell a story", &"x".repeat(9_000)).send("Read");
        session.call("fetch", json!({})).submit("Text");
        reject(&mut session, RejectionCause::Unspecified);
        reject_while(&mut session, RejectionCause::Unspecified, |sent| sent.len() > 9_000);
        session.reply_and_stop("No.", ModelStop::Refusal);
        if !is_refused_again {
            session.turn("Hi", "Hello.");
        }
        session.send("More").reply_and_stop("No.", ModelStop::Refusal);
        let first = session.send("Again").sent()[0].clone();
        assert_eq!(first.contains("A story."), !is_refused_again);
        assert!(first.contains("Free tier") && !first.contains("More"), "{first}");
    }
}
