//! The effect that saves a session's files.

use berth_api::sandbox::v1::{BootCause, GetSandboxRequest, SnapshotSandboxRequest};
use berth_api::v1::CheckpointPurpose;
use berth_machine::{Checkpoint, Location, Outcome, SandboxFault, Saved};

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
    let is_release = purpose == CheckpointPurpose::Release;
    let request = SnapshotSandboxRequest {
        sandbox_id: sandbox.sandbox_id.clone(),
        snapshot_id,
        unless_same_as: previous.unwrap_or_default().snapshot_id,
        verify: is_release,
        lifetime: None,
    };
    let result = match snapshot(&job, &sandbox.node, request).await {
        Ok(Some(saved)) => Ok(saved),
        Ok(None) => Err(SandboxFault::Gone(VOLUMES_REMOVED.into())),
        // The node may come back with the only copy, and nobody is waiting to move on.
        Err(CallError::Away(error)) if !is_release => Err(SandboxFault::Broken(error)),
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
    let saved = job
        .call(node, request, |mut client, save| async move { client.snapshot_sandbox(save).await });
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
