//! Writes that remove a user's data.
//!
//! On SQLite, deletes work on a full disk, and the data is erased from the files before they
//! return. [`Database::scrub_pending`] finishes later if a long read or a failure prevents that,
//! and searches a large file for stray copies. On PostgreSQL these are ordinary writes, and
//! autovacuum reclaims the space.

use futures::future::BoxFuture;
use sqlx::AnyConnection;

use super::{Database, sqlite};
use crate::store::{Error, Result};

impl Database {
    /// Like [`Self::write`], for a job that only deletes. It may be run twice.
    pub(in crate::store) async fn delete<T, F>(&self, job: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, Result<T>>,
        F: Clone + Send + 'static,
    {
        let value = self.delete_part(job).await?;
        self.scrub().await;
        Ok(value)
    }

    /// Runs one of several deletes. The caller must call [`Self::scrub`] after the last.
    pub(in crate::store) async fn delete_part<T, F>(&self, job: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, Result<T>>,
        F: Clone + Send + 'static,
    {
        let Some(files) = self.files.clone() else { return self.write(job).await };
        let db = self.clone();
        detached(async move {
            let value = match db.write(job.clone()).await {
                // A full disk causes several kinds of error, and fails every job in the group.
                Err(Error::Database(_)) => files.delete_on_full_disk(job).await?,
                deleted => deleted?,
            };
            db.shrink().await;
            files.note_delete();
            Ok(value)
        })
        .await
    }

    /// Like [`Self::write`], for a job that overwrites a user's data.
    pub(in crate::store) async fn replace<T, F>(&self, job: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, Result<T>> + Send + 'static,
    {
        let db = self.clone();
        detached(async move {
            let value = db.write(job).await?;
            if let Some(files) = &db.files {
                files.note_delete();
            }
            db.scrub().await;
            Ok(value)
        })
        .await
    }

    /// Erases deleted data from SQLite's files. The rows are already deleted, so a failure is only
    /// logged, and the maintenance task tries again.
    pub(in crate::store) async fn scrub(&self) {
        let Some(files) = self.files.clone() else { return };
        let scrub = async move { with_free_space(&files, || files.scrub_after_delete()).await };
        warn_on_failure(detached(scrub).await);
    }

    /// Reserves disk space for deletes, and schedules a scrub in case the last server crashed.
    pub(in crate::store) async fn start_serving(&self) {
        if let Some(files) = &self.files {
            files.start_serving().await;
        }
    }

    /// Refills the reserved disk space, and finishes any scrub that a delete left undone.
    pub(in crate::store) async fn scrub_pending(&self) {
        if let Some(files) = &self.files {
            files.fill_reserve().await;
            warn_on_failure(with_free_space(files, || files.scrub()).await);
        }
    }

    async fn shrink(&self) {
        let Some(files) = &self.files else { return };
        loop {
            match self.write(|tx| Box::pin(async move { Ok(sqlite::shrink(tx).await?) })).await {
                Ok(true) => {}
                Ok(false) => return,
                Err(_) => return warn_on_failure(free_space(files).await),
            }
        }
    }
}

/// Runs `scrub`, and once more after freeing space, since emptying the WAL can grow the main file.
async fn with_free_space<F>(files: &sqlite::Files, scrub: impl Fn() -> F) -> Result<()>
where
    F: Future<Output = sqlx::Result<()>>,
{
    if scrub().await.is_err() {
        free_space(files).await?;
        scrub().await?;
    }
    Ok(())
}

/// Shrinks the file and empties the WAL, using the reserved disk space.
async fn free_space(files: &sqlite::Files) -> Result<()> {
    files.delete_on_full_disk(|_| Box::pin(async { Ok(()) })).await
}

/// Runs `work` to completion even if the caller is cancelled.
async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.unwrap_or_else(|_| Err(sqlx::Error::WorkerCrashed.into()))
}

fn warn_on_failure(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "deleted data is still in the database's files; trying again soon");
    }
}
