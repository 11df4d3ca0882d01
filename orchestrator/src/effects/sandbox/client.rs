//! Calls a sandbox service on behalf of an effect, and says what a failed call means for the
//! session's sandbox.

use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use berth_api::sandbox::v1::UploadRequest;
use berth_api::v1::SandboxPlaced;
use berth_machine::{Location, SandboxFault};
use berth_shared::status;
use bytes::Bytes;
use futures::future::BoxFuture;
use tonic::{Request, Response, Status};

use crate::effects::Job;
use crate::fleet::{CallError, Client, Fleet, Retry, reason};

/// A full node with no idle sandbox may have one that is being deleted or is finishing its
/// checkpoint, so the call is retried for a short while.
const CAPACITY_BACKOFF: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(250)).with_max_times(12);
const NONE_TO_PARK: &str = "None could be parked: each is busy, or its files cannot be saved; \
    `berth doctor` checks the snapshot store";
const UPLOAD_CHUNK_BYTES: usize = 1 << 20;

/// Parks an idle sandbox on the named node. Yields false if none could be parked.
pub type FreeCapacity = Arc<dyn Fn(String) -> BoxFuture<'static, bool> + Send + Sync>;

#[derive(Clone)]
pub struct SandboxClient {
    fleet: Arc<Fleet>,
    free_capacity: FreeCapacity,
}

impl SandboxClient {
    pub fn new(fleet: Arc<Fleet>, free_capacity: FreeCapacity) -> Self {
        Self { fleet, free_capacity }
    }

    /// For calls that must not park other sandboxes.
    pub fn fleet(&self) -> &Arc<Fleet> {
        &self.fleet
    }

    /// Makes an idempotent call, and retries it until the node answers. If the node is at
    /// capacity, idle sandboxes are parked to free some.
    pub async fn call<M: Clone, T, F>(
        &self,
        job: &Job,
        node: &str,
        message: M,
        rpc: impl Fn(Client, Request<M>) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.call_with(Retry::Transient, job, node, message, rpc).await
    }

    /// Like [`Self::call`], with a choice of which failures to retry.
    pub async fn call_with<M: Clone, T, F>(
        &self,
        retry: Retry,
        job: &Job,
        node: &str,
        message: M,
        rpc: impl Fn(Client, Request<M>) -> F,
    ) -> Result<T, CallError>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let attempt = |client| rpc(client, job.request(message.clone()));
        let park_until_accepted = || async {
            loop {
                let result = self.fleet.call_with(retry, node, attempt).await;
                let is_full = result.as_ref().is_err_and(needs_capacity);
                if !is_full || !(self.free_capacity)(node.into()).await {
                    return result;
                }
            }
        };
        match park_until_accepted.retry(CAPACITY_BACKOFF).when(needs_capacity).await {
            Err(CallError::Refused(full)) if asks_to_park(&full) => {
                let message = format!("{}. {NONE_TO_PARK}", full.message());
                let details = full.details().to_vec().into();
                Err(CallError::Refused(Status::with_details(full.code(), message, details)))
            }
            result => result.map(Response::into_inner),
        }
    }

    /// Uploads `data` to the sandbox and path that `header` names.
    pub async fn upload(
        &self,
        job: &Job,
        node: &str,
        header: UploadRequest,
        data: &Bytes,
    ) -> Result<(), CallError> {
        let chunk = |chunk| UploadRequest { data: data.slice_ref(chunk), ..Default::default() };
        let mut messages = vec![header];
        messages.extend(data.chunks(UPLOAD_CHUNK_BYTES).map(chunk));
        let upload = |mut client: Client| {
            let request = job.request(futures::stream::iter(messages.clone()));
            async move { client.upload(request).await }
        };
        self.fleet.call(node, upload).await.map(drop)
    }

    /// What a failed call means for the sandbox. An unreachable node is given up only if the
    /// session can move to another.
    pub fn fault(&self, sandbox: &Location, error: &CallError) -> SandboxFault {
        let is_gone = match error {
            CallError::Away(_) => {
                self.fleet.has_migration_target(&sandbox.node, &sandbox.snapshot_store_id)
            }
            CallError::Refused(_) => error.has_reason(reason::SANDBOX_NOT_FOUND),
        };
        if is_gone {
            SandboxFault::Gone(error.to_string())
        } else {
            SandboxFault::Broken(error.to_string())
        }
    }

    /// Like [`Self::fault`] for a sandbox that is being created, which another node may accept.
    pub fn placement_fault(&self, placed: &SandboxPlaced, error: &CallError) -> SandboxFault {
        if error.is_full_or_closed() {
            SandboxFault::Gone(error.to_string())
        } else {
            self.fault(&placed.into(), error)
        }
    }
}

fn needs_capacity(error: &CallError) -> bool {
    matches!(error, CallError::Refused(status) if asks_to_park(status))
}

fn asks_to_park(status: &Status) -> bool {
    status::remedy(status).as_deref() == Some(reason::PARK_ANOTHER)
}
