//! `GetDiff` and `GetChanges`: how a session's files differ from those that were cloned or uploaded.
//!
//! The log says which checkpoints hold each side, and a sandbox service compares them.

mod git;
mod history;
mod present;

use berth_api::sandbox::v1::{CompareSnapshotsRequest, CompareSnapshotsResponse};
use berth_api::v1::{
    Checkpoint, GetChangesRequest, GetChangesResponse, GetDiffRequest, GetDiffResponse, RewindScope,
};
use berth_machine::history::{Moment, Target};
use futures::{StreamExt, TryStreamExt, stream};

use self::history::History;
pub use self::present::Present;
use super::hold::connect;
use crate::fleet;
use crate::ids::SessionKey;
use crate::service::error::{SandboxOutage, invalid};
use crate::service::sessions::checkpoints;
use crate::service::{Caller, Error, Result, Role, Service, Updates, checks};
use crate::store;

pub async fn diff(
    service: &Service,
    caller: Caller,
    request: GetDiffRequest,
) -> Result<Updates<GetDiffResponse>> {
    let tenant = caller.authorize(Role::Read)?;
    let GetDiffRequest { session_id, turn, path, include_ignored } = request;
    let session = service.find_session(&tenant, &session_id).await?.key;
    let is_plain = turn == 0 && path.is_empty() && !include_ignored;
    let options =
        CompareSnapshotsRequest { path, include_ignored, patch: true, ..Default::default() };
    let responses = match compare(service, &session, turn, options).await {
        Err(Error::CloneNotKept) if is_plain => return git::diff(service, session).await,
        responses => responses?,
    };
    Ok(responses.map_ok(|it| GetDiffResponse { data: it.data, left_out: it.left_out }).boxed())
}

pub async fn changes(
    service: &Service,
    caller: Caller,
    request: GetChangesRequest,
) -> Result<Updates<GetChangesResponse>> {
    let tenant = caller.authorize(Role::Read)?;
    let GetChangesRequest { session_id, turn, path, include_ignored } = request;
    let session = service.find_session(&tenant, &session_id).await?.key;
    let options = CompareSnapshotsRequest { path, include_ignored, ..Default::default() };
    let responses = compare(service, &session, turn, options).await?;
    let response = |CompareSnapshotsResponse { change, data, left_out }| GetChangesResponse {
        change,
        data,
        left_out,
    };
    Ok(responses.map_ok(response).boxed())
}

type Responses = Updates<CompareSnapshotsResponse>;

async fn compare(
    service: &Service,
    session: &SessionKey,
    turn: i32,
    options: CompareSnapshotsRequest,
) -> Result<Responses> {
    checks::not_negative("turn", turn)?;
    let created = service.store.log().created(&session.id).await?;
    if created.parent.is_some_and(|parent| parent.sandbox.is_some()) {
        return Err(Error::Subagent);
    }
    match turn {
        0 => compare_present(service, session, options).await,
        _ => compare_turn(service, session, turn, options).await,
    }
}

async fn compare_present(
    service: &Service,
    session: &SessionKey,
    options: CompareSnapshotsRequest,
) -> Result<Responses> {
    let history = History::read(service, session).await?;
    if history.has_lost_clone() {
        return Err(Error::CloneNotKept);
    }
    // Dropping this deletes its snapshot, which the comparison has pinned by then.
    let present = Present::capture(service, session, &history).await?;
    let Some(now) = &present.checkpoint else { return Ok(stream::empty().boxed()) };
    let original = Some(history.original_of_present(now));
    call(service, session, now, CompareSnapshotsRequest { original, ..options }).await
}

async fn compare_turn(
    service: &Service,
    session: &SessionKey,
    turn: i32,
    options: CompareSnapshotsRequest,
) -> Result<Responses> {
    let end = checkpoints::search_and_save(service, session, Target::Turn(turn)).await?.moment();
    let end =
        end.ok_or_else(|| invalid("turn", format!("is {turn}, and no such turn has ended")))?;
    let end = saved_files(end).ok_or(Error::CheckpointNeverSaved)?;
    let start = checkpoints::search(service, session, Target::TurnStart(turn)).await?.moment();
    let history = History::read(service, session).await?;
    // If a client kept writing as the turn began, the checkpoint before that is the nearest.
    let start = start.and_then(saved_files).unwrap_or_else(|| history.last_before(turn));
    let Some(end) = end.filter(|end| Some(end) != start.as_ref()) else {
        return Ok(stream::empty().boxed());
    };
    if !start.iter().chain([&end]).all(|checkpoint| history.keeps(checkpoint)) {
        return Err(store::Error::CheckpointGone.into());
    }
    let previous = history.given_between(start.as_ref(), &end).ok_or(Error::CloneNotKept)?;
    let original = Some(history.original_of(&end));
    let request = CompareSnapshotsRequest { original, previous: Some(previous), ..options };
    call(service, session, &end, request).await
}

/// `None` if they were never saved, and `Some(None)` if there was no checkpoint yet.
fn saved_files(moment: Moment) -> Option<Option<Checkpoint>> {
    moment.has_files().then(|| moment.rewind(RewindScope::Files).checkpoint)
}

async fn call(
    service: &Service,
    session: &SessionKey,
    now: &Checkpoint,
    request: CompareSnapshotsRequest,
) -> Result<Responses> {
    let node = service.fleet.reader_of(&now.snapshot_store_id).await;
    let mut client = connect(service, node.map_err(SandboxOutage::from)?).await?;
    let request = CompareSnapshotsRequest { snapshot_id: now.snapshot_id.clone(), ..request };
    let responses = client.compare_snapshots(fleet::request(&session.tenant, request)).await;
    Ok(responses.map_err(sandbox_error)?.into_inner().map_err(sandbox_error).boxed())
}

/// A status that has a source is a lost connection, and not the service's own answer.
fn sandbox_error(status: tonic::Status) -> Error {
    match std::error::Error::source(&status) {
        Some(_) => SandboxOutage::Comparing.into(),
        None => Error::Sandbox(status),
    }
}
