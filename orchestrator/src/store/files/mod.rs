//! Stored files, in chunks, so that no transfer holds a whole file in memory or a long transaction.
//!
//! A row is visible while it has a name and has not expired. An upload, a deleted file and an
//! expired one are all rows that [`Files::erase_expired`] removes, once no session uses them.

mod erasing;
mod upload;

use async_stream::try_stream;
use berth_api::v1::File;
use bytes::Bytes;
use futures::stream::BoxStream;
use sqlx::AnyConnection;

use super::{Database, Error, Result, decode, sessions};
use crate::clock;
use crate::ids::{SessionId, Tenant};

pub struct StoredFile {
    pub content_id: String,
    pub file: File,
}

#[derive(Clone)]
pub struct Files {
    pub(super) db: Database,
}

impl Files {
    pub async fn find(&self, tenant: &Tenant, file_id: &str) -> Result<Option<StoredFile>> {
        let row = sqlx::query_as(
            "SELECT id, body FROM files WHERE tenant = $1 AND name = $2 AND name <> '' AND expires_at > $3",
        );
        let row = row.bind(&**tenant).bind(file_id).bind(clock::now().0);
        row.fetch_optional(self.db.reader()).await?.map(stored).transpose()
    }

    /// Lists files newest first, from just after the one whose content id is `before`.
    pub async fn list(
        &self,
        tenant: &Tenant,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<StoredFile>> {
        let rows = sqlx::query_as(
            "SELECT id, body FROM files WHERE tenant = $1 AND id < $2 AND name <> '' AND expires_at > $3 ORDER BY id DESC LIMIT $4",
        );
        // Ids are hexadecimal, so all sort before `g`.
        let rows = rows.bind(&**tenant).bind(before.unwrap_or("g")).bind(clock::now().0);
        rows.bind(limit as i64).fetch_all(self.db.reader()).await?.into_iter().map(stored).collect()
    }

    /// Fails, rather than ending early, if the content is erased meanwhile.
    pub fn read(&self, content_id: &str, size_bytes: i64) -> BoxStream<'static, Result<Bytes>> {
        let (db, id) = (self.db.clone(), content_id.to_owned());
        Box::pin(try_stream! {
            let mut position = 0;
            while position < size_bytes {
                let chunk = sqlx::query_scalar("SELECT data FROM file_chunks WHERE file_id = $1 AND position = $2");
                let chunk: Option<Vec<u8>> = chunk.bind(&id).bind(position).fetch_optional(db.reader()).await?;
                let chunk = chunk.ok_or(Error::FileGone)?;
                position += chunk.len() as i64;
                yield chunk.into();
            }
        })
    }

    /// Keeps the content for as long as the session exists.
    pub async fn keep_for(&self, session: &SessionId, content_id: &str) -> Result<()> {
        let (session, content_id) = (session.clone(), content_id.to_owned());
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    sessions::lock(tx, &session).await?;
                    keep_for(tx, &session, &content_id).await
                })
            })
            .await
    }
}

pub(super) async fn keep_for(
    tx: &mut AnyConnection,
    session: &SessionId,
    content_id: &str,
) -> Result<()> {
    let lock = sqlx::query("UPDATE files SET size = size WHERE id = $1 AND is_erasing = 0");
    if lock.bind(content_id).execute(&mut *tx).await?.rows_affected() == 0 {
        return Err(Error::FileGone);
    }
    sqlx::query(
        "INSERT INTO file_uses (session_id, file_id) VALUES ($1, $2) ON CONFLICT DO NOTHING",
    )
    .bind(&**session)
    .bind(content_id)
    .execute(tx)
    .await?;
    Ok(())
}

fn stored((content_id, body): (String, Vec<u8>)) -> Result<StoredFile> {
    Ok(StoredFile { content_id, file: decode(body)? })
}
