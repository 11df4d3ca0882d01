//! Reads the HTTP response to a model call, as a stream of events or as an error.

use std::time::{Duration, Instant, SystemTime};

use reqwest::Response;
use reqwest::header::CONTENT_TYPE;
use tokio::time::timeout;

use crate::Reply;
use crate::draft::{Draft, Kind};
use crate::error::{ApiError, CallError, Malformed};
use crate::protocol::Protocol;
use crate::sse::Events;

const MAX_ERROR_BYTES: usize = 64 << 10;
/// How long a connection gets to finish its body after the last event, so that it can be reused.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// How many idle timeouts a model gets for work that its provider may hide behind pings.
const HIDDEN_WORK_TIMEOUTS: u32 = 3;

/// Fails once the reply has not grown for `idle_timeout`, whatever else the server sends.
pub(crate) async fn read(
    mut response: Response,
    protocol: Protocol,
    idle_timeout: Duration,
    draft: &mut Draft<'_>,
) -> Result<Reply, CallError> {
    if !response.status().is_success() || has_type(&response, &["application/json", "text/html"]) {
        return Err(read_error(response, idle_timeout).await);
    }

    let mut events = Events::new();
    let (mut has_bytes, mut has_events) = (false, false);
    let mut last_growth = Instant::now();
    loop {
        let limit = idle_timeout.saturating_mul(timeouts_allowed(draft));
        let left = limit.checked_sub(last_growth.elapsed()).ok_or(CallError::IdleTimeout(limit))?;
        let chunk = timeout(left, response.chunk()).await;
        let chunk = chunk.map_err(|_elapsed| CallError::IdleTimeout(limit))?;
        let Some(chunk) = chunk.map_err(|error| CallError::from_transport(error, idle_timeout))?
        else {
            break;
        };
        let progress = draft.progress();
        has_bytes = true;
        events.push(&chunk);
        while let Some(data) = events.next()? {
            has_events = true;
            protocol.decode(&data, draft)?;
            if draft.ended {
                let drain = async move { while let Ok(Some(_)) = response.chunk().await {} };
                tokio::spawn(timeout(DRAIN_TIMEOUT, drain));
                return draft.finish(protocol);
            }
        }
        if draft.progress() != progress {
            last_growth = Instant::now();
        }
    }
    if has_bytes && !has_events && !has_type(&response, &["text/event-stream"]) {
        return Err(Malformed::NotEvents.into());
    }
    draft.finish(protocol)
}

/// Providers may omit thinking, and hold a tool's argument back until it is whole.
fn timeouts_allowed(draft: &Draft) -> u32 {
    match draft.parts.last() {
        Some(part) if part.kind == Kind::Call => HIDDEN_WORK_TIMEOUTS,
        Some(part) if part.kind == Kind::Reasoning && part.text.is_empty() => HIDDEN_WORK_TIMEOUTS,
        _ => 1,
    }
}

fn has_type(response: &Response, names: &[&str]) -> bool {
    let media_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    media_type.is_some_and(|media_type| names.iter().any(|name| media_type.contains(name)))
}

async fn read_error(mut response: Response, idle_timeout: Duration) -> CallError {
    let mut body = Vec::new();
    let read = async {
        while body.len() < MAX_ERROR_BYTES
            && let Some(chunk) = response.chunk().await?
        {
            body.extend_from_slice(&chunk);
        }
        Ok(())
    };
    let read = timeout(idle_timeout, read).await;
    let status = response.status();
    // Any other status says enough without its body.
    match read {
        Err(_elapsed) if status.is_success() => CallError::IdleTimeout(idle_timeout),
        Ok(Err(error)) if status.is_success() => CallError::from_transport(error, idle_timeout),
        _ => {
            let (body, now) = (String::from_utf8_lossy(&body), SystemTime::now());
            ApiError::from_response(status.as_u16(), response.headers(), &body, now).into()
        }
    }
}
