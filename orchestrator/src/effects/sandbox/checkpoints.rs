//! Saves a session's files as a checkpoint. A sandbox that has lost its files is never reported as
//! saved, since its snapshot would replace the last good checkpoint.

use berth_api::sandbox::v1::{BootCause, GetSandboxRequest, Snapshot, SnapshotSandboxRequest};
use berth_api::v1::CheckpointPurpose;
use berth_machine::{Checkpoint, EffectResult, Location, SandboxFault, Saved};

use super::SandboxClient;
use super::lifecycle::files_lost;
use crate::effects::Job;
use crate::fleet::{CallError, Client, Retry, reason};

pub struct Checkpoints {
    sandboxes: SandboxClient,
}

impl Checkpoints {
    pub fn new(sandboxes: &SandboxClient) -> Self {
        Self { sandboxes: sandboxes.clone() }
    }

    pub async fn save(
        &self,
        job: &Job,
        sandbox: Location,
        snapshot_id: String,
        previous: Option<Checkpoint>,
        purpose: CheckpointPurpose,
    ) -> EffectResult {
        let request = SnapshotSandboxRequest {
            sandbox_id: sandbox.sandbox_id.clone(),
            snapshot_id,
            unless_same_as: previous.unwrap_or_default().snapshot_id,
            verify: purpose == CheckpointPurpose::Release,
            lifetime: None,
        };
        let result = match self.snapshot(job, &sandbox.node, request).await {
            Ok(Some(saved)) => Ok(saved),
            Ok(None) => Err(files_lost()),
            // The node may return with the only copy of the files, so a checkpoint does not give
            // the sandbox up. Only a tool call that needs the sandbox does.
            Err(CallError::Away(away)) => Err(SandboxFault::Broken(away.to_string())),
            Err(error) => Err(self.sandboxes.fault(&sandbox, &error)),
        };
        if let Err(fault) = &result {
            metrics::counter!("berth_checkpoint_failures_total").increment(1);
            tracing::warn!(error = fault.clone().into_message(), "could not checkpoint");
        }
        EffectResult::Checkpointed(result)
    }

    /// `None` if the sandbox has lost its files.
    async fn snapshot(
        &self,
        job: &Job,
        node: &str,
        request: SnapshotSandboxRequest,
    ) -> Result<Option<Saved>, CallError> {
        let get = GetSandboxRequest { sandbox_id: request.sandbox_id.clone() };
        let snapshot_id = request.snapshot_id.clone();
        let save =
            |mut client: Client, request| async move { client.snapshot_sandbox(request).await };
        // The machine retries a failed checkpoint with back-off. The fleet would retry it at once.
        let saved = self.sandboxes.call_with(Retry::Unanswered, job, node, request, save);
        let snapshot = match saved.await {
            Err(error) if error.has_reason(reason::FILES_LOST) => return Ok(None),
            saved => saved?.snapshot.unwrap_or_default(),
        };
        let current = self.sandboxes.call(job, node, get, |mut client, request| async move {
            client.get_sandbox(request).await
        });
        let current = current.await?.sandbox.unwrap_or_default();
        if current.boot_cause() == BootCause::FilesLost {
            return Ok(None);
        }
        let unchanged = snapshot.snapshot_id != snapshot_id;
        let added_bytes = if unchanged { 0 } else { snapshot.added_bytes };
        let replacement_boot_id =
            if current.container_lost { current.boot_id } else { String::new() };
        let Snapshot { size_bytes, left_out, .. } = snapshot;
        Ok(Some(Saved { unchanged, added_bytes, size_bytes, left_out, replacement_boot_id }))
    }
}
