//! Deletes sessions.
//!
//! One small transaction hides a session and frees its name. Its log and blobs are then purged in
//! batches, so that a large session neither blocks other writes nor needs much free disk space. If
//! a crash interrupts the purge, the maintenance task of any replica finishes it.

use berth_api::v1::Event;
use berth_api::v1::event::Kind;
use berth_machine::features::memory::private_identity;
use sqlx::{AnyConnection, AssertSqlSafe};

use super::Sessions;
use crate::clock;
use crate::ids::{SessionId, SessionKey};
use crate::store::memories::Scope;
use crate::store::webhooks::{self, EventType};
use crate::store::{
    DELETED, Error, Removal, Result, blobs, check_reader, checkpoints, cleanup, decode,
};

/// A batch ends with the row that takes it past this size.
const BATCH_BYTES: i64 = 2 << 20;
/// Added to each row's size, so that a batch also has at most [`BATCH_ROWS`] rows.
const ROW_BYTES: i64 = 4 << 10;
const BATCH_ROWS: i64 = BATCH_BYTES / ROW_BYTES;

/// The tables that grow with a session: the name, the column to sort by, and a row's size in SQL.
const GROWING: [[&str; 3]; 4] = [
    ["network_requests", "position", "LENGTH(body)"],
    ["inbox", "position", "LENGTH(command)"],
    ["turns", "turn", "0"],
    ["events", "sequence", "size"],
];

impl Sessions {
    /// Deletes the session and its sub-agents atomically, which also revokes their leases. Returns
    /// their sandboxes and snapshots, which stay listed for removal until a replica has deleted
    /// them.
    pub async fn delete(&self, key: &SessionKey) -> Result<Vec<Removal>> {
        let (hidden, removals) = self.hide(key).await?;
        for id in &hidden {
            self.bus.deleted(id);
        }
        if let Err(error) = self.purge_all(&hidden).await {
            tracing::warn!(%error, "a deleted session's rows are still stored; trying again soon");
        }
        Ok(removals)
    }

    pub(in crate::store) async fn hide(
        &self,
        key: &SessionKey,
    ) -> Result<(Vec<SessionId>, Vec<Removal>)> {
        let root = key.clone();
        let hidden = self.db.delete_part(move |tx| {
            Box::pin(async move {
                let mut hidden = Vec::new();
                let mut removed = Vec::new();
                for (session, node, sandbox_id) in lock_tree(tx, root).await? {
                    removed.extend(
                        cleanup::discard_sandbox(tx, &session.tenant, &node, &sandbox_id).await?,
                    );
                    removed.extend(cleanup::discard_abandoned(tx, &session).await?);
                    removed.extend(checkpoints::discard_all(tx, &session).await?);
                    notify_deleted(tx, &session).await?;
                    hide(tx, &session.id).await?;
                    hidden.push(session.id);
                }
                Ok((hidden, removed))
            })
        });
        hidden.await
    }

    /// Finishes purging sessions that are hidden but still have rows.
    pub(in crate::store) async fn purge_deleted(&self) -> Result<()> {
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

    /// Deletes the memories of a session that has no user, since nothing else can reach them.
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

/// Locks a session and all its descendants, and returns each with its sandbox's node and id.
/// Sessions are locked before the tenant, in the same order as in a commit. Each is locked before
/// its sub-agents are listed, so that it cannot gain one.
async fn lock_tree(
    tx: &mut AnyConnection,
    root: SessionKey,
) -> Result<Vec<(SessionKey, String, String)>> {
    let mut tree = Vec::new();
    let mut unvisited = vec![root];
    while let Some(session) = unvisited.pop() {
        let row = sqlx::query_as(
            "UPDATE sessions SET epoch = epoch + 1 WHERE id = $1 RETURNING node, sandbox_id, min_reader",
        );
        let (node, sandbox_id, min_reader): (String, String, i64) =
            row.bind(&*session.id).fetch_optional(&mut *tx).await?.ok_or(Error::NoSession)?;
        // A newer version's session may own things that this version would not know to remove.
        check_reader(min_reader)?;
        let subagents =
            sqlx::query_as("SELECT id, name FROM sessions WHERE tenant = $1 AND parent_id = $2");
        let subagents: Vec<(String, String)> =
            subagents.bind(&*session.tenant).bind(&*session.id).fetch_all(&mut *tx).await?;
        let key = |(id, name): (String, String)| SessionKey {
            id: id.into(),
            tenant: session.tenant.clone(),
            name: name.into(),
        };
        unvisited.extend(subagents.into_iter().map(key));
        tree.push((session, node, sandbox_id));
    }
    Ok(tree)
}

/// Webhooks know a sub-agent only as a thread of its parent.
async fn notify_deleted(tx: &mut AnyConnection, session: &SessionKey) -> Result<()> {
    let parent = sqlx::query_scalar("SELECT parent_id FROM sessions WHERE id = $1");
    let parent: String = parent.bind(&*session.id).fetch_one(&mut *tx).await?;
    if !parent.is_empty() {
        return Ok(());
    }
    webhooks::notify(tx, &session.tenant, &[EventType::SessionDeleted.of(&session.name)]).await
}

/// Gives the row an empty tenant, so that no version of Berth lists, claims or sweeps it.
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

/// Deletes one batch of a hidden session's rows. Returns whether it was the last.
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
        let batch: Vec<i64> = take_within(&mut budget, newest.fetch_all(&mut *tx).await?);
        if let Some(oldest) = batch.last() {
            let delete = format!("DELETE FROM {table} WHERE session_id = $1 AND {order} >= $2");
            sqlx::query(AssertSqlSafe(delete)).bind(&*id).bind(oldest).execute(&mut *tx).await?;
        }
    }
    for blob in take_within(&mut budget, blobs::used_by(tx, &id, BATCH_ROWS).await?) {
        blobs::release(tx, &id, &blob).await?;
    }
    if budget > 0 {
        sqlx::query("DELETE FROM sessions WHERE id = $1").bind(&*id).execute(tx).await?;
    }
    Ok(budget > 0)
}

/// Takes rows from the start until the budget is spent.
fn take_within<T>(budget: &mut i64, sized_rows: Vec<(T, i64)>) -> Vec<T> {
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
