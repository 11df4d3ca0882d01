//! What can go wrong with the Docker engine, and how each case appears as a [`BackendError`].
//! Docker's status codes go no further than this folder.

use std::sync::Arc;

use super::images::ImageError;
use crate::backend::{BackendError, ReconnectError};

pub type Result<T, E = EngineError> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    #[error(
        "the Docker engine at {host} does not answer ({cause}); \
         start it, or point DOCKER_HOST at one that this user may reach"
    )]
    Unreachable { host: String, cause: String },
    #[error("the Docker engine refused: {message}")]
    Refused { status: u16, message: String },
    #[error(
        "the Docker engine does not enforce a container's limits ({}), so no sandbox is started \
         on it; enable the kernel's memory, pids and cpu control groups, and for a rootless engine \
         delegate them to its user",
        .evidence.join("; ")
    )]
    LimitsDiscarded { evidence: Vec<String> },
    #[error(
        "a container on the Docker network '{network}' would reach {subnet}, which \
         --allow-private-range does not cover; allow that range, or leave out --open-network and \
         --build-network to use the proxy"
    )]
    NetworkNotAllowed { network: String, subnet: ipnet::IpNet },
    #[error(transparent)]
    Image(#[from] ImageError),
}

impl EngineError {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused { status: 404, .. })
    }

    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused { status: 409, .. })
    }
}

impl From<EngineError> for BackendError {
    fn from(error: EngineError) -> Self {
        match error {
            EngineError::Unreachable { .. } => Self::Unreachable(Arc::new(error)),
            EngineError::Refused { .. } => Self::Refused(Arc::new(error)),
            EngineError::LimitsDiscarded { .. } => Self::LimitsNotEnforced(Arc::new(error)),
            EngineError::NetworkNotAllowed { .. } => Self::NetworkNotAllowed(Arc::new(error)),
            EngineError::Image(_) => Self::ImageUnavailable(Arc::new(error)),
        }
    }
}

impl From<EngineError> for ReconnectError {
    fn from(error: EngineError) -> Self {
        Self::Backend(error.into())
    }
}
