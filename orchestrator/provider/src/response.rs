//! Reads the HTTP response to a model call, as a stream of events or as an error.

use std::time::{Duration, SystemTime};

use reqwest::Response;
use reqwest::header::CONTENT_TYPE;

use crate::Reply;
use crate::draft::Draft;
use crate::error::{ApiError, CallError};
use crate::protocol::Protocol;
use crate::sse::Events;

const MAX_ERROR_BYTES: usize = 64 << 10;
/// How long a connection gets to finish its body after the last event, so that it can be reused.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) async fn read(
    mut response: Response,
    protocol: Protocol,
    idle_timeout: Duration,
    draft: &mut Draft<'_>,
) -> Result<Reply, CallError> {
    let transport = |error| CallError::from_transport(error, idle_timeout);
    if !is_stream(&response) {
        return Err(read_error(response).await.into());
    }

    let mut events = Events::new();
    while let Some(chunk) = response.chunk().await.map_err(transport)? {
        events.push(&chunk);
        while let Some(data) = events.next()? {
            protocol.decode(&data, draft)?;
            if draft.ended {
                let drain = async move { while let Ok(Some(_)) = response.chunk().await {} };
                tokio::spawn(tokio::time::timeout(DRAIN_TIMEOUT, drain));
                return draft.finish(protocol);
            }
        }
    }
    draft.finish(protocol)
}

fn is_stream(response: &Response) -> bool {
    let media_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let is_document = |name: &str| name.contains("application/json") || name.contains("text/html");
    response.status().is_success() && !media_type.is_some_and(is_document)
}

async fn read_error(mut response: Response) -> ApiError {
    let mut body = Vec::new();
    while body.len() < MAX_ERROR_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend_from_slice(&chunk);
    }
    let status = response.status().as_u16();
    let body = String::from_utf8_lossy(&body);
    ApiError::from_response(status, response.headers(), &body, SystemTime::now())
}
