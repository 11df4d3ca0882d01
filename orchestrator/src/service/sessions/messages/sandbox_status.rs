//! Asks after an idle session's sandbox before a message is stored.
//!
//! Its container may have stopped without the session knowing, as when the machine restarts. The
//! model must hear of that before it sends a command that relies on the old shell's directory.

use std::time::Duration;

use berth_api::sandbox::v1::{BootCause, GetSandboxRequest};
use berth_api::v1::SessionState;
use berth_machine::SandboxStatus;
use tokio::time::timeout;

use crate::fleet;
use crate::service::Service;
use crate::store::StoredSession;

const NODE_TIMEOUT: Duration = Duration::from_millis(500);

/// `None` leaves any reset to be found by the turn's first sandbox call.
pub async fn fetch(service: &Service, session: &StoredSession) -> Option<SandboxStatus> {
    let StoredSession { key, summary, .. } = session;
    let is_idle = summary.state() == SessionState::Idle;
    let placed = summary.sandbox.as_ref().filter(|sandbox| is_idle && sandbox.running)?;
    let request = GetSandboxRequest { sandbox_id: placed.sandbox_id.clone() };
    let request = fleet::request(&key.tenant, request);
    let answer = async { service.fleet.reach(&placed.node).await.get_sandbox(request).await };
    let sandbox = timeout(NODE_TIMEOUT, answer).await.ok()?.ok()?.into_inner().sandbox?;
    // The notice of a reset would say that the files are still there.
    let has_files = sandbox.boot_cause() != BootCause::FilesLost;
    has_files
        .then_some(SandboxStatus { boot_id: sandbox.boot_id, last_sequence: summary.last_sequence })
}
