//! Reads an HTTP response, to parse it or to show it to the client that validates a grant.

use berth_api::v1::FailedResponse;
use reqwest::Response;
use reqwest::header::CONTENT_TYPE;

pub const MAX_BODY_BYTES: usize = 256 << 10;

/// Nothing is masked yet. A body over the limit is left out whole, since it might be cut in a token.
pub async fn capture(mut response: Response) -> reqwest::Result<FailedResponse> {
    let content_type = response.headers().get(CONTENT_TYPE).and_then(|it| it.to_str().ok());
    let head = FailedResponse {
        status: response.status().as_u16().into(),
        content_type: content_type.unwrap_or_default().into(),
        ..Default::default()
    };
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_BODY_BYTES {
            return Ok(FailedResponse { body_truncated: true, ..head });
        }
    }
    Ok(FailedResponse { body: String::from_utf8_lossy(&body).into(), ..head })
}
