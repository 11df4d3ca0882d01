//! Tracks which snapshots each session still needs as checkpoints.
//!
//! Forks and sub-agents share snapshots with the session that they came from. A snapshot is listed
//! for removal in the transaction that drops its last checkpoint.
//!
//! An *original* is a checkpoint that holds files as they were cloned or uploaded. A session's
//! changes are found by comparing with those, so the agent's checkpoints never evict them.

use std::collections::HashSet;
use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{Checkpoint, CheckpointFinished, CheckpointPurpose, Event, SandboxPlaced};
use berth_machine::Time;
use sqlx::AnyConnection;

use super::{Database, Error, Removal, RemovalTarget, Result, cleanup, decode, tenants};
use crate::clock;
use crate::ids::{self, SessionId, SessionKey};

/// How many of its checkpoints a session keeps. The newest and the pinned one always stay.
/// Originals have the same limits again, and the first of them always stays.
#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub count: u32,
    /// The most bytes that they may have added to the snapshot store in total.
    pub bytes: i64,
}

#[derive(Clone)]
pub struct Checkpoints {
    pub(super) db: Database,
}

impl Checkpoints {
    /// Fails with [`Error::CheckpointGone`] if the session no longer keeps the checkpoint.
    pub async fn check_kept(&self, session: &SessionId, checkpoint: &Checkpoint) -> Result<()> {
        let kept =
            sqlx::query("SELECT 1 FROM checkpoints WHERE session_id = $1 AND snapshot_id = $2");
        let kept = kept.bind(&**session).bind(&checkpoint.snapshot_id);
        kept.fetch_optional(self.db.reader()).await?.map(drop).ok_or(Error::CheckpointGone)
    }

    /// The snapshot ids of the session's checkpoints.
    pub async fn kept(&self, session: &SessionId) -> Result<HashSet<String>> {
        let kept = sqlx::query_scalar("SELECT snapshot_id FROM checkpoints WHERE session_id = $1");
        let kept: Vec<String> = kept.bind(&**session).fetch_all(self.db.reader()).await?;
        Ok(kept.into_iter().collect())
    }

    /// Whether an upload is in no checkpoint yet, and no attempt to save it has failed.
    pub async fn is_saving_upload(&self, session: &SessionId) -> Result<bool> {
        let saving = sqlx::query(
            "SELECT 1 FROM sessions WHERE id = $1 AND unsaved_upload > 0 AND save_retry_at = 0",
        );
        Ok(saving.bind(&**session).fetch_optional(self.db.reader()).await?.is_some())
    }
}

/// Updates the session's checkpoints for one event. Returns the snapshots that are now unused.
pub(super) async fn project(
    tx: &mut AnyConnection,
    session: &SessionKey,
    sequence: i64,
    kind: &Kind,
    retention: Retention,
) -> Result<Vec<Removal>> {
    match kind {
        Kind::CheckpointStarted(started) => {
            sqlx::query("INSERT INTO checkpoints (session_id, snapshot_id, store_id, sequence) VALUES ($1, $2, $3, $4)")
                .bind(&*session.id).bind(&started.snapshot_id).bind(&started.snapshot_store_id).bind(sequence).execute(tx).await?;
        }
        Kind::CheckpointFinished(finished) => {
            return finish(tx, session, finished, retention).await;
        }
        Kind::WorkspaceChanged(changed) if !changed.uploaded_files.is_empty() => {
            let update = sqlx::query("UPDATE sessions SET unsaved_upload = $2 WHERE id = $1");
            update.bind(&*session.id).bind(sequence).execute(tx).await?;
        }
        Kind::SandboxPlaced(placed) if placed.snapshot_id.is_empty() => {
            add_clone(tx, &session.id, sequence, placed).await?
        }
        Kind::SandboxReleased(released) => {
            return release(tx, session, &released.sandbox_id).await;
        }
        // This checkpoint belongs to no turn, so it ranks just behind the newest.
        Kind::BaselineAmending(amending) => {
            let Checkpoint { snapshot_id, snapshot_store_id } =
                amending.checkpoint.clone().unwrap_or_default();
            let insert = sqlx::query(
                "INSERT INTO checkpoints (session_id, snapshot_id, store_id, pinned, sequence)
                 SELECT $1, $2, $3, 1, COALESCE(MAX(sequence), $4) - 1 FROM checkpoints WHERE session_id = $1",
            );
            let insert = insert.bind(&*session.id).bind(snapshot_id).bind(snapshot_store_id);
            insert.bind(sequence).execute(tx).await?;
        }
        Kind::OutcomeOpened(opened) => {
            let snapshot_id =
                opened.checkpoint.as_ref().map_or("", |checkpoint| &checkpoint.snapshot_id);
            sqlx::query("UPDATE checkpoints SET pinned = CASE WHEN snapshot_id = $2 THEN 1 ELSE 0 END WHERE session_id = $1")
                .bind(&*session.id).bind(snapshot_id).execute(tx).await?;
        }
        // The checkpoint that was restored becomes the newest.
        Kind::SessionRewound(rewound) => {
            let snapshot_id =
                rewound.checkpoint.as_ref().map_or("", |checkpoint| &checkpoint.snapshot_id);
            sqlx::query(
                "UPDATE checkpoints SET sequence = $3 WHERE session_id = $1 AND snapshot_id = $2",
            )
            .bind(&*session.id)
            .bind(snapshot_id)
            .bind(sequence)
            .execute(tx)
            .await?;
        }
        _ => {}
    }
    Ok(Vec::new())
}

