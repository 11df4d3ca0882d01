//! Finds or makes a snapshot of a session's files as they are now.
//!
//! A running sandbox gets a temporary snapshot, so that this also works during a turn and takes
//! none of the session's checkpoints. Any other session's files are in its last checkpoint.

use std::time::Duration;

use berth_api::sandbox::v1::{
    BootCause, CompareSnapshotsRequest, DeleteSnapshotRequest, GetSandboxRequest,
    SnapshotSandboxRequest,
};
use berth_api::v1::Checkpoint;
use berth_shared::{duration, reason, status};
use tokio::sync::oneshot;
use tonic::Code;

use super::history::History;
use super::{Responses, call, connect, sandbox_error};
use crate::fleet;
use crate::ids::{self, SessionKey};
use crate::service::{Error, Result, Service};

/// How long the snapshot stays if this replica dies before it can delete it.
const LIFETIME: Duration = Duration::from_secs(60 * 60);

pub struct Present {
    /// `None` if the session has no files.
    pub checkpoint: Option<Checkpoint>,
    /// Dropping this deletes the temporary snapshot.
    _in_use: Option<oneshot::Sender<()>>,
}

impl Present {
    pub async fn of(service: &Service, session: &SessionKey) -> Result<Self> {
        let capture =
            async || Self::capture(service, session, &History::read(service, session).await?).await;
        match capture().await {
            // The sandbox was removed under the snapshot, so its files are in a checkpoint now.
            Err(Error::Sandbox(status)) if status.code() == Code::Aborted => capture().await,
            captured => captured,
        }
    }

    /// Sends nothing if the session has no files.
    pub async fn compare(
        &self,
        service: &Service,
        session: &SessionKey,
        request: CompareSnapshotsRequest,
    ) -> Result<Responses> {
        match &self.checkpoint {
            Some(now) => call(service, session, now, request).await,
            None => Ok(Box::pin(futures::stream::empty())),
        }
    }

    pub(super) async fn capture(
        service: &Service,
        session: &SessionKey,
        history: &History,
    ) -> Result<Self> {
        let last = Self { checkpoint: history.last(), _in_use: None };
        let Some(placed) = history.unparked_sandbox() else { return Ok(last) };
        let mut client = connect(service, placed.node.clone()).await?;
        let snapshot_id = format!("changes-{}", ids::generate());

        let (in_use, unused) = oneshot::channel();
        let delete = DeleteSnapshotRequest { snapshot_id: snapshot_id.clone() };
        let delete = fleet::request(&session.tenant, delete);
        let mut deleter = client.clone();
        tokio::spawn(async move {
            let _ = unused.await;
            drop(deleter.delete_snapshot(delete).await);
        });

        let save = SnapshotSandboxRequest {
            sandbox_id: placed.sandbox_id.clone(),
            snapshot_id,
            lifetime: Some(duration::to_proto(LIFETIME)),
            unless_same_as: history.last().unwrap_or_default().snapshot_id,
            verify: false,
        };
        // A sandbox that is gone, or has lost its files, will be made again from the checkpoint.
        let is_gone = |error: &tonic::Status| {
            let reason = status::reason(error);
            matches!(reason.as_deref(), Some(reason::FILES_LOST | reason::SANDBOX_NOT_FOUND))
        };
        let snapshot = match client.snapshot_sandbox(fleet::request(&session.tenant, save)).await {
            Err(error) if is_gone(&error) => return Ok(last),
            saved => saved.map_err(sandbox_error)?.into_inner().snapshot.unwrap_or_default(),
        };
        let get = GetSandboxRequest { sandbox_id: placed.sandbox_id.clone() };
        let sandbox = match client.get_sandbox(fleet::request(&session.tenant, get)).await {
            Err(error) if is_gone(&error) => return Ok(last),
            found => found.map_err(sandbox_error)?.into_inner().sandbox.unwrap_or_default(),
        };
        if sandbox.boot_cause() == BootCause::FilesLost {
            return Ok(last);
        }
        let checkpoint = Checkpoint {
            snapshot_id: snapshot.snapshot_id,
            snapshot_store_id: placed.snapshot_store_id.clone(),
        };
        Ok(Self { checkpoint: Some(checkpoint), _in_use: Some(in_use) })
    }
}
