//! How a call to a sandbox service, or the choice of one, can fail, and which failures are retried.

use std::error::Error as _;
use std::time::Duration;

use berth_shared::{reason, status};
use tonic::{Code, Status};

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The node answered with an error.
    #[error("{}", .0.message())]
    Refused(Status),
    /// The node did not answer. It may or may not have received the call.
    #[error(transparent)]
    Away(Away),
}

#[derive(Debug, thiserror::Error)]
pub enum Away {
    #[error(
        "the sandbox service {node:?} has been away for over {}; start it and try again ({cause})",
        humantime::format_duration(*.deadline)
    )]
    PastDeadline { node: String, deadline: Duration, cause: String },
    /// The caller chose not to wait for the deadline.
    #[error("the sandbox service {node:?} is not answering")]
    NotAnswering { node: String },
}

#[derive(Debug, thiserror::Error)]
pub enum PlacementError {
    #[error(
        "the sandbox service {node:?} takes no new sandboxes: it is draining; run `berth-sandbox drain --undo`"
    )]
    Draining { node: String },
    #[error("the sandbox service {node:?} takes no new sandboxes: {engine_error}")]
    EngineDown { node: String, engine_error: String },
    #[error(
        "no sandbox service{} can be used; start `berth-sandbox serve`, or check --sandbox ({})",
        if *.needs_checkpoint { " that holds the session's checkpoint" } else { "" },
        .problems.join("; ")
    )]
    NoNode { needs_checkpoint: bool, problems: Vec<String> },
}

#[derive(Debug, thiserror::Error)]
#[error("no sandbox service that holds the checkpoint is answering")]
pub struct NoReader;

/// Which failures [`super::Fleet::call_with`] retries.
#[derive(Clone, Copy)]
pub enum Retry {
    /// Every failure for which [`is_transient`] holds.
    Transient,
    /// The same, except when the service accepted the call and gave a reason for `UNAVAILABLE`.
    /// For callers that have their own back-off.
    Unanswered,
}

impl Retry {
    pub(super) fn applies_to(self, status: &Status) -> bool {
        let gave_reason = || {
            status.code() == Code::Unavailable
                && status::reason(status).is_some_and(|reason| reason != reason::TOO_MANY_CALLS)
        };
        match self {
            Self::Transient => is_transient(status),
            Self::Unanswered => is_transient(status) && !gave_reason(),
        }
    }
}

impl CallError {
    pub fn reason(&self) -> Option<String> {
        match self {
            Self::Refused(status) => status::reason(status),
            Self::Away(_) => None,
        }
    }

    pub fn has_reason(&self, reason: &str) -> bool {
        self.reason().as_deref() == Some(reason)
    }

    /// Whether the node accepts no new sandbox now, though another might.
    pub fn is_full_or_closed(&self) -> bool {
        matches!(self, Self::Refused(status) if status.code() == Code::ResourceExhausted)
            || self.has_reason(reason::DRAINING)
            || self.has_reason(reason::ENGINE_UNAVAILABLE)
    }
}

/// Whether the service failed to handle the call, as opposed to rejecting it.
pub fn is_transient(status: &Status) -> bool {
    const REJECTIONS: [&str; 4] = [
        reason::DRAINING,
        reason::ENGINE_UNAVAILABLE,
        reason::OUTCOME_UNKNOWN,
        reason::SNAPSHOT_STORE_UNAVAILABLE,
    ];
    let reason = status::reason(status);
    let is_rejection = reason.as_deref().is_some_and(|reason| REJECTIONS.contains(&reason));
    status.source().is_some()
        || reason.as_deref() == Some(reason::TOO_MANY_CALLS)
        || (matches!(status.code(), Code::Unavailable | Code::Cancelled) && !is_rejection)
}

#[cfg(test)]
mod tests {
    use berth_shared::status::with_reason;

    use super::*;

    #[test]
    fn a_caller_with_its_own_backoff_gets_any_reason_that_the_service_gives() {
        let unavailable = |reason| with_reason(Code::Unavailable, reason, "no");
        for (status, retried) in [
            (Status::unavailable("restarting"), [true, true]),
            (unavailable(reason::TOO_MANY_CALLS), [true, true]),
            (unavailable("SOMETHING_ELSE"), [true, false]),
            (unavailable(reason::DRAINING), [false, false]),
            (Status::not_found("no"), [false, false]),
        ] {
            let found =
                [Retry::Transient, Retry::Unanswered].map(|retry| retry.applies_to(&status));
            assert_eq!(found, retried, "{status:?}");
        }
    }
}