/// A session with a repository and no checkpoint starts from the snapshot of a new clone.
async fn add_clone(
    tx: &mut AnyConnection,
    id: &SessionId,
    sequence: i64,
    placed: &SandboxPlaced,
) -> Result<()> {
    let first =
        sqlx::query_scalar("SELECT body FROM events WHERE session_id = $1 AND sequence = 1");
    let first: Event = decode(first.bind(&**id).fetch_one(&mut *tx).await?)?;
    if matches!(first.kind, Some(Kind::SessionCreated(created)) if created.repository.is_some()) {
        let insert = sqlx::query(
            "INSERT INTO checkpoints (session_id, snapshot_id, store_id, sequence, original_since) VALUES ($1, $2, $3, $4, $4)",
        );
        let insert = insert.bind(&**id).bind(ids::clone_snapshot(&placed.sandbox_id));
        insert.bind(&placed.snapshot_store_id).bind(sequence).execute(tx).await?;
    }
    Ok(())
}

/// Forgets what the sandbox had not saved, and its clone if no checkpoint came of that.
async fn release(
    tx: &mut AnyConnection,
    session: &SessionKey,
    sandbox_id: &str,
) -> Result<Vec<Removal>> {
    let update = sqlx::query(
        "UPDATE sessions SET save_retry_at = 0, unsaved_upload = 0 WHERE id = $1 AND save_retry_at + unsaved_upload > 0",
    );
    update.bind(&*session.id).execute(&mut *tx).await?;
    let delete = sqlx::query_as(
        "DELETE FROM checkpoints WHERE session_id = $1 AND snapshot_id = $2
         AND sequence = (SELECT MAX(sequence) FROM checkpoints WHERE session_id = $1)
         RETURNING snapshot_id, store_id",
    );
    let delete = delete.bind(&*session.id).bind(ids::clone_snapshot(sandbox_id));
    let dropped = delete.fetch_all(&mut *tx).await?;
    discard(tx, session, dropped).await
}

