//! Large content, stored once for each tenant under its hash.

use bytes::Bytes;
use sqlx::AnyConnection;

use super::{Result, Store, sessions};
use crate::ids::{SessionId, SessionKey};

impl Store {
    /// Stores `data` for as long as the session exists, and returns its id.
    pub async fn put_blob(&self, session: &SessionKey, data: Bytes) -> Result<String> {
        let session = session.clone();
        let hash = blake3::hash(&data).to_string();
        self.db.write(move |tx| Box::pin(async move {
            // Locking the session keeps a delete from slipping between the blob and its use.
            sessions::lock(tx, &session.id).await?;
            // The update locks a row that exists, so that no purge takes it before its use is written.
            sqlx::query("INSERT INTO blobs (tenant, hash, data) VALUES ($1, $2, $3) ON CONFLICT (tenant, hash) DO UPDATE SET hash = excluded.hash")
                .bind(&*session.tenant).bind(&hash).bind(&*data).execute(&mut *tx).await?;
            sqlx::query("INSERT INTO blob_uses (session_id, tenant, hash) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING")
                .bind(&*session.id).bind(&*session.tenant).bind(&hash).execute(tx).await?;
            Ok(hash)
        })).await
    }

    /// `None` unless this session uses the blob.
    pub async fn blob(&self, id: &SessionId, hash: &str) -> Result<Option<Bytes>> {
        let data = sqlx::query_scalar(
            "SELECT data FROM blob_uses JOIN blobs USING (tenant, hash) WHERE session_id = $1 AND hash = $2",
        );
        let data: Option<Vec<u8>> =
            data.bind(&**id).bind(hash).fetch_optional(self.db.reader()).await?;
        Ok(data.map(Bytes::from))
    }
}

/// Removes the blobs that only this session uses.
pub(super) async fn purge(tx: &mut AnyConnection, session: &SessionKey) -> Result<()> {
    let used = sqlx::query_scalar("DELETE FROM blob_uses WHERE session_id = $1 RETURNING hash")
        .bind(&*session.id);
    let mut hashes: Vec<String> = used.fetch_all(&mut *tx).await?;
    hashes.sort();
    for hash in hashes {
        // Locking first lets the second of two purges see that the first one's use is gone.
        for sql in [
            "UPDATE blobs SET hash = hash WHERE tenant = $1 AND hash = $2",
            "DELETE FROM blobs WHERE tenant = $1 AND hash = $2 AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE tenant = $1 AND hash = $2)",
        ] {
            sqlx::query(sql).bind(&*session.tenant).bind(&hash).execute(&mut *tx).await?;
        }
    }
    Ok(())
}
