//! Formats why a turn waits for its model, and until when.

use std::time::{Duration, SystemTime};

use berth_api::v1::{ModelFailure, ModelWait, Retry};
use prost_types::Timestamp;

use super::time;

/// The line for a model call that gave no reply at `failed_at`. `subject` says which call it was.
pub(super) fn failure(
    subject: &str,
    kind: ModelFailure,
    error: &str,
    retry: Option<Retry>,
    failed_at: Option<Timestamp>,
) -> String {
    if kind == ModelFailure::Queued {
        return format!("[{error}]");
    }
    let instant = |time: Option<Timestamp>| SystemTime::try_from(time?).ok();
    let wait = || instant(retry?.time)?.duration_since(instant(failed_at)?).ok();
    let next = wait().map(|wait| {
        let whole_seconds = Duration::from_secs(wait.as_secs_f64().round().max(1.0) as u64);
        format!("\n[trying again in {}]", humantime::format_duration(whole_seconds))
    });
    format!("[{subject}: {error}]{}", next.unwrap_or_default())
}

pub fn model_wait(wait: &ModelWait) -> String {
    format!("until {}: {}", time(wait.retry.and_then(|retry| retry.time)), wait.reason)
}
