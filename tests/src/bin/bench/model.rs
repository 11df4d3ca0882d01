//! A model that answers at once over Anthropic's protocol, and records when each request arrived.
//!
//! It reads only the end of a request, so its own cost does not grow with the conversation. A task,
//! and the id of each call that follows, is `bench_RUN_STEP_STEPS_TOKENS_PAUSE`.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::body::Body;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use axum::{Json, Router, routing::post};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpSocket;

const PREFIX: &str = "bench_";
const BACKLOG: u32 = 4_096;

/// What the model is to do: make `steps` calls, then answer in `tokens` pieces.
#[derive(Clone, Copy, Default)]
pub struct Task {
    /// Requests are timed under this number, unless it is 0.
    pub run: u32,
    pub step: u32,
    pub steps: u32,
    pub tokens: u32,
    pub pause_millis: u32,
}

impl Task {
    pub fn text(self) -> String {
        let Self { run, step, steps, tokens, pause_millis } = self;
        format!("{PREFIX}{run}_{step}_{steps}_{tokens}_{pause_millis}")
    }

    /// The last task in a request, provided that the output of the call that it names is next to
    /// it.
    fn latest(body: &str) -> Option<Self> {
        let (before, rest) = body.rsplit_once(PREFIX)?;
        let numbers = rest.split('"').next()?.split('_').map(|number| number.parse().ok());
        let [run, step, steps, tokens, pause_millis] = numbers.collect::<Option<Vec<_>>>()?[..]
        else {
            return None;
        };
        let beside = &body[body.floor_char_boundary(before.len().saturating_sub(1_200))..];
        let has_output = step == 0 || beside.contains(&format!("{step:01024}"));
        has_output.then_some(Self { run, step, steps, tokens, pause_millis })
    }
}

pub struct Model {
    pub address: SocketAddr,
    /// Each token's text is the number of microseconds from this instant to when it was sent.
    pub epoch: Instant,
    requests: Mutex<HashMap<u32, Vec<Instant>>>,
    open_streams: AtomicUsize,
    most_streams: AtomicUsize,
}

impl Model {
    pub fn start() -> Result<Arc<Self>> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let (address, epoch) = (socket.local_addr()?, Instant::now());
        let (requests, open_streams, most_streams) = Default::default();
        let model = Arc::new(Self { address, epoch, requests, open_streams, most_streams });
        let router = Router::new().route("/v1/messages", post(answer));
        let router = router.layer(DefaultBodyLimit::disable()).with_state(model.clone());
        let listener =
            socket.listen(BACKLOG)?.tap_io(|connection| drop(connection.set_nodelay(true)));
        tokio::spawn(axum::serve(listener, router).into_future());
        Ok(model)
    }

    /// Removes and returns the arrival times of a run's requests.
    pub fn take_requests(&self, run: u32) -> Vec<Instant> {
        self.requests.lock().remove(&run).unwrap_or_default()
    }

    pub fn most_streams(&self) -> usize {
        self.most_streams.load(Relaxed)
    }
}

async fn answer(State(model): State<Arc<Model>>, body: String) -> Response {
    let (head, tail) = (body.floor_char_boundary(1_000), body.len().saturating_sub(100));
    let ends = [&body[..head], &body[body.floor_char_boundary(tail)..]];
    let is_summary = ends[0].contains("You write the summary");
    let Some(task) = is_summary.then(Task::default).or_else(|| Task::latest(&body)) else {
        let last = body.rsplit(PREFIX).next().unwrap_or_default();
        let fault = format!("no task, or a wrong result: {last:.500}");
        return (StatusCode::BAD_REQUEST, fault).into_response();
    };
    if task.run > 0 {
        model.requests.lock().entry(task.run).or_default().push(Instant::now());
    }
    let next = Task { step: task.step + 1, ..task };
    let input = json!({ "command": format!("printf %01024d {}", next.step) });
    let call =
        |input| json!({ "type": "tool_use", "id": next.text(), "name": "bash", "input": input });
    let is_done = task.step >= task.steps;
    let stop = if is_done { "end_turn" } else { "tool_use" };
    let usage = json!({ "input_tokens": body.len() / 4, "output_tokens": 20 });
    let message = |content: Value, stop: Value| json!({ "id": "msg", "type": "message", "role": "assistant", "model": "bench", "content": content, "stop_reason": stop, "usage": usage });
    let text = json!({ "type": "text", "text": "Done." });
    if !ends.iter().any(|end| end.contains(r#""stream":true"#)) {
        let block = if is_done { text } else { call(input) };
        return Json(message(json!([block]), stop.into())).into_response();
    }

    let block = if is_done { text } else { call(json!({})) };
    let mut start =
        event(json!({ "type": "message_start", "message": message(json!([]), Value::Null) }))
            + &event(json!({ "type": "content_block_start", "index": 0, "content_block": block }));
    if !is_done {
        start += &delta(json!({ "type": "input_json_delta", "partial_json": input.to_string() }));
    }
    let end = event(json!({ "type": "content_block_stop", "index": 0 }))
        + &event(
            json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": usage }),
        )
        + &event(json!({ "type": "message_stop" }));
    let body = if is_done && task.tokens > 0 {
        slowly(model, task, start, end)
    } else {
        (start + &end).into()
    };
    ([(CONTENT_TYPE, "text/event-stream")], body).into_response()
}

fn slowly(model: Arc<Model>, task: Task, start: String, end: String) -> Body {
    model.most_streams.fetch_max(model.open_streams.fetch_add(1, Relaxed) + 1, Relaxed);
    let epoch = model.epoch;
    let tokens = stream::iter(0..task.tokens).then(move |_| async move {
        tokio::time::sleep(Duration::from_millis(task.pause_millis.into())).await;
        delta(json!({ "type": "text_delta", "text": format!("<{}>", epoch.elapsed().as_micros()) }))
    });
    let end = stream::once(async move {
        model.open_streams.fetch_sub(1, Relaxed);
        end
    });
    Body::from_stream(stream::iter([start]).chain(tokens).chain(end).map(Ok::<_, Infallible>))
}

fn event(data: Value) -> String {
    format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap_or_default())
}

fn delta(delta: Value) -> String {
    event(json!({ "type": "content_block_delta", "index": 0, "delta": delta }))
}
