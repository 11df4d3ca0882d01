//! The checkpoints that fork, rewind and archive depend on: finding the one for a point in a
//! session's log, having the current files saved, and verifying one before it is restored.

use berth_api::sandbox::v1::CheckSnapshotRequest;
use berth_api::v1::{Checkpoint, CheckpointPurpose, CheckpointRequested};
use berth_machine::Command;
use berth_machine::history::{Search, Target};
use tonic::Code;

use crate::fleet::{self, CallError};
use crate::ids::SessionKey;
use crate::service::error::SandboxOutage;
use crate::service::{Error, Result, Service, inbox};

/// Searches the log, as it is now, for `target`.
pub async fn search(service: &Service, session: &SessionKey, target: Target) -> Result<Search> {
    let mut search = Search::new(target);
    service.store.log().replay(&session.id, 0, |event| search.apply(event)).await?;
    Ok(search)
}

/// Like [`search`], but also waits for a checkpoint of the target's files if one can still be made.
pub async fn search_and_save(
    service: &Service,
    session: &SessionKey,
    target: Target,
) -> Result<Search> {
    let mut search = search(service, session, target).await?;
    if search.needs_checkpoint() {
        match save(service, session, &mut search, CheckpointPurpose::Unspecified).await {
            // The session has become busy. A new turn first saves the files from before it.
            Err(Error::TurnRunning | Error::WorkspaceInUse) => {}
            saved => saved?,
        }
    }
    wait_until_settled(service, session, &mut search).await?;
    Ok(search)
}

/// Waits for any checkpoint under way that is to hold the present files.
pub async fn wait_for_present(service: &Service, session: &SessionKey) -> Result<()> {
    wait_until_settled(service, session, &mut Search::new(Target::Present)).await
}

/// Returns once the sandbox can be deleted without losing files. `present` is the result of a
/// [`search`] for the present.
pub async fn save_for_release(
    service: &Service,
    session: &SessionKey,
    mut present: Search,
) -> Result<()> {
    save(service, session, &mut present, CheckpointPurpose::Release).await
}

async fn save(
    service: &Service,
    session: &SessionKey,
    search: &mut Search,
    purpose: CheckpointPurpose,
) -> Result<()> {
    let command = Command::Save(CheckpointRequested { purpose: purpose.into() });
    let requested_at = inbox::send(service, session, command).await?.taken_at.unwrap_or_default();
    wait_until_settled(service, session, search).await?;
    match search.save_error_since(requested_at) {
        Some(cause) => Err(Error::FilesNotSaved(cause.into())),
        None => Ok(()),
    }
}

/// Follows the log until no work in progress can change which files the target has.
async fn wait_until_settled(
    service: &Service,
    session: &SessionKey,
    search: &mut Search,
) -> Result<()> {
    let mut updates = service.store.bus().watch_session(&session.id, false);
    loop {
        service.store.log().replay(&session.id, search.head(), |event| search.apply(event)).await?;
        if !search.is_settling() {
            return Ok(());
        }
        // Fails if the session has been deleted.
        service.store.sessions().summary(&session.id).await?;
        service.while_serving(updates.next()).await?;
    }
}

/// Has a sandbox service read the whole checkpoint, so that a damaged one never replaces good files.
pub async fn verify(
    service: &Service,
    session: &SessionKey,
    checkpoint: &Checkpoint,
) -> Result<()> {
    service.store.checkpoints().check_kept(&session.id, checkpoint).await?;
    let unavailable = |cause| SandboxOutage::CheckingCheckpoint { cause };
    let node = service.fleet.reader_of(&checkpoint.snapshot_store_id).await;
    let node = node.map_err(|cause| unavailable(cause.to_string()))?;
    let checked = service.fleet.call(&node, |mut client| {
        let request = CheckSnapshotRequest { snapshot_id: checkpoint.snapshot_id.clone() };
        async move { client.check_snapshot(fleet::request(&session.tenant, request)).await }
    });
    match service.while_serving(checked).await? {
        Ok(_) => Ok(()),
        Err(CallError::Refused(status)) if status.code() != Code::Unavailable => {
            Err(Error::CheckpointDamaged(status.message().into()))
        }
        Err(error) => Err(unavailable(error.to_string()).into()),
    }
}
