//! Writes that remove a user's data. On SQLite they work on a full disk, and the data has left the
//! files when they return. On PostgreSQL they are ordinary writes, and autovacuum does the rest.

use futures::future::BoxFuture;
use sqlx::AnyConnection;

use super::{Database, Error, Result, sqlite};

impl Database {
    /// Like [`Self::write`], for a job that only deletes. It may be run twice.
    pub(super) async fn delete<T, F>(&self, job: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, Result<T>>,
        F: Clone + Send + 'static,
    {
        let value = self.delete_part(job).await?;
        self.scrub().await;
        Ok(value)
    }

    /// One of several deletes, after which the caller calls [`Self::scrub`].
    pub(super) async fn delete_part<T, F>(&self, job: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, Result<T>>,
        F: Clone + Send + 'static,
    {
        let Some(files) = self.files.clone() else { return self.write(job).await };
        let db = self.clone();
        detached(async move {
            let value = match db.write(job.clone()).await {
                // A full disk shows as several errors, and fails a whole group of jobs.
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
    pub(super) async fn replace<T, F>(&self, job: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, Result<T>> + Send + 'static,
    {
        let db = self.clone();
        detached(async move {
            let value = db.write(job).await?;
            db.files.iter().for_each(|files| files.note_delete());
            db.scrub().await;
            Ok(value)
        })
        .await
    }

    /// The rows are gone already, so a failure is only logged, and upkeep tries again.
    pub(super) async fn scrub(&self) {
        let Some(files) = self.files.clone() else { return };
        let scrub = async move { with_room(&files, || files.scrub_after_delete()).await };
        report(detached(scrub).await);
    }

    async fn shrink(&self) {
        let Some(files) = &self.files else { return };
        loop {
            match self.write(|tx| Box::pin(async move { Ok(sqlite::shrink(tx).await?) })).await {
                Ok(true) => {}
                Ok(false) => return,
                Err(_) => return report(make_room(files).await),
            }
        }
    }
}

/// Tries `scrub` again after making room, since emptying the log can grow the main file.
pub(super) async fn with_room<F>(files: &sqlite::Files, scrub: impl Fn() -> F) -> Result<()>
where
    F: Future<Output = sqlx::Result<()>>,
{
    if scrub().await.is_err() {
        make_room(files).await?;
        scrub().await?;
    }
    Ok(())
}

/// Shrinks the file and empties the log in the reserve's space.
async fn make_room(files: &sqlite::Files) -> Result<()> {
    files.delete_on_full_disk(|_| Box::pin(async { Ok(()) })).await
}

/// Runs `work` to its end even if the caller goes away.
async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.unwrap_or_else(|_| Err(sqlx::Error::WorkerCrashed.into()))
}

pub(super) fn report(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "deleted data is still in the database's files; trying again soon");
    }
}
