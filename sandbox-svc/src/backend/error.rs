//! The backend's errors, grouped by what the caller can do about them.

use std::sync::Arc;
use std::time::Duration;

use berth_wire::message::Fault;

use crate::link::LinkError;

/// The platform's own explanation. It is shown to people, and callers never inspect it.
type Cause = Arc<dyn std::error::Error + Send + Sync>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum BackendError {
    /// The platform did not answer. The same call may succeed later.
    #[error("{0}")]
    Unreachable(Cause),
    /// The platform answered with an error.
    #[error("{0}")]
    Refused(Cause),
    /// The platform would not enforce a container's limits, so nothing was started.
    #[error("{0}")]
    LimitsNotEnforced(Cause),
    /// The operator's network has addresses that sandboxes may not reach.
    #[error("{0}")]
    NetworkNotAllowed(Cause),
    /// The image cannot be found or fetched, or the tenant may not use it.
    #[error("{0}")]
    ImageUnavailable(Cause),
    #[error("the set-up's {step} step {failure}. Its log ends:\n{log}")]
    SetupFailed { step: &'static str, failure: StepFailure, log: String },
    #[error(
        "the guest did not start in the image '{image}' ({cause}); \
         it needs a Linux image with sh, built for this processor"
    )]
    GuestDidNotStart { image: String, cause: LinkError },
    /// The guest cannot serve this user or work folder, and says why.
    #[error("{}", .0.message)]
    GuestRefused(Fault),
}

/// How a setup's step failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StepFailure {
    #[error("did not start: the image must be for Linux and for this processor")]
    DidNotStart,
    #[error("exited with status {0}")]
    Exited(i64),
    #[error("ran past --build-timeout ({})", humantime::format_duration(*.0))]
    TimedOut(Duration),
    #[error("changed {0}, a VOLUME of the image, where a build keeps nothing; use another folder")]
    ChangedVolume(String),
}

/// Why a sandbox's running guest could not be connected to.
#[derive(Debug)]
pub enum ReconnectError {
    /// No container is running on the files.
    NotRunning,
    /// The container is running, but the handshake with its guest failed.
    Guest(LinkError),
    /// The platform failed, so nothing is known about the guest.
    Backend(BackendError),
}