/// Makes a checkpoint that has succeeded an original, if it is the first since an upload.
async fn keep_upload(
    tx: &mut AnyConnection,
    id: &SessionId,
    finished: &CheckpointFinished,
    retention: Retention,
) -> Result<()> {
    let upload = sqlx::query_scalar("SELECT unsaved_upload FROM sessions WHERE id = $1");
    let upload: i64 = upload.bind(&**id).fetch_one(&mut *tx).await?;
    if upload == 0 {
        return Ok(());
    }
    // If it found no changes, the files are in the checkpoint before it.
    let mark = sqlx::query(
        "UPDATE checkpoints SET original_since = sequence WHERE session_id = $1 AND original_since = 0
         AND sequence = (SELECT MAX(sequence) FROM checkpoints WHERE session_id = $1 AND snapshot_id <> $2)",
    );
    let unstored = if finished.unchanged { finished.snapshot_id.as_str() } else { "" };
    mark.bind(&**id).bind(unstored).execute(&mut *tx).await?;
    // An upload that came after it began needs the next checkpoint too.
    let clear = sqlx::query(
        "UPDATE sessions SET unsaved_upload = 0 WHERE id = $1
         AND unsaved_upload < (SELECT sequence FROM checkpoints WHERE session_id = $1 AND snapshot_id = $2)",
    );
    clear.bind(&**id).bind(&finished.snapshot_id).execute(&mut *tx).await?;
    let unmark = sqlx::query(
        "UPDATE checkpoints SET original_since = 0 WHERE session_id = $1 AND snapshot_id IN (
             SELECT snapshot_id FROM (
                 SELECT snapshot_id, ROW_NUMBER() OVER newest AS place, SUM(added_bytes) OVER newest AS total, COUNT(*) OVER () AS originals
                 FROM checkpoints WHERE session_id = $1 AND original_since > 0 WINDOW newest AS (ORDER BY original_since DESC)
             ) AS ranked WHERE place < originals AND (place > $2 OR (place > 1 AND total > $3))
         )",
    );
    unmark.bind(&**id).bind(i64::from(retention.count)).bind(retention.bytes).execute(tx).await?;
    Ok(())
}

async fn finish(
    tx: &mut AnyConnection,
    session: &SessionKey,
    finished: &CheckpointFinished,
    retention: Retention,
) -> Result<Vec<Removal>> {
    let wait = finished.retry_after.and_then(|wait| Duration::try_from(wait).ok());
    set_retry(tx, &session.id, wait.map(|wait| clock::now() + wait)).await?;
    let is_saved = finished.error.is_empty();
    let is_stored = is_saved && !finished.unchanged;
    if is_stored {
        let added_bytes = finished.added_bytes + inherited_bytes(tx, session, finished).await?;
        sqlx::query(
            "UPDATE checkpoints SET added_bytes = $3 WHERE session_id = $1 AND snapshot_id = $2",
        )
        .bind(&*session.id)
        .bind(&finished.snapshot_id)
        .bind(added_bytes)
        .execute(&mut *tx)
        .await?;
    }
    if is_saved {
        keep_upload(tx, &session.id, finished, retention).await?;
    }
    let mut dropped = Vec::new();
    if !is_stored {
        let delete = sqlx::query_as(
            "DELETE FROM checkpoints WHERE session_id = $1 AND snapshot_id = $2 RETURNING snapshot_id, store_id",
        );
        dropped = delete.bind(&*session.id).bind(&finished.snapshot_id).fetch_all(&mut *tx).await?;
    }
    if !finished.replaced_snapshot_id.is_empty() {
        let delete = sqlx::query_as(
            "DELETE FROM checkpoints WHERE session_id = $1 AND snapshot_id = $2 AND pinned = 0 AND original_since = 0
             RETURNING snapshot_id, store_id",
        );
        let delete = delete.bind(&*session.id).bind(&finished.replaced_snapshot_id);
        dropped.extend(delete.fetch_all(&mut *tx).await?);
    }
    // The checkpoint taken before a rewind must not evict the one that the rewind restores, nor
    // one of a turn's progress those of earlier turns.
    let evicts =
        !matches!(finished.purpose(), CheckpointPurpose::Release | CheckpointPurpose::Progress);
    if is_saved && evicts {
        let delete = sqlx::query_as(
            "DELETE FROM checkpoints WHERE session_id = $1 AND pinned = 0 AND original_since = 0 AND snapshot_id IN (
                 SELECT snapshot_id FROM (
                     SELECT snapshot_id, ROW_NUMBER() OVER newest AS place, SUM(added_bytes) OVER newest AS total
                     FROM checkpoints WHERE session_id = $1 WINDOW newest AS (ORDER BY sequence DESC)
                 ) AS ranked WHERE place > $2 OR (place > 1 AND total > $3)
             ) RETURNING snapshot_id, store_id",
        );
        let delete =
            delete.bind(&*session.id).bind(i64::from(retention.count)).bind(retention.bytes);
        dropped.extend(delete.fetch_all(&mut *tx).await?);
    }
    discard(tx, session, dropped).await
}

