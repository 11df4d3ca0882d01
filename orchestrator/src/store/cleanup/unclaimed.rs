//! Finds sandboxes and snapshots that exist but that no session refers to.
//!
//! An unclaimed snapshot is first only noted. It is listed for removal after a grace period, or as
//! soon as its session is deleted.

use berth_machine::Time;

use super::{Cleanup, RemovalTarget, schedule};
use crate::clock;
use crate::ids::Tenant;
use crate::store::Result;

const BATCH: i64 = 1_000;

impl Cleanup {
    /// Notes the snapshot unless a session has it as a checkpoint. A checkpoint's row is written
    /// before its snapshot is taken, so a snapshot with no row will never be claimed.
    pub async fn note_if_unclaimed(
        &self,
        tenant: &Tenant,
        store_id: &str,
        session_id: &str,
        snapshot_id: &str,
    ) -> Result<()> {
        let known = sqlx::query(
            "SELECT 1 FROM checkpoints WHERE snapshot_id = $1
             UNION ALL SELECT 1 FROM unclaimed_snapshots WHERE snapshot_id = $1 LIMIT 1",
        );
        if known.bind(snapshot_id).fetch_optional(self.db.reader()).await?.is_some() {
            return Ok(());
        }
        tracing::info!(%tenant, snapshot_id, "found a checkpoint that no session claims");
        let values = [snapshot_id, tenant, store_id, session_id].map(String::from);
        let noted = self.db.write(move |tx| {
            Box::pin(async move {
                let insert = sqlx::query(
                    "INSERT INTO unclaimed_snapshots (snapshot_id, tenant, store_id, session_id, found_at)
                     VALUES ($1, $2, $3, (SELECT id FROM sessions WHERE id = $4), $5) ON CONFLICT DO NOTHING",
                );
                let insert = values.iter().fold(insert, |insert, value| insert.bind(value));
                insert.bind(clock::now().0).execute(tx).await?;
                Ok(())
            })
        });
        noted.await
    }

    /// Lists for removal the snapshots noted before `found_before`, and those whose session was
    /// deleted since.
    pub async fn discard_unclaimed(&self, found_before: Time) -> Result<()> {
        let due = sqlx::query_as(
            "SELECT snapshot_id, tenant, store_id FROM unclaimed_snapshots AS found
             WHERE found_at < $1 OR (session_id IS NOT NULL AND NOT EXISTS (
                 SELECT 1 FROM sessions WHERE id = found.session_id AND sessions.tenant = found.tenant
             )) LIMIT $2",
        );
        let due: Vec<(String, String, String)> =
            due.bind(found_before.0).bind(BATCH).fetch_all(self.db.reader()).await?;
        for (snapshot_id, tenant, store_id) in due {
            let discarded = self.db.write(move |tx| {
                Box::pin(async move {
                    let delete =
                        sqlx::query("DELETE FROM unclaimed_snapshots WHERE snapshot_id = $1");
                    delete.bind(&snapshot_id).execute(&mut *tx).await?;
                    schedule(tx, &tenant.into(), snapshot_id, RemovalTarget::Snapshot { store_id })
                        .await
                })
            });
            discarded.await?;
        }
        Ok(())
    }

    pub async fn is_sandbox_claimed(&self, sandbox_id: &str) -> Result<bool> {
        let claim = sqlx::query("SELECT 1 FROM sessions WHERE sandbox_id = $1").bind(sandbox_id);
        Ok(claim.fetch_optional(self.db.reader()).await?.is_some())
    }
}
