//! Manages SQLite's files, so that deleted data is erased from them, a delete works on a full disk,
//! and a clean shutdown leaves everything in the main file.
//!
//! Erasing has four parts. `secure_delete` zeroes the rows, `incremental_vacuum` returns their
//! pages to the file system, a WAL checkpoint empties the write-ahead log (WAL), and [`gaps`]
//! clears stray copies. The last two together are called a scrub. Each blocks the writer only
//! briefly, and none is on the path of a session's step.

mod gaps;
mod reserve;
#[cfg(test)]
mod tests;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, bail};
use backon::{ConstantBuilder, Retryable};
use futures::future::BoxFuture;
use sqlx::{AnyConnection, Connection, Executor};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::sleep;
use url::Url;

use self::reserve::Reserve;
use crate::store::Result;

pub const SETUP: &str = "PRAGMA busy_timeout = 5000; PRAGMA journal_mode = WAL;
                         PRAGMA synchronous = FULL; PRAGMA secure_delete = ON";
/// How long a WAL checkpoint waits for readers while it blocks the writer.
const SHORT_WAIT: &str = "PRAGMA busy_timeout = 25";
const CHECKPOINT_TRIES: usize = 4;
const CHECKPOINT_RETRY_DELAY: Duration = Duration::from_millis(50);
const SHRINK_STEP: &str = "PRAGMA incremental_vacuum(256)";
const PAGES_PER_LOCK: usize = 1_024;
/// In a file up to this size, a delete waits for the search for stray copies.
const SMALL_FILE_BYTES: u64 = 64 << 20;
/// Gives a server that is shutting down seven seconds to release the lock.
const LOCK_RETRY: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(50)).with_max_times(140);
/// The value of `PRAGMA auto_vacuum` that means INCREMENTAL.
const INCREMENTAL: i64 = 2;

pub struct Files {
    path: PathBuf,
    wal: PathBuf,
    /// Never closed: closing any descriptor of a file drops all of the process's locks on it,
    /// SQLite's included.
    main: &'static File,
    reserve: Reserve,
    /// Held for each of the writer's transactions. It is fair, which SQLite's own lock is not.
    pub writing: Arc<Mutex<()>>,
    scrubbing: Mutex<()>,
    /// Whether something was deleted since the last scrub began.
    needs_scrub: AtomicBool,
}

