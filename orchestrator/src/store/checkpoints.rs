//! Which snapshots each session still needs. Forks and sub-agents share their source's.

use berth_api::v1::Checkpoint;
use berth_api::v1::event::Kind;
use sqlx::AnyConnection;

use super::{Error, Remnant, Removal, Result, Store, removals, tenants};
use crate::ids::{SessionId, SessionKey};

impl Store {
    pub async fn check_kept(&self, session: &SessionId, checkpoint: &Checkpoint) -> Result<()> {
        let kept =
            sqlx::query("SELECT 1 FROM checkpoints WHERE session_id = $1 AND snapshot_id = $2");
        let kept = kept.bind(&**session).bind(&checkpoint.snapshot_id);
        kept.fetch_optional(self.db.reader()).await?.map(drop).ok_or(Error::CheckpointGone)
    }
}

pub(super) async fn project(
    tx: &mut AnyConnection,
    session: &SessionKey,
    sequence: i64,
    kind: &Kind,
    kept: u32,
) -> Result<()> {
    match kind {
        Kind::CheckpointStarted(started) => {
            sqlx::query("INSERT INTO checkpoints (session_id, snapshot_id, store_id, sequence) VALUES ($1, $2, $3, $4)")
                .bind(&*session.id).bind(&started.snapshot_id).bind(&started.snapshot_store_id).bind(sequence).execute(tx).await?;
        }
        Kind::CheckpointFinished(finished) if finished.error.is_empty() => {
            discard_old(tx, session, kept).await?;
        }
        Kind::CheckpointFinished(failed) => {
            let gone = sqlx::query_as(
                "DELETE FROM checkpoints WHERE session_id = $1 AND snapshot_id = $2 RETURNING snapshot_id, store_id",
            );
            let gone =
                gone.bind(&*session.id).bind(&failed.snapshot_id).fetch_all(&mut *tx).await?;
            discard(tx, session, gone).await?;
        }
        Kind::OutcomeOpened(opened) => {
            let snapshot_id =
                opened.checkpoint.as_ref().map_or("", |checkpoint| &checkpoint.snapshot_id);
            sqlx::query("UPDATE checkpoints SET pinned = CASE WHEN snapshot_id = $2 THEN 1 ELSE 0 END WHERE session_id = $1")
                .bind(&*session.id).bind(snapshot_id).execute(tx).await?;
        }
        // It is the newest again.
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
    Ok(())
}

/// Gives `heir` the checkpoint that it starts from, and those of `source` up to `through`. The
/// caller holds the source's row, so none of them goes meanwhile.
pub(super) async fn share(
    tx: &mut AnyConnection,
    source: &SessionId,
    heir: &SessionId,
    first: Option<&Checkpoint>,
    through: i64,
) -> Result<()> {
    let first = first.map_or("", |checkpoint| &checkpoint.snapshot_id);
    let shared = sqlx::query_scalar(
        "INSERT INTO checkpoints (session_id, snapshot_id, store_id, sequence)
         SELECT $2, snapshot_id, store_id, CASE WHEN snapshot_id = $3 THEN $4 + 1 ELSE sequence END FROM checkpoints
         WHERE session_id = $1 AND (snapshot_id = $3 OR sequence <= $4) RETURNING snapshot_id",
    );
    let shared: Vec<String> =
        shared.bind(&**source).bind(&**heir).bind(first).bind(through).fetch_all(tx).await?;
    if first.is_empty() || shared.iter().any(|id| id == first) {
        Ok(())
    } else {
        Err(Error::CheckpointGone)
    }
}

pub(super) async fn discard_old(
    tx: &mut AnyConnection,
    session: &SessionKey,
    kept: u32,
) -> Result<Vec<Removal>> {
    let gone = sqlx::query_as(
        "DELETE FROM checkpoints WHERE session_id = $1 AND (pinned = 0 OR $2 = 0) AND sequence NOT IN (
             SELECT sequence FROM checkpoints WHERE session_id = $1 ORDER BY sequence DESC LIMIT $2
         ) RETURNING snapshot_id, store_id",
    );
    let gone = gone.bind(&*session.id).bind(i64::from(kept)).fetch_all(&mut *tx).await?;
    discard(tx, session, gone).await
}

async fn discard(
    tx: &mut AnyConnection,
    session: &SessionKey,
    snapshots: Vec<(String, String)>,
) -> Result<Vec<Removal>> {
    let mut removals = Vec::new();
    for (snapshot_id, store_id) in snapshots {
        // Of two sessions that let go at once, the second must see that the first has.
        tenants::lock(tx, &session.tenant).await?;
        let user = sqlx::query("SELECT 1 FROM checkpoints WHERE snapshot_id = $1 LIMIT 1")
            .bind(&snapshot_id);
        if user.fetch_optional(&mut *tx).await?.is_none() {
            removals.push(
                removals::list(tx, &session.tenant, snapshot_id, Remnant::Snapshot { store_id })
                    .await?,
            );
        }
    }
    Ok(removals)
}
