//! Tests that turns ride out a provider's outages and rate limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::{Router, routing};
use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    Agent, CreateAgentRequest, ModelFailure, ModelSettings, ModelWait, RunTaskRequest, StopReason,
};
use berth_tests::model::{Message, Model, Protocol, Reply};
use berth_tests::{Launch, Port, Service, eventually};
use futures::future::join_all;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpListener;

use super::{events, named, output, run};
use crate::sessions::Chat;

async fn model_wait(chat: &Chat, reason: &str) -> ModelWait {
    let wait = async || chat.get().await.model_wait.filter(|wait| wait.reason.contains(reason));
    eventually(reason, wait).await
}

async fn create_agent(berth: &Service, fallbacks: Vec<ModelSettings>) -> Result<(), String> {
    let agent = Agent { agent_id: "a".into(), fallback_models: fallbacks, ..Default::default() };
    let request = CreateAgentRequest { agent: Some(agent) };
    let created = AgentServiceClient::new(berth.channel()).create_agent(request).await;
    created.map(drop).map_err(|status| status.message().into())
}

#[tokio::test]
async fn a_provider_that_answered_and_then_refuses_connections_is_waited_for_across_a_restart() {
    let (port, script) =
        (Port::reserve(), |_: &_| Reply::text("Here").header("connection", "close"));
    let model = Model::start_at(port.address(), script).await;
    let mut berth = Launch::orchestrator_alone().model(&model).start().await;
    let [old, new] = ["old", "new"].map(|name| Chat::new(&berth, name));
    old.ask("Hi").await;
    drop(model);

    // The replica remembers the address for a session that never used it.
    new.try_create().await.unwrap();
    new.send("Hi").await;
    model_wait(&new, "cannot reach").await;
    berth.restart().await;
    old.send("Hi").await;
    model_wait(&old, "cannot reach").await;
    let _model = Model::start_at(port.address(), script).await;
    assert!(old.turn(2).await.success && new.turn(1).await.success);
}

#[tokio::test]
async fn one_sessions_rate_limit_queues_another_visibly_and_both_can_be_interrupted() {
    let model = Model::start(|request| match request.json["model"].as_str() {
        Some("other") => Reply::text("Here"),
        _ => Reply::error(429, "Please try again in 9m2s."),
    })
    .await;
    let berth = Launch::orchestrator_alone().model(&model).start().await;
    let (first, second) =
        (Chat::new(&berth, "a").create().await, Chat::new(&berth, "b").create().await);
    first.send("Hi").await;
    let retry = model_wait(&first, "answered 429").await.retry.unwrap();
    let left = retry.deadline.unwrap().seconds - retry.time.unwrap().seconds;
    assert!((357..=358).contains(&left), "{retry:?}");
    second.send("Hi").await;
    model_wait(&second, "number 1 in the queue").await;
    assert_eq!(model.requests().len(), 1);
    assert_eq!(output(&run(&berth, "c", named("anthropic/other"), "Hi").await), "Here");

    for chat in [first, second] {
        assert_eq!(chat.interrupt().await.unwrap().stop_reason(), StopReason::Interrupted);
        assert_eq!(chat.get().await.model_wait, None);
    }
}

#[tokio::test]
async fn a_burst_of_200_under_a_rate_limit_fails_no_turn_and_wastes_few_calls() {
    const SESSIONS: usize = 200;
    const PER_SECOND: f64 = 20.0;
    // A bucket that holds one second's calls.
    let bucket = Mutex::new((PER_SECOND, Instant::now()));
    let model = Model::start(move |_| {
        let (tokens, filled) = &mut *bucket.lock();
        let elapsed = std::mem::replace(filled, Instant::now()).elapsed();
        *tokens = PER_SECOND.min(*tokens + elapsed.as_secs_f64() * PER_SECOND);
        if *tokens < 1.0 {
            let millis = ((1.0 - *tokens) / PER_SECOND * 1e3).ceil();
            return Reply::error(429, "Slow down").header("retry-after-ms", millis.to_string());
        }
        *tokens -= 1.0;
        Reply::text("Here")
    })
    .await;
    let berth = &Launch::orchestrator_alone().model(&model).start().await;
    let start = Instant::now();
    let turn = async |n: usize| run(berth, &format!("s{n}"), named(""), &format!("Task {n}")).await;
    let failed = join_all((0..SESSIONS).map(turn)).await.iter().filter(|it| !it.success).count();

    let requests = model.requests();
    let repeats = requests.iter().filter(|request| request.attempt > 2).count();
    println!("{failed} turns failed, {} calls, {:.1?}", requests.len(), start.elapsed());
    assert_eq!(failed, 0);
    // Any number of first calls may be on their way before the first refusal comes back.
    assert!(repeats <= SESSIONS / 5, "{repeats} calls were refused again");
}

