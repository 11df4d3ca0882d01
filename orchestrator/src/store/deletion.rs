//! Deleting a session. One small transaction hides it and frees its name. Its log and blobs then go
//! a batch at a time, so that a large session neither holds other writes up nor needs much free
//! space. If a crash cuts that short, upkeep on any replica finishes it.

use berth_api::v1::Event;
use berth_api::v1::event::Kind;
use berth_machine::memory::private_identity;
use sqlx::{AnyConnection, AssertSqlSafe};

use super::memories::Scope;
use super::{
    DELETED, Error, Removal, Result, Sessions, blobs, check_reader, checkpoints, decode, removals,
};
use crate::clock;
use crate::ids::{SessionId, SessionKey};

/// A batch ends with the row that takes it past this size.
const BATCH_BYTES: i64 = 2 << 20;
/// What a row counts as beside its data, so that a batch also has at most [`BATCH_ROWS`].
const ROW_BYTES: i64 = 4 << 10;
const BATCH_ROWS: i64 = BATCH_BYTES / ROW_BYTES;

/// The tables that grow with a session, each with its order and the size of a row.
const GROWING: [[&str; 3]; 3] = [
    ["inbox", "position", "LENGTH(command)"],
    ["turns", "turn", "0"],
    ["events", "sequence", "size"],
];

impl Sessions {
    /// Deletes the session and its sub-agents at once, which also fences their holders. Returns
    /// their sandboxes and snapshots, which stay listed until someone has deleted them.
    pub async fn delete(&self, key: &SessionKey) -> Result<Vec<Removal>> {
        let (hidden, removals) = self.hide(key).await?;
        hidden.iter().for_each(|id| self.bus.deleted(id));
        if let Err(error) = self.purge_all(&hidden).await {
            tracing::warn!(%error, "a deleted session's rows are still stored; trying again soon");
        }
        Ok(removals)
    }

    pub(super) async fn hide(&self, key: &SessionKey) -> Result<(Vec<SessionId>, Vec<Removal>)> {
        let root = key.clone();
        let hidden = self.db.delete_part(move |tx| {
            Box::pin(async move {
                let (mut hidden, mut left) = (Vec::new(), Vec::new());
                for (session, node, sandbox_id) in lock_tree(tx, root).await? {
                    left.extend(
                        removals::discard_sandbox(tx, &session.tenant, &node, &sandbox_id).await?,
                    );
                    left.extend(removals::discard_abandoned(tx, &session).await?);
                    left.extend(checkpoints::discard_all(tx, &session).await?);
                    hide(tx, &session.id).await?;
                    hidden.push(session.id);
                }
                Ok((hidden, left))
            })
        });
        hidden.await
    }

    pub(super) async fn purge_deleted(&self) -> Result<()> {
        let hidden = sqlx::query_scalar("SELECT id FROM sessions WHERE tenant = '' LIMIT 100");
        let hidden: Vec<String> = hidden.fetch_all(self.db.reader()).await?;
        if hidden.is_empty() {
            return Ok(());
        }
        self.purge_all(&Vec::from_iter(hidden.into_iter().map(SessionId::from))).await
    }

    async fn purge_all(&self, hidden: &[SessionId]) -> Result<()> {
        for id in hidden {
            self.purge_private_memories(id).await?;
            loop {
                let id = id.clone();
                if self.db.delete_part(move |tx| Box::pin(purge_batch(tx, id))).await? {
                    break;
                }
            }
            self.bus.deleted(id);
        }
        self.db.scrub().await;
        Ok(())
    }

    /// Those of a session with no user, which nothing else can reach.
    async fn purge_private_memories(&self, id: &SessionId) -> Result<()> {
        let first = "SELECT tenant, body FROM events WHERE session_id = $1 AND sequence = 1";
        let first: Option<(String, Vec<u8>)> =
            sqlx::query_as(first).bind(&**id).fetch_optional(self.db.reader()).await?;
        let Some((tenant, body)) = first else { return Ok(()) };
        // A session that cannot be read can still be deleted.
        let Ok(Event { kind: Some(Kind::SessionCreated(created)), .. }) = decode(body) else {
            return Ok(());
        };
        let Some(settings) = created.agent.and_then(|agent| agent.memory) else { return Ok(()) };
        let scope = Scope::new(&tenant.into(), &settings.store_id, &private_identity(id));
        self.memories.delete_all(&scope, clock::now()).await
    }
}

