//! Tests response streams that have broken other agent loops, in each protocol where they can
//! occur.

use berth_api::v1::event::Kind;
use berth_api::v1::stream_events_response::Update;
use berth_api::v1::{
    CreateSessionRequest, ModelFailure, StopReason, StreamEventsRequest, Usage, delta,
};
use berth_tests::model::{Barrier, Message, Model, Protocol, Reply, Request, Stop};
use berth_tests::{Launch, Service};
use serde_json::json;

use super::{events, named, output, run, run_by_each, session_of};

/// Answers with the results of the last reply's calls.
fn results(request: &Request) -> Reply {
    let texts = request.new_results().into_iter().map(|result| result.text.trim());
    Reply::text(texts.collect::<Vec<_>>().join("|"))
}

/// Gives `reply`, then answers with its results.
async fn once(reply: Reply) -> Model {
    Model::start(move |request| if request.step() == 0 { reply.clone() } else { results(request) })
        .await
}

async fn without_sandbox(model: &Model) -> Service {
    Launch::orchestrator_alone().model(model).start().await
}

async fn with_sandbox(model: &Model) -> (Service, Service) {
    let sandbox = Launch::sandbox().start().await;
    (Launch::orchestrator(&sandbox).model(model).start().await, sandbox)
}

async fn failures(berth: &Service, session_id: &str) -> Vec<String> {
    let failed = events(berth, session_id).await.into_iter().filter_map(|event| match event {
        Kind::ModelCallFailed(failed) => Some(failed.error),
        _ => None,
    });
    failed.collect()
}

#[tokio::test]
async fn a_body_that_arrives_byte_by_byte_gives_the_same_text_and_usage() {
    let text = "Grüße aus 東京 🌍";
    let model =
        once(Reply::reasoning("Ünïcödé").and_text(text).usage(10, 3, 90).byte_by_byte()).await;
    for response in run_by_each(&without_sandbox(&model).await).await {
        assert_eq!(output(&response), text);
        let usage = Usage {
            input_tokens: 10,
            output_tokens: 3,
            cache_read_tokens: 90,
            unpriced_tokens: 103,
            ..Usage::default()
        };
        assert_eq!(response.usage, Some(usage));
    }
}

#[tokio::test]
async fn an_overload_after_some_text_is_retried_and_watchers_are_told_to_discard_the_text() {
    for protocol in Protocol::ALL {
        let seen = Barrier::new();
        let overloaded = Reply::text("Hel").and_hold(&seen).and_overload();
        let model = once(Reply::text("Hello").after([overloaded])).await;
        let berth = without_sandbox(&model).await;
        let session = CreateSessionRequest { session_id: "s".into(), ..Default::default() };
        berth.sessions().create_session(session).await.unwrap();
        let watch = StreamEventsRequest { session_id: "s".into(), ..Default::default() };
        let mut updates = berth.sessions().stream_events(watch).await.unwrap().into_inner();

        let watch = async {
            let (mut text, mut call) = (String::new(), 0);
            loop {
                match updates.message().await.unwrap().unwrap().update.unwrap() {
                    Update::Delta(delta) => {
                        let Some(delta::Content::Text(piece)) = delta.content else { continue };
                        (text, call) = (text + &piece, delta.start_sequence);
                        if text == "Hel" {
                            seen.release();
                        }
                    }
                    Update::Event(event) => {
                        if let Some(Kind::ModelCallFailed(failed)) = event.kind {
                            return (failed, call);
                        }
                    }
                }
            }
        };
        let (response, (failed, call)) =
            tokio::join!(run(&berth, "s", named(protocol.model()), "Go"), watch);
        assert_eq!(output(&response), "Hello");
        assert_eq!((failed.start_sequence, failed.failure()), (call, ModelFailure::Transient));
        assert_eq!(model.last_request().step(), 0);
    }
}

#[tokio::test]
async fn silence_before_or_after_the_headers_times_out_and_is_retried() {
    let no_headers = Reply::empty().held(&Barrier::new());
    let model = Model::start(move |request| match request.last_user_text() {
        "Go" => Reply::text("Here").after([Reply::silence()]),
        _ => Reply::text("Here").after([no_headers.clone()]),
    })
    .await;
    let berth = Launch::orchestrator_alone().model(&model).flag("model-idle-timeout", "3s");
    let berth = berth.start().await;
    let (by_each, early) = tokio::join!(run_by_each(&berth), run(&berth, "early", named(""), "?"));
    for response in by_each.iter().chain([&early]) {
        assert_eq!(output(response), "Here");
        let errors = failures(&berth, &response.session_id).await;
        assert!(errors[0].contains("sent nothing for 3s"), "{errors:?}");
    }
}

#[tokio::test]
async fn a_broken_connection_and_a_rate_limit_are_retried() {
    let limited = Reply::error(429, "Slow down").header("retry-after-ms", "20");
    let model =
        once(Reply::text("Whole").after([Reply::text("Wh").and_disconnect(), limited])).await;
    let berth = without_sandbox(&model).await;
    for response in run_by_each(&berth).await {
        assert_eq!(output(&response), "Whole");
        assert_eq!(failures(&berth, &response.session_id).await.len(), 2);
    }
}