impl Files {
    /// Creates the file if it is missing. Call it before connecting.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        if let Some(folder) = path.parent() {
            // It will hold every conversation.
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(folder)
                .with_context(|| format!("cannot create {}; check --database", folder.display()))?;
        }
        let reserve = Reserve::beside(path);
        reserve.release_if_disk_is_full();
        let failure = || format!("cannot open {}; check --database", path.display());
        let mut options = File::options();
        let main =
            options.read(true).write(true).create(true).truncate(false).mode(0o600).open(path);
        let main = Box::leak(Box::new(main.with_context(failure)?));
        let mut wal = path.canonicalize().with_context(failure)?.into_os_string();
        wal.push("-wal");
        Ok(Self {
            path: path.into(),
            wal: wal.into(),
            main,
            reserve,
            writing: Arc::default(),
            scrubbing: Mutex::default(),
            needs_scrub: AtomicBool::new(false),
        })
    }

    /// Makes this process the only server on the file, for as long as the result is kept.
    pub async fn lock(&self) -> anyhow::Result<File> {
        let lock = File::create(self.path.with_added_extension("lock"))?;
        let locked = (|| async { lock.try_lock() })
            .retry(LOCK_RETRY)
            .when(|error| matches!(error, TryLockError::WouldBlock))
            .await;
        match locked {
            Ok(()) => Ok(lock),
            Err(TryLockError::Error(error)) => Err(error).context("cannot lock the database"),
            Err(TryLockError::WouldBlock) => {
                let path = self.path.display();
                bail!("another `berth serve` is using {path}; replicas need PostgreSQL")
            }
        }
    }

    /// Rewrites a file that cannot shrink yet, which also drops whatever was deleted from it before.
    pub async fn make_shrinkable(&self) -> sqlx::Result<()> {
        let mut connection = self.connect().await?;
        let mode: i64 = sqlx::query_scalar("PRAGMA auto_vacuum").fetch_one(&mut connection).await?;
        if mode != INCREMENTAL {
            if self.main.metadata()?.len() > SMALL_FILE_BYTES {
                tracing::info!("rewriting the database once, so that deletes free their space");
            }
            connection.execute(SETUP).await?;
            let rewritten = connection.execute("PRAGMA auto_vacuum = INCREMENTAL; VACUUM").await;
            // Empty the WAL even after a failure, which may have let it fill the disk.
            empty_wal(&mut connection).await?;
            rewritten?;
        }
        connection.close().await
    }

    /// Creates the reserve, and schedules a scrub in case the last server crashed after a delete.
    pub async fn start_serving(&self) {
        self.note_delete();
        if let Err(error) = self.reserve.create() {
            tracing::warn!(%error, "cannot set disk space aside for deletes");
        }
        self.fill_reserve().await;
    }

    pub async fn fill_reserve(&self) {
        // The lock keeps this from taking back space that a delete is using.
        let _writing = self.writing.lock().await;
        self.reserve.fill().await;
    }

    pub fn note_delete(&self) {
        self.needs_scrub.store(true, Ordering::SeqCst);
    }

    /// Releases the reserve and runs a delete in the freed space, while other writes are blocked.
    pub async fn delete_on_full_disk<T, F>(&self, job: F) -> Result<T>
    where
        F: for<'c> FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, Result<T>>,
    {
        let _writing = self.writing.lock().await;
        self.reserve.release();
        let deleted = async {
            let mut connection = self.connect().await?;
            drop(empty_wal(&mut connection).await);
            if gaps::is_mapped(self.main).unwrap_or(false) {
                // Zeroing a large row writes as much to the WAL. Shrinking removes its pages
                // anyway.
                connection.execute("PRAGMA secure_delete = FAST").await?;
            }
            let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
            let value = job(&mut transaction).await?;
            transaction.commit().await?;
            loop {
                let has_more = shrink(&mut connection).await.unwrap_or(false);
                drop(empty_wal(&mut connection).await);
                if !has_more {
                    return Ok(value);
                }
            }
        };
        let deleted = deleted.await;
        self.reserve.fill().await;
        deleted
    }

    /// The part of a scrub that a delete waits for. In a large file, the search for stray copies is
    /// left to the maintenance task.
    pub async fn scrub_after_delete(&self) -> sqlx::Result<()> {
        if self.main.metadata()?.len() <= SMALL_FILE_BYTES {
            return self.scrub().await;
        }
        self.with_empty_wal(&mut self.connect().await?).await.map(drop)
    }

    /// Erases deleted data from the WAL and from the gaps in pages. While a long read such as a
    /// backup still needs the old pages, this leaves the work to the next call.
    pub async fn scrub(&self) -> sqlx::Result<()> {
        let _scrubbing = self.scrubbing.lock().await;
        if !self.needs_scrub.swap(false, Ordering::SeqCst) {
            return Ok(());
        }
        let finished = self.try_scrub().await;
        if !matches!(finished, Ok(true)) {
            self.note_delete();
        }
        finished.map(drop)
    }

    async fn try_scrub(&self) -> sqlx::Result<bool> {
        let mut connection = self.connect().await?;
        let main = self.main;
        if self.with_empty_wal(&mut connection).await?.is_none() {
            return Ok(false);
        }
        for pages in blocking(move || gaps::find(main)).await?.chunks(PAGES_PER_LOCK) {
            let Some(_writing) = self.with_empty_wal(&mut connection).await? else {
                return Ok(false);
            };
            let lock = connection.begin_with("BEGIN IMMEDIATE").await?;
            // Another process, such as `berth keys`, may have written just before the lock.
            if fs::metadata(&self.wal)?.len() > 0 {
                return Ok(false);
            }
            // This runs inline, because a blocking task could outlive the lock if this future were
            // dropped.
            gaps::clear(main, pages)?;
            lock.rollback().await?;
            // Makes every connection drop its cached pages, or one could write the copies back.
            if !empty_wal(&mut connection).await? {
                return Ok(false);
            }
        }
        blocking(move || main.sync_data()).await?;
        Ok(true)
    }

    /// Moves everything to the main file. Returns false if another process is reading the WAL.
    pub async fn close(&self) -> Result<bool> {
        let close = async || {
            let mut connection = self.connect().await?;
            let is_complete = self.with_empty_wal(&mut connection).await?.is_some();
            connection.close().await?;
            Ok::<_, sqlx::Error>(is_complete)
        };
        let mut is_complete = close().await;
        if is_complete.is_err() {
            self.reserve.release();
            is_complete = close().await;
        }
        self.reserve.fill().await;
        Ok(is_complete?)
    }

    /// Empties the WAL, and blocks the writer until the guard is dropped. Returns `None` if a
    /// reader still needs the WAL after a few tries.
    async fn with_empty_wal(
        &self,
        connection: &mut AnyConnection,
    ) -> sqlx::Result<Option<MutexGuard<'_, ()>>> {
        for _ in 0..CHECKPOINT_TRIES {
            let writing = self.writing.lock().await;
            if empty_wal(connection).await? {
                return Ok(Some(writing));
            }
            drop(writing);
            sleep(CHECKPOINT_RETRY_DELAY).await;
        }
        Ok(None)
    }

    /// Opens a connection outside the pool, so that its settings affect no other.
    async fn connect(&self) -> sqlx::Result<AnyConnection> {
        let mut connection = AnyConnection::connect(&url(&self.path)?).await?;
        connection.execute(SETUP).await?;
        connection.execute(SHORT_WAIT).await?;
        Ok(connection)
    }
}

/// A connection URL that opens the file only if it exists.
pub fn url(path: &Path) -> sqlx::Result<String> {
    let file = Url::from_file_path(path)
        .map_err(|()| sqlx::Error::Configuration("--database has no usable path".into()))?;
    Ok(format!("sqlite://{}?mode=rw", file.path()))
}

/// Returns some free pages to the file system. The result says whether more remain.
pub async fn shrink(connection: &mut AnyConnection) -> sqlx::Result<bool> {
    let free_pages = || sqlx::query_scalar::<_, i64>("PRAGMA freelist_count");
    let before = free_pages().fetch_one(&mut *connection).await?;
    connection.execute(SHRINK_STEP).await?;
    Ok((1..before).contains(&free_pages().fetch_one(connection).await?))
}

/// Returns false if a reader still needs the WAL.
async fn empty_wal(connection: &mut AnyConnection) -> sqlx::Result<bool> {
    let checkpoint = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)");
    let is_busy: i64 = checkpoint.fetch_one(connection).await?;
    Ok(is_busy == 0)
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