/// At most how much of the data that the replaced checkpoint added is kept alive by this one.
async fn inherited_bytes(
    tx: &mut AnyConnection,
    session: &SessionKey,
    finished: &CheckpointFinished,
) -> Result<i64> {
    if finished.replaced_snapshot_id.is_empty() {
        return Ok(0);
    }
    let added = sqlx::query_scalar(
        "SELECT added_bytes FROM checkpoints WHERE session_id = $1 AND snapshot_id = $2",
    );
    let added = added.bind(&*session.id).bind(&finished.replaced_snapshot_id);
    let added: Option<i64> = added.fetch_optional(tx).await?;
    Ok(added.unwrap_or(0).min(finished.size_bytes - finished.added_bytes).max(0))
}

async fn set_retry(tx: &mut AnyConnection, id: &SessionId, time: Option<Time>) -> Result<()> {
    sqlx::query("UPDATE sessions SET save_retry_at = $2 WHERE id = $1 AND save_retry_at <> $2")
        .bind(&**id)
        .bind(time.unwrap_or_default().0)
        .execute(tx)
        .await?;
    Ok(())
}

/// Shares with `target` the checkpoint that it starts from, and those of `source` up to the event
/// `through`. The caller has locked the source's row, so none is dropped meanwhile. With no
/// events, the first checkpoint is the target's original.
pub(super) async fn share(
    tx: &mut AnyConnection,
    source: &SessionId,
    target: &SessionId,
    first: Option<&Checkpoint>,
    through: i64,
) -> Result<()> {
    let first = first.map_or("", |checkpoint| &checkpoint.snapshot_id);
    let shared = sqlx::query_scalar(
        "INSERT INTO checkpoints (session_id, snapshot_id, store_id, added_bytes, pinned, sequence, original_since)
         SELECT $2, snapshot_id, store_id, added_bytes, CASE WHEN $4 > 0 THEN pinned ELSE 0 END, CASE WHEN snapshot_id = $3 THEN $4 + 1 ELSE sequence END,
             CASE WHEN $4 > 0 THEN original_since ELSE 1 END FROM checkpoints
         WHERE session_id = $1 AND (snapshot_id = $3 OR sequence <= $4 OR original_since BETWEEN 1 AND $4) RETURNING snapshot_id",
    );
    let shared: Vec<String> =
        shared.bind(&**source).bind(&**target).bind(first).bind(through).fetch_all(tx).await?;
    if first.is_empty() || shared.iter().any(|id| id == first) {
        Ok(())
    } else {
        Err(Error::CheckpointGone)
    }
}

pub(super) async fn discard_all(
    tx: &mut AnyConnection,
    session: &SessionKey,
) -> Result<Vec<Removal>> {
    let dropped = sqlx::query_as(
        "DELETE FROM checkpoints WHERE session_id = $1 RETURNING snapshot_id, store_id",
    );
    let dropped = dropped.bind(&*session.id).fetch_all(&mut *tx).await?;
    discard(tx, session, dropped).await
}

/// Lists for removal those of `snapshots` that no session has as a checkpoint.
async fn discard(
    tx: &mut AnyConnection,
    session: &SessionKey,
    snapshots: Vec<(String, String)>,
) -> Result<Vec<Removal>> {
    let mut removals = Vec::new();
    for (snapshot_id, store_id) in snapshots {
        // If two sessions drop the same snapshot at once, the second must see that the first has.
        tenants::lock(tx, &session.tenant).await?;
        let user = sqlx::query("SELECT 1 FROM checkpoints WHERE snapshot_id = $1 LIMIT 1")
            .bind(&snapshot_id);
        if user.fetch_optional(&mut *tx).await?.is_none() {
            removals.push(
                cleanup::schedule(
                    tx,
                    &session.tenant,
                    snapshot_id,
                    RemovalTarget::Snapshot { store_id },
                )
                .await?,
            );
        }
    }
    Ok(removals)
}
