//! Request ids for clients that retry without one, and only say that a request is a retry.
//!
//! Each request is recorded under a new id before it runs. A retry takes the id of an identical
//! request that was never answered, so it finishes that work instead of repeating it.
//!
//! An identical request that was answered may be this one's first attempt, whose answer was lost,
//! or another request altogether. Guessing would either start work twice or drop it, so the retry is
//! refused. A client that reports the last answer it received avoids that: its earlier requests
//! are ruled out, and one sent with the same report is known to be its own.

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
        if earlier.is_answered && !earlier.has_same_previous {
            return Err(Error::RetryAmbiguous);
        }
        // The client may have given up on that attempt, and be retrying the one that it made next.
        if !earlier.is_answered
            && earlier.has_same_previous
            && attempts.has_later_answer(&tenant, &attempt, &earlier).await?
        {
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
