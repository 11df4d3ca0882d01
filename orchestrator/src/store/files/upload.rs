//! Writes a file. It has no name until it is whole, and expires if its writer stops.

use std::time::Duration;

use berth_api::v1::File;
use berth_machine::Time;
use bytes::BytesMut;
use prost::Message;
use sqlx::AnyConnection;

use super::Files;
use crate::clock;
use crate::ids::{self, Tenant};
use crate::store::vaults::at_most;
use crate::store::{Error, Result, decode, tenants};

const CHUNK_BYTES: usize = 1 << 20;
const MAX_FILES: i64 = 100_000;
const MAX_TENANT_BYTES: i64 = 100 << 30;
/// Adding up a tenant's files is too slow to do for every chunk.
const BYTES_PER_QUOTA_CHECK: i64 = 32 << 20;
const ABANDONED_AFTER: Duration = Duration::from_secs(60 * 60);

/// Dropping it before it has finished erases what was written.
pub struct Upload {
    files: Files,
    tenant: Tenant,
    content_id: String,
    written: i64,
    buffer: BytesMut,
    is_kept: bool,
}

impl Files {
    pub async fn begin(&self, tenant: &Tenant) -> Result<Upload> {
        let upload = Upload {
            files: self.clone(),
            tenant: tenant.clone(),
            content_id: ids::generate(),
            written: 0,
            buffer: BytesMut::new(),
            is_kept: false,
        };
        let (id, tenant) = (upload.content_id.clone(), tenant.clone());
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    sqlx::query(
                        "INSERT INTO files (id, tenant, expires_at, body) VALUES ($1, $2, $3, $4)",
                    )
                    .bind(id)
                    .bind(&*tenant)
                    .bind(deadline())
                    .bind(Vec::<u8>::new())
                    .execute(&mut *tx)
                    .await?;
                    check_quota(tx, &tenant).await
                })
            })
            .await?;
        Ok(upload)
    }
}

impl Upload {
    pub fn size_bytes(&self) -> i64 {
        self.written + self.buffer.len() as i64
    }

    pub async fn append(&mut self, data: &[u8]) -> Result<()> {
        self.buffer.extend_from_slice(data);
        while self.buffer.len() >= CHUNK_BYTES {
            self.write_chunk().await?;
        }
        Ok(())
    }

    /// Makes the file visible. If one has its id already, that one is returned instead.
    pub async fn finish(mut self, file: File) -> Result<File> {
        self.write_chunk().await?;
        let (id, tenant) = (self.content_id.clone(), self.tenant.clone());
        let expires_at = file.expire_time.map_or(i64::MAX, |time| Time::from(time).0);
        let (name, body) = (file.file_id.clone(), file.encode_to_vec());
        let earlier: Option<Vec<u8>> = self.files.db.write(move |tx| Box::pin(async move {
            tenants::lock(tx, &tenant).await?;
            sqlx::query("UPDATE files SET name = '' WHERE tenant = $1 AND name = $2 AND name <> '' AND expires_at <= $3")
                .bind(&*tenant).bind(&name).bind(clock::now().0).execute(&mut *tx).await?;
            let earlier = sqlx::query_scalar("SELECT body FROM files WHERE tenant = $1 AND name = $2 AND name <> ''");
            if let Some(earlier) = earlier.bind(&*tenant).bind(&name).fetch_optional(&mut *tx).await? {
                return Ok(Some(earlier));
            }
            let named = sqlx::query("UPDATE files SET name = $2, expires_at = $3, body = $4 WHERE id = $1 AND is_erasing = 0");
            if named.bind(id).bind(name).bind(expires_at).bind(body).execute(&mut *tx).await?.rows_affected() == 0 {
                return Err(Error::FileGone);
            }
            check_quota(tx, &tenant).await.map(|()| None)
        })).await?;
        self.is_kept = earlier.is_none();
        earlier.map_or(Ok(file), decode)
    }

    /// Returns the id of content that has no name. It expires unless a session soon uses it.
    pub async fn finish_unnamed(mut self) -> Result<String> {
        self.write_chunk().await?;
        self.is_kept = true;
        Ok(self.content_id.clone())
    }

    async fn write_chunk(&mut self) -> Result<()> {
        let data = self.buffer.split_to(self.buffer.len().min(CHUNK_BYTES));
        if data.is_empty() {
            return Ok(());
        }
        let (id, tenant, position) = (self.content_id.clone(), self.tenant.clone(), self.written);
        self.written += data.len() as i64;
        let size = self.written;
        self.files.db.write(move |tx| Box::pin(async move {
            let grown = sqlx::query("UPDATE files SET size = $2, expires_at = $3 WHERE id = $1 AND is_erasing = 0");
            if grown.bind(&id).bind(size).bind(deadline()).execute(&mut *tx).await?.rows_affected() == 0 {
                return Err(Error::FileGone);
            }
            sqlx::query("INSERT INTO file_chunks (file_id, position, data) VALUES ($1, $2, $3)")
                .bind(id).bind(position).bind(&data[..]).execute(&mut *tx).await?;
            if size % BYTES_PER_QUOTA_CHECK == 0 { check_quota(tx, &tenant).await } else { Ok(()) }
        })).await
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if !self.is_kept {
            let (files, id) = (self.files.clone(), self.content_id.clone());
            // If this fails, the upload expires.
            tokio::spawn(async move { drop(files.erase(&id).await) });
        }
    }
}

fn deadline() -> i64 {
    (clock::now() + ABANDONED_AFTER).0
}

async fn check_quota(tx: &mut AnyConnection, tenant: &Tenant) -> Result<()> {
    let totals = sqlx::query_as(
        "SELECT COUNT(*), CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM files WHERE tenant = $1",
    );
    let (count, bytes) = totals.bind(&**tenant).fetch_one(tx).await?;
    at_most(count, MAX_FILES, "stored files")?;
    at_most(bytes, MAX_TENANT_BYTES, "bytes of stored files")
}