#[tokio::test]
async fn a_fallback_on_another_provider_gets_the_history_without_its_reasoning() {
    let model = Model::start(|request| match (request.protocol, request.step()) {
        (Protocol::Anthropic, 0) => Reply::reasoning("Hm").and_call("nothing", json!({})),
        (Protocol::Anthropic, 1) => Reply::error(529, "Overloaded").header("retry-after", "600"),
        (protocol, _) => Reply::reasoning("Ah").and_text(format!("{protocol:?}")),
    })
    .await;
    let berth = Launch::orchestrator_alone().model(&model).start().await;
    let fallback = || named(Protocol::Responses.model());
    for (models, error) in [
        (vec![named("")], "fallback_models[0].name"),
        (vec![fallback(), named("nowhere/m")], "fallback_models[1].name"),
        (vec![fallback(), fallback()], "listed twice"),
    ] {
        assert!(create_agent(&berth, models).await.unwrap_err().contains(error), "{error}");
    }
    create_agent(&berth, vec![fallback()]).await.unwrap();

    let chat = Chat::new(&berth, "s");
    let task = RunTaskRequest { task: "Go".into(), agent_id: "a".into(), ..Default::default() };
    assert_eq!(output(&chat.run_with(task).await.unwrap()), "Responses");
    let has_reasoning =
        |it: &Message| matches!(it, Message::Assistant { reasoning, .. } if !reasoning.is_empty());
    assert!(!model.last_request().messages.iter().any(has_reasoning));
    assert_eq!(chat.ask("Again").await, "Anthropic");
    let models = chat.logged(|kind| match kind {
        Kind::ContextOpened(opened) => Some(opened.model_name),
        _ => None,
    });
    assert_eq!(models.await, ["anthropic/scripted", "openai/scripted", "anthropic/scripted"]);
}

#[tokio::test]
async fn a_bad_tool_call_is_asked_for_again_but_not_without_end() {
    let bad = || Reply::error(500, "error parsing tool call: raw='{'");
    let model = Model::start(move |request| match request.last_user_text() {
        "Once" => Reply::text("Here").after([bad()]),
        _ => bad(),
    })
    .await;
    let berth = Launch::orchestrator_alone().model(&model).start().await;
    let (once, always) =
        tokio::join!(run(&berth, "a", named(""), "Once"), run(&berth, "b", named(""), "Always"));
    assert_eq!((output(&once), always.stop_reason()), ("Here", StopReason::ModelError));
    assert_eq!(model.requests().len(), 2 + 4);
}

/// A Chat Completions server. Its first reply repeats `piece` for `length`, and every reply then ends.
async fn drip(media_type: &'static str, piece: String, length: Duration) -> Service {
    const PERIOD: Duration = Duration::from_millis(100);
    let calls = Arc::new(AtomicUsize::new(0));
    let reply = async move |_: String| {
        let is_first = calls.fetch_add(1, Ordering::Relaxed) == 0;
        let count = if is_first { length.div_duration_f64(PERIOD) as usize } else { 0 };
        let pieces = stream::repeat(piece).take(count).then(async |piece| {
            tokio::time::sleep(PERIOD).await;
            piece
        });
        let end =
            json!({ "choices": [{ "delta": { "content": "Here" }, "finish_reason": "stop" }] });
        let body = pieces.chain(stream::iter([format!("data: {end}\n\n")]));
        let media_type = if is_first { media_type } else { "text/event-stream" };
        ([("content-type", media_type)], Body::from_stream(body.map(Ok::<_, String>)))
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let launch = Launch::orchestrator_alone().envs(Model::env_for(listener.local_addr().unwrap()));
    let router = Router::new().route("/v1/chat/completions", routing::post(reply));
    tokio::spawn(axum::serve(listener, router).into_future());
    launch.flag("model", Protocol::Chat.model()).flag("model-idle-timeout", "2s").start().await
}

#[tokio::test]
async fn a_stream_times_out_unless_its_reply_grows() {
    const EVENTS: &str = "text/event-stream";
    let delta = |delta| format!("data: {}\n\n", json!({ "choices": [{ "delta": delta }] }));
    let call = json!({ "index": 0, "id": "c", "function": { "name": "f", "arguments": " " } });
    // One that must time out goes on for longer than any test, and the others outlast the timeout.
    let cases = [
        (EVENTS, "data: {\"type\": \"ping\"}\n\n".into(), None),
        (EVENTS, ": still here\n\n".into(), None),
        (EVENTS, delta(json!({ "content": "", "reasoning_content": "" })), None),
        ("application/json", "\n".into(), None),
        (EVENTS, delta(json!({ "reasoning_content": "hm" })), Some(3)),
        (EVENTS, delta(json!({ "tool_calls": [call] })), Some(7)),
    ];
    join_all(cases.map(async |(media_type, piece, seconds): (_, String, Option<u64>)| {
        let length = Duration::from_secs(seconds.unwrap_or(3_600));
        let berth = drip(media_type, piece.clone(), length).await;
        assert_eq!(output(&run(&berth, "s", named(""), "Go").await), "Here");
        let timed_out = events(&berth, "s").await.iter().any(|event| {
            matches!(event, Kind::ModelCallFailed(failed)
                if failed.failure() == ModelFailure::Transient && failed.error.contains("for 2s"))
        });
        assert_eq!(timed_out, seconds.is_none(), "{piece}");
    }))
    .await;
}
