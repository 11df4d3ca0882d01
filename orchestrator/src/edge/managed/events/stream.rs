//! Follows a session as server-sent events, from the moment of the request.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::IntoResponse;
use axum::response::sse::{self, KeepAlive, Sse};
use berth_api::v1::delta::Content;
use berth_api::v1::stream_events_response::Update;
use berth_api::v1::{Delta, StreamEventsRequest, StreamEventsResponse};
use futures::{Stream, StreamExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::content;
use super::ids::Ids;
use super::log::{Log, Target};
use super::translate::{MESSAGE_PART, THINKING_PART};
use crate::edge::managed::Result;
use crate::edge::managed::extract::{Call, Path, Query};
use crate::service::sessions::streams;
use crate::service::{Error, Updates};

/// The SDKs give up on a silent stream, and so do proxies.
const PING_INTERVAL: Duration = Duration::from_secs(15);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {
    #[serde(default)]
    event_deltas: Vec<Previewed>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
enum Previewed {
    #[serde(rename = "agent.message")]
    Message,
    #[serde(rename = "agent.thinking")]
    Thinking,
}

/// The head of the log is read before the headers are sent, so a client that opens a stream and
/// then lists the events misses none.
pub async fn stream(
    call: Call,
    Path(target): Path<Target>,
    Query(params): Query<Params>,
) -> Result<impl IntoResponse> {
    let log = Log::open(call, target).await?;
    let request = StreamEventsRequest {
        session_id: log.session_id.clone(),
        after_sequence: log.rest_before(log.head + 1).await?,
        skip_deltas: params.event_deltas.is_empty(),
    };
    let updates = log.call.run(streams::events, request).await?;
    let frames = follow(log, updates, params.event_deltas).map(|event| {
        let event = event.unwrap_or_else(|error| error.body());
        let name = event["type"].as_str().unwrap_or_default();
        Ok::<_, Infallible>(sse::Event::default().event(name).data(event.to_string()))
    });
    let ping = sse::Event::default().event("ping").data(r#"{"type":"ping"}"#);
    let frames = Sse::new(frames).keep_alive(KeepAlive::new().interval(PING_INTERVAL).event(ping));
    // Without this header nginx holds the frames back.
    Ok(([("x-accel-buffering", "no")], frames))
}

fn follow(
    log: Log,
    mut updates: Updates<StreamEventsResponse>,
    wanted: Vec<Previewed>,
) -> impl Stream<Item = Result<Value>> {
    async_stream::try_stream! {
        let mut translator = log.translator();
        let mut previews = Previews { wanted, ..Previews::default() };
        while let Some(update) = updates.next().await {
            if let Err(Error::SessionGone) = update {
                let id = log.scope.ids.event("deleted");
                yield json!({ "type": "session.deleted", "id": id, "processed_at": jiff::Timestamp::now() });
                break;
            }
            match update?.update {
                Some(Update::Event(entry)) => {
                    let is_new = entry.sequence > log.head;
                    let is_last = log.scope.is_end(&entry);
                    for mut event in translator.take(entry).into_iter().filter(|_| is_new) {
                        content::fill_in_blobs(&log, &mut event.body).await?;
                        yield event.body;
                    }
                    if is_last {
                        break;
                    }
                }
                Some(Update::Delta(delta)) => {
                    for frame in previews.take(&log.scope.ids, delta) {
                        yield frame;
                    }
                }
                None => {}
            }
        }
    }
}

/// Turns a model's live output into previews of the events that its reply will give.
#[derive(Default)]
struct Previews {
    wanted: Vec<Previewed>,
    /// The model call, and how many bytes of its text were sent.
    sent: (i64, i64),
}

impl Previews {
    fn take(&mut self, ids: &Ids, Delta { start_sequence, offset, content }: Delta) -> Vec<Value> {
        let start =
            |kind, id: &str| json!({ "type": "event_start", "event": { "type": kind, "id": id } });
        match content {
            Some(Content::Reasoning(_))
                if offset == 0 && self.wanted.contains(&Previewed::Thinking) =>
            {
                vec![start("agent.thinking", &ids.part(start_sequence, THINKING_PART))]
            }
            // A preview stops at a gap, so that it is always the start of the message.
            Some(Content::Text(text))
                if self.wanted.contains(&Previewed::Message)
                    && (offset == 0 || self.sent == (start_sequence, offset)) =>
            {
                self.sent = (start_sequence, offset + text.len() as i64);
                let id = ids.part(start_sequence, MESSAGE_PART);
                let delta =
                    json!({ "type": "content_delta", "index": 0, "content": content::text(&text) });
                let frame = json!({ "type": "event_delta", "event_id": id, "delta": delta });
                if offset == 0 { vec![start("agent.message", &id), frame] } else { vec![frame] }
            }
            _ => Vec::new(),
        }
    }
}
