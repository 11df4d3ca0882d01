//! Large content such as images, stored once for each tenant under its hash.
//!
//! A session can read only the blobs that it uses. A blob is deleted with the last session that
//! uses it.

use bytes::Bytes;
use sqlx::AnyConnection;

use super::{Database, Result, sessions};
use crate::ids::{SessionId, SessionKey};

pub(super) struct Blob {
    tenant: String,
    hash: String,
}

#[derive(Clone)]
pub struct Blobs {
    pub(super) db: Database,
}

impl Blobs {
    /// Stores `data` for as long as the session exists, and returns its id.
    pub async fn put(&self, session: &SessionKey, data: Bytes) -> Result<String> {
        let session = session.clone();
        let hash = blake3::hash(&data).to_string();
        self.db.write(move |tx| Box::pin(async move {
            // The lock stops the session from being deleted before its use of the blob is recorded.
            sessions::lock(tx, &session.id).await?;
            // The no-op update locks an existing blob, so that a purge cannot delete it meanwhile.
            sqlx::query("INSERT INTO blobs (tenant, hash, data) VALUES ($1, $2, $3) ON CONFLICT (tenant, hash) DO UPDATE SET hash = excluded.hash")
                .bind(&*session.tenant).bind(&hash).bind(&*data).execute(&mut *tx).await?;
            sqlx::query("INSERT INTO blob_uses (session_id, tenant, hash) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING")
                .bind(&*session.id).bind(&*session.tenant).bind(&hash).execute(tx).await?;
            Ok(hash)
        })).await
    }

    /// Returns `None` unless this session uses the blob.
    pub async fn get(&self, id: &SessionId, hash: &str) -> Result<Option<Bytes>> {
        let data = sqlx::query_scalar(
            "SELECT data FROM blob_uses JOIN blobs USING (tenant, hash) WHERE session_id = $1 AND hash = $2",
        );
        let data: Option<Vec<u8>> =
            data.bind(&**id).bind(hash).fetch_optional(self.db.reader()).await?;
        Ok(data.map(Bytes::from))
    }
}

/// Returns up to `limit` blobs that the session uses, with their sizes. They are sorted by hash, so
/// that two transactions that release them cannot deadlock.
pub(super) async fn used_by(
    tx: &mut AnyConnection,
    id: &SessionId,
    limit: i64,
) -> Result<Vec<(Blob, i64)>> {
    let rows = sqlx::query_as(
        "SELECT tenant, hash, CAST(LENGTH(data) AS BIGINT) FROM blob_uses JOIN blobs USING (tenant, hash)
         WHERE session_id = $1 ORDER BY hash LIMIT $2",
    );
    let rows: Vec<(String, String, i64)> = rows.bind(&**id).bind(limit).fetch_all(tx).await?;
    Ok(rows.into_iter().map(|(tenant, hash, size)| (Blob { tenant, hash }, size)).collect())
}

/// Ends the session's use of the blob, and removes the blob if no other session uses it.
pub(super) async fn release(tx: &mut AnyConnection, id: &SessionId, blob: &Blob) -> Result<()> {
    let used = sqlx::query("DELETE FROM blob_uses WHERE session_id = $1 AND hash = $2");
    used.bind(&**id).bind(&blob.hash).execute(&mut *tx).await?;
    // With the lock, the second of two concurrent releases sees that the first has committed.
    let lock = "UPDATE blobs SET hash = hash WHERE tenant = $1 AND hash = $2";
    let delete = "DELETE FROM blobs WHERE tenant = $1 AND hash = $2 AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE tenant = $1 AND hash = $2)";
    // SQLite has only one writer, so it needs no lock, and the update would copy the whole row.
    let needs_lock = tx.backend_name() != "SQLite";
    for sql in needs_lock.then_some(lock).into_iter().chain([delete]) {
        sqlx::query(sql).bind(&blob.tenant).bind(&blob.hash).execute(&mut *tx).await?;
    }
    Ok(())
}