/// A session and all below it, each with its sandbox's node and id. Every row is locked before the
/// tenant's is, as in a commit, and before its children are listed, so that it gains none.
async fn lock_tree(
    tx: &mut AnyConnection,
    root: SessionKey,
) -> Result<Vec<(SessionKey, String, String)>> {
    let (mut tree, mut unvisited) = (Vec::new(), vec![root]);
    while let Some(session) = unvisited.pop() {
        let row = sqlx::query_as(
            "UPDATE sessions SET epoch = epoch + 1 WHERE id = $1 RETURNING node, sandbox_id, min_reader",
        );
        let (node, sandbox_id, min_reader): (String, String, i64) =
            row.bind(&*session.id).fetch_optional(&mut *tx).await?.ok_or(Error::NoSession)?;
        // It may own things that this version would not know to remove.
        check_reader(min_reader)?;
        let children =
            sqlx::query_as("SELECT id, name FROM sessions WHERE tenant = $1 AND parent_id = $2");
        let children: Vec<(String, String)> =
            children.bind(&*session.tenant).bind(&*session.id).fetch_all(&mut *tx).await?;
        let key = |(id, name): (String, String)| SessionKey {
            id: id.into(),
            tenant: session.tenant.clone(),
            name: name.into(),
        };
        unvisited.extend(children.into_iter().map(key));
        tree.push((session, node, sandbox_id));
    }
    Ok(tree)
}

/// Leaves a row of no tenant, which no version lists, claims or sweeps.
async fn hide(tx: &mut AnyConnection, id: &SessionId) -> Result<()> {
    sqlx::query(
        "UPDATE sessions SET tenant = '', name = id, parent_id = '', min_reader = $2, summary = $3, owner = '', state = 0,
             busy = 0, inbox_done = inbox_head, node = '', sandbox_id = '', sandbox_running = 0
         WHERE id = $1",
    )
    .bind(&**id).bind(DELETED).bind(Vec::<u8>::new()).execute(&mut *tx).await?;
    for listed in [
        "DELETE FROM session_labels WHERE session_id = $1",
        "DELETE FROM skill_candidates WHERE session_id = $1",
    ] {
        sqlx::query(listed).bind(&**id).execute(&mut *tx).await?;
    }
    Ok(())
}

/// Whether that was the last batch.
async fn purge_batch(tx: &mut AnyConnection, id: SessionId) -> Result<bool> {
    // Another replica may be purging it too.
    let lock = sqlx::query("UPDATE sessions SET head = head WHERE id = $1").bind(&*id);
    lock.execute(&mut *tx).await?;
    let mut budget = BATCH_BYTES;
    for [table, order, size] in GROWING {
        let newest = format!(
            "SELECT {order}, CAST({size} AS BIGINT) FROM {table} WHERE session_id = $1 ORDER BY {order} DESC LIMIT $2"
        );
        let newest = sqlx::query_as(AssertSqlSafe(newest)).bind(&*id).bind(BATCH_ROWS);
        let batch: Vec<i64> = within(&mut budget, newest.fetch_all(&mut *tx).await?);
        if let Some(oldest) = batch.last() {
            let delete = format!("DELETE FROM {table} WHERE session_id = $1 AND {order} >= $2");
            sqlx::query(AssertSqlSafe(delete)).bind(&*id).bind(oldest).execute(&mut *tx).await?;
        }
    }
    for blob in within(&mut budget, blobs::used_by(tx, &id, BATCH_ROWS).await?) {
        blobs::release(tx, &id, &blob).await?;
    }
    if budget > 0 {
        sqlx::query("DELETE FROM sessions WHERE id = $1").bind(&*id).execute(tx).await?;
    }
    Ok(budget > 0)
}

/// The first rows, for as long as some of the budget is left.
fn within<T>(budget: &mut i64, sized_rows: Vec<(T, i64)>) -> Vec<T> {
    let mut batch = Vec::new();
    for (row, size) in sized_rows {
        if *budget <= 0 {
            break;
        }
        *budget -= size + ROW_BYTES;
        batch.push(row);
    }
    batch
}
