//! The temporary snapshots and sandbox of one evaluation. Every call here is safe to repeat.

use std::time::Duration;

use berth_api::sandbox::v1::{
    ComposeSnapshotRequest, CreateSandboxRequest, GetSandboxRequest, Sandbox,
    SnapshotSandboxRequest,
};
use berth_api::v1::Environment;
use berth_machine::features::outcomes::Origin;
use berth_shared::duration;
use tonic::{Request, Response, Status};

use super::Failure;
use crate::effects::Job;
use crate::effects::sandbox::{SandboxClient, container_spec};
use crate::fleet::{CallError, Client, reason};

pub struct Copy<'a> {
    pub sandboxes: &'a SandboxClient,
    pub job: &'a Job,
    pub node: &'a str,
    pub id: &'a str,
    pub origin: &'a Origin,
}

/// The snapshot of the session's files, and the one that the copy starts from.
pub fn snapshot_ids(copy_id: &str) -> [String; 2] {
    ["work", "start"].map(|part| format!("{copy_id}-{part}"))
}

impl Copy<'_> {
    /// Empty if the outcome began with only the image's files.
    pub fn baseline_id(&self) -> String {
        self.origin.baseline.clone().unwrap_or_default().snapshot_id
    }

    /// Saves the session's files, and returns the snapshot's id.
    pub async fn save_work(&self, lifetime: Duration) -> Result<String, CallError> {
        let [snapshot_id, _] = snapshot_ids(self.id);
        let request = SnapshotSandboxRequest {
            sandbox_id: self.origin.source.sandbox_id.clone(),
            snapshot_id: snapshot_id.clone(),
            lifetime: Some(duration::to_proto(lifetime)),
            ..Default::default()
        };
        let save =
            |mut client: Client, request| async move { client.snapshot_sandbox(request).await };
        self.call_source(request, save).await.map(|_| snapshot_id)
    }

    /// Returns the positions of the files that did not match their digests.
    pub async fn compose(&self, request: ComposeSnapshotRequest) -> Result<Vec<i32>, CallError> {
        let compose =
            |mut client: Client, request| async move { client.compose_snapshot(request).await };
        Ok(self.call_source(request, compose).await?.skipped)
    }

    pub async fn create(
        &self,
        snapshot_id: String,
        environment: Environment,
        lifetime: Duration,
    ) -> Result<Sandbox, Failure> {
        let Self { sandboxes, job, node, .. } = *self;
        let request = CreateSandboxRequest {
            sandbox_id: self.id.into(),
            snapshot_id,
            lifetime: Some(duration::to_proto(lifetime)),
            ..container_spec(environment)
        };
        let create =
            |mut client: Client, request| async move { client.create_sandbox(request).await };
        let created = if self.origin.may_park {
            self.call(request, create).await
        } else {
            let attempt = |client| create(client, job.request(request.clone()));
            sandboxes.fleet().call(node, attempt).await.map(Response::into_inner)
        };
        let sandbox = match created {
            Ok(created) => created.sandbox,
            // No earlier driver can have started a check on this node.
            Err(error @ CallError::Away(_)) if job.is_first => {
                return Err(Failure::NodeUnavailable(error));
            }
            Err(error) if error.is_full_or_closed() => {
                // A copy that already exists may be running a check, which must finish there.
                let get = GetSandboxRequest { sandbox_id: self.id.into() };
                match self
                    .call(get, |mut client, get| async move { client.get_sandbox(get).await })
                    .await
                {
                    Err(absent) if absent.has_reason(reason::SANDBOX_NOT_FOUND) => {
                        return Err(Failure::NodeUnavailable(error));
                    }
                    found => found?.sandbox,
                }
            }
            Err(error) => return Err(error.into()),
        };
        Ok(sandbox.unwrap_or_default())
    }

    /// Calls the copy's node.
    pub async fn call<M: Clone, T, F>(
        &self,
        message: M,
        rpc: impl Fn(Client, Request<M>) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.sandboxes.call(self.job, self.node, message, rpc).await
    }

    /// Calls the node of the session's sandbox, which is sure to have its image.
    pub async fn call_source<M: Clone, T, F>(
        &self,
        message: M,
        rpc: impl Fn(Client, Request<M>) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.sandboxes.call(self.job, &self.origin.source.node, message, rpc).await
    }
}
