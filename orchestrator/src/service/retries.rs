//! Request ids for clients that retry without one, and only say that a request is a retry.
//!
//! Each request is recorded under a new id before it runs, with the last answer that its client
//! reports having received. A retry with no identical request on record simply runs.
//!
//! Otherwise that request may be the retry's first attempt, or another request altogether. The retry
//! takes its id only if both report the same last answer, and if it was answered, only if they do
//! report one. Any other guess could start work twice or drop it, so the retry is refused.

use std::time::Duration;

use super::{Caller, Error, Result, Role, Service, checks};
use crate::ids;
use crate::store::Attempt;

/// A younger attempt may still be running for another client, so a retry waits for its outcome.
const RUNNING_TIME: Duration = Duration::from_secs(2);

pub struct Request<'a> {
    /// All that makes two requests the same, such as the key, the path and the body.
    pub parts: &'a [&'a [u8]],
    /// The id of the last request whose answer this client received, if it says.
    pub previous_id: &'a str,
    pub is_retry: bool,
}

/// Returns the request id to run the request with.
pub async fn begin(service: &Service, caller: &Caller, request: Request<'_>) -> Result<String> {
    let tenant = caller.authorize(Role::Run)?;
    let previous_id = checks::optional_id("cookie", request.previous_id)?;
    let attempt = Attempt {
        request_id: ids::generate(),
        fingerprint: service.keyring.masking().fingerprint(request.parts),
        previous_id: previous_id.map(Into::into).unwrap_or_default(),
    };
    let attempts = service.store.attempts();
    while request.is_retry
        && let Some(earlier) = attempts.closest(&tenant, &attempt).await?
    {
        let is_own = if earlier.is_answered {
            !attempt.previous_id.is_empty()
        } else {
            // The client may have given up on that attempt, and be retrying one that it made later.
            !attempts.has_later_answer(&tenant, &attempt, &earlier).await?
        };
        if !(is_own && earlier.has_same_previous) {
            return Err(Error::RetryAmbiguous);
        }
        if !earlier.is_answered && earlier.age < RUNNING_TIME {
            service.while_serving(tokio::time::sleep(RUNNING_TIME - earlier.age)).await?;
        } else if attempts.resume(&tenant, &earlier).await? {
            return Ok(earlier.request_id);
        }
    }
    let request_id = attempt.request_id.clone();
    attempts.add(&tenant, attempt).await?;
    Ok(request_id)
}

/// Call this before sending an answer that the client will not retry.
pub async fn finish(service: &Service, caller: &Caller, request_id: &str) -> Result<()> {
    let tenant = caller.authorize(Role::Run)?;
    Ok(service.store.attempts().mark_answered(&tenant, request_id).await?)
}
