//! Leases, which decide the replica that drives each session.
//!
//! A lease is valid for as long as its replica's heartbeat, by the database's clock. Each claim
//! raises the session's epoch, and a commit under an earlier epoch fails, so at most one replica
//! can write to a session.

use std::time::Duration;

use berth_api::v1::SessionState;

use super::log::IndexedColumns;
use super::{Database, READER, Result};
use crate::ids::{ReplicaId, SessionId, SessionKey};

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub session: SessionKey,
    pub epoch: i64,
    /// The position of the last command taken from the inbox.
    pub inbox_done: i64,
    /// The session's state as of its last commit.
    pub(super) state: SessionState,
    /// What the last commit under this lease wrote to the indexed columns.
    pub(super) indexed: Option<IndexedColumns>,
}

#[derive(Clone)]
pub struct Leases {
    pub(super) db: Database,
}

impl Leases {
    /// Renews all of the replica's leases.
    pub async fn heartbeat(&self, replica: &ReplicaId, lease: Duration) -> Result<()> {
        let replica = replica.clone();
        let renew = self.db.sql(
            "INSERT INTO replicas (id, expires_at) VALUES ($1, {now} + $2)
             ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at",
        );
        let forget = self.db.sql("DELETE FROM replicas WHERE id IN (SELECT id FROM replicas WHERE expires_at < {now} {skip_locked})");
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    sqlx::query(renew)
                        .bind(&*replica)
                        .bind(lease.as_micros() as i64)
                        .execute(&mut *tx)
                        .await?;
                    sqlx::query(forget).execute(tx).await?;
                    Ok(())
                })
            })
            .await
    }

    /// Gives up all of the replica's leases.
    pub async fn resign(&self, replica: &ReplicaId) -> Result<()> {
        let replica = replica.clone();
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    sqlx::query("DELETE FROM replicas WHERE id = $1")
                        .bind(&*replica)
                        .execute(tx)
                        .await?;
                    Ok(())
                })
            })
            .await
    }

    /// Lists the sessions that have work but no valid lease, and this replica's sessions that have
    /// unread commands.
    pub async fn sessions_with_work(
        &self,
        replica: &ReplicaId,
        limit: usize,
    ) -> Result<Vec<SessionId>> {
        let sql = self.db.sql(
            "SELECT id FROM sessions WHERE (busy = 1 OR inbox_head > inbox_done) AND min_reader <= $2
             AND ((owner = $1 AND inbox_head > inbox_done) OR owner NOT IN (SELECT id FROM replicas WHERE expires_at > {now}))
             LIMIT $3",
        );
        let ids: Vec<String> = sqlx::query_scalar(sql)
            .bind(&**replica)
            .bind(READER)
            .bind(limit as i64)
            .fetch_all(self.db.reader())
            .await?;
        Ok(ids.into_iter().map(SessionId::from).collect())
    }

    /// Lists the sessions with work that are leased to the replica, including any whose claim
    /// succeeded without the reply arriving.
    pub async fn held_by(&self, replica: &ReplicaId) -> Result<Vec<SessionId>> {
        let held = sqlx::query_scalar(
            "SELECT id FROM sessions WHERE (busy = 1 OR inbox_head > inbox_done) AND owner = $1",
        );
        let ids: Vec<String> = held.bind(&**replica).fetch_all(self.db.reader()).await?;
        Ok(ids.into_iter().map(SessionId::from).collect())
    }

    /// Takes the session's lease. Returns `None` if the session has no work, or is leased to
    /// another live replica. A replica whose heartbeat has expired gets no new lease, since any
    /// other could take it at once.
    pub async fn claim(&self, id: &SessionId, replica: &ReplicaId) -> Result<Option<Lease>> {
        let id = id.clone();
        let replica = replica.clone();
        // Epochs follow the clock, so that after a restore from backup they still exceed the epochs
        // that sandboxes remember. The current owner waits for a locked row rather than skipping
        // it, since no other replica would claim that session.
        let sql = self.db.sql(
            "UPDATE sessions SET owner = $2, min_reader = $3, epoch = CASE WHEN epoch < {now} THEN {now} ELSE epoch + 1 END
             WHERE id = $1 AND (busy = 1 OR inbox_head > inbox_done) AND min_reader <= $3 AND (owner = $2 OR id IN (
                 SELECT id FROM sessions WHERE id = $1 AND $2 IN (SELECT id FROM replicas WHERE expires_at > {now})
                 AND owner NOT IN (SELECT id FROM replicas WHERE expires_at > {now}) {skip_locked}
             )) RETURNING tenant, name, epoch, inbox_done, state",
        );
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    let row: Option<(String, String, i64, i64, i64)> = sqlx::query_as(sql)
                        .bind(&*id)
                        .bind(&*replica)
                        .bind(READER)
                        .fetch_optional(tx)
                        .await?;
                    Ok(row.map(|(tenant, name, epoch, inbox_done, state)| Lease {
                        session: SessionKey { id, tenant: tenant.into(), name: name.into() },
                        epoch,
                        inbox_done,
                        state: SessionState::try_from(state as i32).unwrap_or_default(),
                        indexed: None,
                    }))
                })
            })
            .await
    }
}
