//! Deletes files. Content is erased in small batches, and only when no session uses it.

use super::Files;
use crate::clock;
use crate::ids::Tenant;
use crate::store::Result;

const CHUNKS_PER_BATCH: i64 = 4;
const FILES_PER_SWEEP: i64 = 1_000;

impl Files {
    /// Returns whether the file existed.
    pub async fn delete(&self, tenant: &Tenant, file_id: &str) -> Result<bool> {
        let (tenant, name) = (tenant.clone(), file_id.to_owned());
        let hidden = self.db.delete_part(move |tx| Box::pin(async move {
            let hide = sqlx::query_scalar(
                "UPDATE files SET name = '', expires_at = 0, body = $4 WHERE tenant = $1 AND name = $2 AND name <> '' AND expires_at > $3 RETURNING id",
            );
            Ok(hide.bind(&*tenant).bind(name).bind(clock::now().0).bind(Vec::<u8>::new()).fetch_optional(tx).await?)
        }));
        let Some::<String>(id) = hidden.await? else { return Ok(false) };
        if let Err(error) = self.erase(&id).await {
            tracing::warn!(%error, "a deleted file is still stored; trying again soon");
        }
        self.db.scrub().await;
        Ok(true)
    }

    pub async fn erase_expired(&self) -> Result<()> {
        let expired = sqlx::query_scalar(
            "SELECT id FROM files WHERE expires_at <= $1 AND NOT EXISTS (SELECT 1 FROM file_uses WHERE file_id = id) LIMIT $2",
        );
        let expired = expired.bind(clock::now().0).bind(FILES_PER_SWEEP);
        let expired: Vec<String> = expired.fetch_all(self.db.reader()).await?;
        for id in expired {
            self.erase(&id).await?;
        }
        Ok(())
    }

    /// Does nothing if the file is visible, or if a session uses it.
    pub(super) async fn erase(&self, id: &str) -> Result<()> {
        while self.erase_batch(id.into()).await? {}
        Ok(())
    }

    /// Returns whether there is more to erase.
    async fn erase_batch(&self, id: String) -> Result<bool> {
        self.db.delete_part(move |tx| Box::pin(async move {
            // The lock comes first, so that the next statement sees any use that has just begun.
            sqlx::query("UPDATE files SET size = size WHERE id = $1").bind(&id).execute(&mut *tx).await?;
            let mark = sqlx::query(
                "UPDATE files SET name = '', expires_at = 0, is_erasing = 1 WHERE id = $1 AND (name = '' OR expires_at <= $2)
                 AND NOT EXISTS (SELECT 1 FROM file_uses WHERE file_id = $1)",
            );
            if mark.bind(&id).bind(clock::now().0).execute(&mut *tx).await?.rows_affected() == 0 {
                return Ok(false);
            }
            let batch = sqlx::query(
                "DELETE FROM file_chunks WHERE file_id = $1 AND position IN (SELECT position FROM file_chunks WHERE file_id = $1 LIMIT $2)",
            );
            let erased = batch.bind(&id).bind(CHUNKS_PER_BATCH).execute(&mut *tx).await?;
            let has_more = erased.rows_affected() == CHUNKS_PER_BATCH as u64;
            if !has_more {
                sqlx::query("DELETE FROM files WHERE id = $1").bind(&id).execute(tx).await?;
            }
            Ok(has_more)
        })).await
    }
}
