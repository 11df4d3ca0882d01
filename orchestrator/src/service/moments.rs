//! Finding a moment in a session's past, and having its present files saved.

use berth_api::sandbox::v1::CheckSnapshotRequest;
use berth_api::v1::{Checkpoint, CheckpointPurpose, CheckpointRequested};
use berth_machine::history::{Search, Target};
use berth_machine::{Command, Rejection};
use berth_shared::status::{self, with_reason};
use tonic::Code;

use super::{Api, Result, errors};
use crate::fleet::{self, CallError};
use crate::ids::SessionKey;

/// Reads the log for `target`, and waits for a checkpoint of its files if one can still be had.
pub async fn search(api: &Api, session: &SessionKey, target: Target) -> Result<Search> {
    let mut search = read(api, session, target).await?;
    if search.needs_checkpoint() {
        match save(api, session, &mut search, CheckpointPurpose::Unspecified).await {
            // A turn has started. It saves what came before it.
            Err(refusal) if is_busy(&refusal) => {}
            saved => saved?,
        }
    }
    settle(api, session, &mut search).await?;
    Ok(search)
}

/// The log as it is now.
pub async fn read(api: &Api, session: &SessionKey, target: Target) -> Result<Search> {
    let mut search = Search::new(target);
    api.store().replay(&session.id, 0, |event| search.apply(event)).await?;
    Ok(search)
}

/// Returns once the sandbox can be deleted with no loss. `present` has read the log.
pub async fn save_for_release(api: &Api, session: &SessionKey, mut present: Search) -> Result<()> {
    save(api, session, &mut present, CheckpointPurpose::Release).await
}

async fn save(
    api: &Api,
    session: &SessionKey,
    search: &mut Search,
    purpose: CheckpointPurpose,
) -> Result<()> {
    let request = Command::Save(CheckpointRequested { purpose: purpose.into() });
    let asked_at = api.command(session, request).await?.taken_at.unwrap_or_default();
    settle(api, session, search).await?;
    match search.save_error_since(asked_at) {
        Some(error) => Err(errors::not_saved(error)),
        None => Ok(()),
    }
}

async fn settle(api: &Api, session: &SessionKey, search: &mut Search) -> Result<()> {
    let mut updates = api.store().bus.watch_session(&session.id, false);
    loop {
        api.store().replay(&session.id, search.head(), |event| search.apply(event)).await?;
        if !search.is_settling() {
            return Ok(());
        }
        // Fails if the session has been deleted.
        api.store().summary(&session.id).await?;
        api.while_serving(updates.next()).await?;
    }
}

fn is_busy(refusal: &tonic::Status) -> bool {
    status::reason(refusal) == status::reason(&errors::rejected(Rejection::Busy))
}

/// Reads a checkpoint back, before it takes the place of files that are whole.
pub async fn check(api: &Api, session: &SessionKey, checkpoint: &Checkpoint) -> Result<()> {
    api.store().check_kept(&session.id, checkpoint).await?;
    let fleet = &api.runtime.fleet;
    let unchecked = |code, reason, cause| {
        let message = format!("turn: its files cannot be read, so nothing was changed: {cause}");
        with_reason(code, reason, message)
    };
    let node = fleet.reader_of(&checkpoint.snapshot_store_id).await;
    let node = node
        .map_err(|cause| unchecked(Code::Unavailable, "SANDBOX_UNAVAILABLE", cause.to_string()))?;
    let checked = fleet.call(&node, |mut client| {
        let request = CheckSnapshotRequest { snapshot_id: checkpoint.snapshot_id.clone() };
        async move { client.check_snapshot(fleet::request(&session.tenant, request)).await }
    });
    match api.while_serving(checked).await? {
        Ok(_) => Ok(()),
        Err(CallError::Refused(status)) if status.code() != Code::Unavailable => {
            Err(unchecked(Code::FailedPrecondition, "CHECKPOINT_DAMAGED", status.message().into()))
        }
        Err(error) => Err(unchecked(Code::Unavailable, "SANDBOX_UNAVAILABLE", error.message())),
    }
}
