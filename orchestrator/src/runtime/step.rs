//! Runs one step of background maintenance. A step that fails or panics stops neither the other
//! steps nor the process, so one corrupt row cannot take every replica down in turn.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use anyhow::anyhow;
use futures::FutureExt;
use tokio::time::timeout;

/// How long one call or one batch may delay the sweep.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Logs and counts a failure. The next sweep finds the work again.
pub async fn run<E: Into<anyhow::Error>>(step: impl Future<Output = Result<(), E>>) {
    let error = match AssertUnwindSafe(step).catch_unwind().await {
        Ok(Ok(())) => return,
        Ok(Err(error)) => error.into(),
        Err(_panic) => anyhow!("the step panicked"),
    };
    metrics::counter!("berth_sweep_failures_total").increment(1);
    tracing::warn!(
        error = format!("{error:#}"),
        "a step of the sweep failed; the next sweep tries again"
    );
}

/// As [`run`], but the step fails after [`TIMEOUT`].
pub async fn run_with_timeout(step: impl Future<Output = anyhow::Result<()>>) {
    run(async { timeout(TIMEOUT, step).await? }).await;
}