#[tokio::test]
async fn a_refusal_an_overflow_and_truncated_text_each_have_their_stop_reason() {
    for (reply, reason) in [
        (Reply::text("No").stop(Stop::Refusal), StopReason::Refusal),
        (Reply::overflow(), StopReason::ContextOverflow),
        (Reply::text("Once upon").stop(Stop::MaxTokens), StopReason::MaxOutputTokens),
    ] {
        let model = once(reply).await;
        for response in run_by_each(&without_sandbox(&model).await).await {
            assert_eq!((response.success, response.stop_reason()), (false, reason));
        }
        assert_eq!(model.requests().len(), 3);
    }
}

#[tokio::test]
async fn arguments_that_are_always_truncated_never_run_and_the_turn_stops() {
    let cut = Reply::empty().and_raw_call("bash", r#"{"command": "rm -rf /work"#);
    let model = Model::start(move |_| cut.clone().stop(Stop::MaxTokens)).await;
    let berth = without_sandbox(&model).await;
    for response in run_by_each(&berth).await {
        assert_eq!(response.stop_reason(), StopReason::MaxOutputTokens, "{response:?}");
        let events = events(&berth, &response.session_id).await;
        assert!(!events.iter().any(|event| matches!(event, Kind::ToolCallStarted(_))));
    }
    assert!(model.requests().len() <= 3 * 5);
    assert!(model.last_request().last_result().unwrap().contains("cut off"));
}

#[tokio::test]
async fn an_empty_text_before_a_call_is_not_sent_back() {
    // The model would reject the second request if it were.
    let model = once(Reply::text("").and_bash("echo a").and_text("\n\n").and_bash("echo b")).await;
    let (berth, _sandbox) = with_sandbox(&model).await;
    for response in run_by_each(&berth).await {
        assert_eq!(output(&response), "a|b");
    }
}

#[tokio::test]
async fn calls_that_end_with_stop_and_have_no_index_or_null_arguments_are_accepted() {
    let call = |id: Option<&str>, name: &str, arguments: &str| {
        let call = json!({ "id": id, "function": { "name": name, "arguments": arguments } });
        json!({ "choices": [{ "delta": { "tool_calls": [call] } }] })
    };
    let reply = Reply::empty()
        .and_event(call(Some("one"), "bash", r#"{"command":"echo a"}"#))
        .and_event(call(None, "bash", r#"{"command":"echo b"}"#))
        .and_event(call(Some("three"), "glob", "null"));
    let model = once(reply).await;
    let (berth, _sandbox) = with_sandbox(&model).await;
    let response = run(&berth, "s", named(Protocol::Chat.model()), "Go").await;
    // Every built-in tool needs an argument, so the third gets as far as that check.
    let answer = output(&response);
    assert!(answer.starts_with("a|b|") && answer.contains("missing field `pattern`"), "{answer}");
}

#[tokio::test]
async fn a_call_id_that_is_used_in_every_step_still_pairs_each_result_with_its_call() {
    let model = Model::start(|request| match request.step() {
        step @ ..3 => Reply::reasoning(format!("Step {step}"))
            .and_bash(format!("echo {step}a"))
            .call_id("same")
            .and_bash(format!("echo {step}b"))
            .call_id("same"),
        _ => Reply::text("Done"),
    })
    .await;
    let (berth, _sandbox) = with_sandbox(&model).await;
    assert!(run_by_each(&berth).await.iter().all(|response| output(response) == "Done"));

    let finals = Vec::from_iter(model.requests().into_iter().filter(|r| r.step() == 3));
    assert_eq!(finals.len(), 3);
    for request in finals {
        let results = request.results();
        assert_eq!(results.len(), 6);
        for message in &request.messages {
            let Message::Assistant { reasoning, calls, .. } = message else { continue };
            assert!(reasoning.starts_with("Step"), "{message:?}");
            for call in calls {
                let result = results.iter().find(|result| result.call_id == call.id).unwrap();
                assert_eq!(call.arguments["command"], format!("echo {}", result.text.trim()));
            }
        }
    }
}

#[tokio::test]
async fn an_unknown_tool_or_a_missing_argument_gets_an_error_and_the_turn_continues() {
    let reply = Reply::call("functions.launch", json!({}))
        .and_call("python", json!({}))
        .and_raw_call("python", "{code: 1}");
    let model = once(reply).await;
    for response in run_by_each(&without_sandbox(&model).await).await {
        let answers = Vec::from_iter(output(&response).split('|'));
        let expected =
            ["\"functions.launch\" does not exist", "missing field `code`", "not a JSON"];
        assert_eq!(answers.len(), expected.len());
        assert!(answers.iter().zip(expected).all(|(got, part)| got.contains(part)), "{answers:?}");
    }
}

#[tokio::test]
async fn a_change_of_provider_leaves_valid_ids_and_none_of_the_earlier_reasoning() {
    let model = Model::start(|request| match request.last_result() {
        None => Reply::reasoning("Hm").and_call("nothing", json!({})).call_id("a.b:0"),
        Some(_) => Reply::reasoning("Ah").and_text("Done"),
    })
    .await;
    let berth = without_sandbox(&model).await;
    for protocol in [Protocol::Chat, Protocol::Anthropic, Protocol::Responses, Protocol::Chat] {
        let response = run(&berth, "s", named(protocol.model()), &session_of(protocol)).await;
        assert_eq!(output(&response), "Done");
        let request = model.last_request();
        let thoughts = request.messages.iter().filter(
            |message| matches!(message, Message::Assistant { reasoning, .. } if !reasoning.is_empty()),
        );
        assert_eq!((request.protocol, thoughts.count()), (protocol, 1));
    }
}
