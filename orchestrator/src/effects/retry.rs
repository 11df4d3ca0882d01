//! Retries store calls while the database is unavailable.
//!
//! There is no limit on attempts. An effect's result could not be committed during an outage
//! either, so failing early would only turn a delay into an error.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use tokio_util::sync::CancellationToken;

use crate::store;

const DELAY: Duration = Duration::from_millis(200);

/// Repeats `attempt` until it succeeds, or fails with an error that `is_outage` rejects.
pub async fn during_outage<T, E, F>(
    attempt: impl FnMut() -> F,
    is_outage: impl FnMut(&E) -> bool,
) -> Result<T, E>
where
    F: Future<Output = Result<T, E>>,
{
    let backoff = ConstantBuilder::new().with_delay(DELAY).without_max_times();
    attempt.retry(backoff).when(is_outage).await
}

/// Like [`during_outage`], but returns the database's error once `cancel` has fired.
pub async fn until_cancelled<T, F>(
    cancel: &CancellationToken,
    attempt: impl FnMut() -> F,
) -> store::Result<T>
where
    F: Future<Output = store::Result<T>>,
{
    let is_outage =
        |error: &store::Error| matches!(error, store::Error::Database(_)) && !cancel.is_cancelled();
    during_outage(attempt, is_outage).await
}
