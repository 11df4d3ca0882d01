//! The effect that saves a session's files.

use berth_api::sandbox::v1::{BootCause, GetSandboxRequest, SnapshotSandboxRequest};
use berth_api::v1::CheckpointPurpose;
use berth_machine::{Checkpoint, Location, Outcome, SandboxFault, Saved};
use berth_shared::status;
use tonic::{Code, Status};

use super::Job;
use crate::fleet::{CallError, reason};

const VOLUMES_REMOVED: &str = "the sandbox's volumes were removed";

pub async fn save(
    job: Job,
    sandbox: Location,
    snapshot_id: String,
    previous: Option<Checkpoint>,
    purpose: CheckpointPurpose,
) -> Outcome {
    let request = SnapshotSandboxRequest {
        sandbox_id: sandbox.sandbox_id.clone(),
        snapshot_id,
        unless_same_as: previous.unwrap_or_default().snapshot_id,
        verify: purpose == CheckpointPurpose::Release,
        lifetime: None,
    };
    let result = match snapshot(&job, &sandbox.node, request).await {
        Ok(Some(saved)) => Ok(saved),
        Ok(None) => Err(SandboxFault::Gone(VOLUMES_REMOVED.into())),
        // The node may come back with the only copy. Only a call that needs the sandbox gives it up.
        Err(CallError::Away(error)) => Err(SandboxFault::Broken(error)),
        Err(error) => Err(job.fault(&sandbox, &error)),
    };
    if let Err(fault) = &result {
        metrics::counter!("berth_checkpoint_failures_total").increment(1);
        tracing::warn!(error = fault.clone().into_message(), "could not checkpoint");
    }
    Outcome::Checkpointed(result)
}

/// `None` if the sandbox has lost its files. A snapshot of it must not replace the last good one.
async fn snapshot(
    job: &Job,
    node: &str,
    request: SnapshotSandboxRequest,
) -> Result<Option<Saved>, CallError> {
    let (sandbox_id, snapshot_id) = (request.sandbox_id.clone(), request.snapshot_id.clone());
    let saved = job.call(node, request, |mut client, save| async move {
        client.snapshot_sandbox(save).await.map_err(as_answer)
    });
    let snapshot = match saved.await {
        Err(error) if error.reason().as_deref() == Some(reason::FILES_LOST) => return Ok(None),
        saved => saved?.snapshot.unwrap_or_default(),
    };
    let get = GetSandboxRequest { sandbox_id };
    let now = job.call(node, get, |mut client, get| async move { client.get_sandbox(get).await });
    if now.await?.sandbox.unwrap_or_default().boot_cause() == BootCause::FilesLost {
        return Ok(None);
    }
    let unchanged = snapshot.snapshot_id != snapshot_id;
    let added_bytes = if unchanged { 0 } else { snapshot.added_bytes };
    Ok(Some(Saved { unchanged, added_bytes, left_out: snapshot.left_out }))
}

/// A service that gives a reason has answered. The session retries that with back-off, where the
/// fleet would repeat the call at once.
fn as_answer(refusal: Status) -> Status {
    match status::reason(&refusal) {
        Some(reason) if refusal.code() == Code::Unavailable => {
            status::with_reason(Code::Aborted, &reason, refusal.message())
        }
        _ => refusal,
    }
}
