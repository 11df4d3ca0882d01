//! Calls that stay open for as long as a person likes: terminals and forwarded connections.
//!
//! They have limits of their own, so that they cannot use up the calls that commands need.

use std::sync::Arc;

use berth_wire::message::{self, Attach};
use tokio::sync::Semaphore;

use super::{Call, Link, LinkError};

const MAX_ATTACHMENTS: usize = 64;
/// Each stalled connection holds up to 3 MiB of the service's memory, and 1 MiB of the sandbox's.
const MAX_FORWARDS: usize = 256;

pub(super) struct Limits {
    attachments: Arc<Semaphore>,
    forwards: Arc<Semaphore>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            attachments: Arc::new(Semaphore::new(MAX_ATTACHMENTS)),
            forwards: Arc::new(Semaphore::new(MAX_FORWARDS)),
        }
    }
}

impl Link {
    pub async fn attach_terminal(&self, request: Attach) -> Result<Call, LinkError> {
        let full = LinkError::Full { limit: MAX_ATTACHMENTS, what: "clients of its terminals" };
        let permit = self.shared.attached.attachments.clone().try_acquire_owned();
        let request = message::Call::AttachTerminal(request);
        Call::start(&self.shared, request, Some(permit.map_err(|_| full)?)).await
    }

    pub async fn forward_port(&self, port: u16) -> Result<Call, LinkError> {
        let full = LinkError::Full { limit: MAX_FORWARDS, what: "forwarded connections" };
        let permit = self.shared.attached.forwards.clone().try_acquire_owned();
        let request = message::Call::ForwardPort(port.into());
        Call::start(&self.shared, request, Some(permit.map_err(|_| full)?)).await
    }
}
