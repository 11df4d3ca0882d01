//! Opens and migrates the database, and hides most differences between SQLite and PostgreSQL.
//!
//! The handles read through [`Database::reader`] and write through [`Database::write`]. Writes that
//! remove a user's data go through [`erasing`].

pub mod backup;
mod erasing;
mod reader;
mod sqlite;
pub(super) mod wakeups;
mod writer;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::BoxFuture;
use sqlx::any::AnyPoolOptions;
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::{AnyConnection, AnyPool, AssertSqlSafe, Executor, Row, SqlSafeStr, SqlStr};
use tokio::time::timeout;
use url::Url;

pub(super) use self::reader::Reader;
use self::wakeups::Wakeups;
use self::writer::Writer;
use super::Result;

/// A released migration is never edited, and migrations only add, so two versions can run side by
/// side. Each entry is a name, the shared SQL, extra SQL for SQLite, and extra SQL for PostgreSQL.
const MIGRATIONS: &[[&str; 4]] = &[
    ["sessions", include_str!("../../../migrations/0001_sessions.sql"), "", ""],
    ["vaults", include_str!("../../../migrations/0002_vaults.sql"), "", ""],
    [
        "memories",
        include_str!("../../../migrations/0003_memories.sql"),
        include_str!("../../../migrations/0003_memories.sqlite.sql"),
        include_str!("../../../migrations/0003_memories.postgres.sql"),
    ],
    ["skills", include_str!("../../../migrations/0004_skills.sql"), "", ""],
    ["checkpoints", include_str!("../../../migrations/0005_checkpoints.sql"), "", ""],
    ["masking_keys", include_str!("../../../migrations/0006_masking_keys.sql"), "", ""],
    [
        "deletion",
        include_str!("../../../migrations/0007_deletion.sql"),
        include_str!("../../../migrations/0007_deletion.sqlite.sql"),
        include_str!("../../../migrations/0007_deletion.postgres.sql"),
    ],
    [
        "unclaimed_snapshots",
        include_str!("../../../migrations/0008_unclaimed_snapshots.sql"),
        "",
        "",
    ],
    ["originals", include_str!("../../../migrations/0009_originals.sql"), "", ""],
    ["usage", include_str!("../../../migrations/0010_usage.sql"), "", ""],
    ["grants", include_str!("../../../migrations/0011_grants.sql"), "", ""],
    [
        "network",
        include_str!("../../../migrations/0012_network.sql"),
        "",
        include_str!("../../../migrations/0012_network.postgres.sql"),
    ],
    ["attempts", include_str!("../../../migrations/0013_attempts.sql"), "", ""],
    ["webhooks", include_str!("../../../migrations/0014_webhooks.sql"), "", ""],
    ["session_agents", include_str!("../../../migrations/0015_session_agents.sql"), "", ""],
    ["files", include_str!("../../../migrations/0016_files.sql"), "", ""],
    ["memory_stores", include_str!("../../../migrations/0017_memory_stores.sql"), "", ""],
    ["definitions", include_str!("../../../migrations/0018_definitions.sql"), "", ""],
    ["schedules", include_str!("../../../migrations/0019_schedules.sql"), "", ""],
    ["credentials", include_str!("../../../migrations/0020_credentials.sql"), "", ""],
];

/// A replica that freezes inside a transaction must not keep its row locks.
const POSTGRES_SETUP: &str =
    "SET idle_in_transaction_session_timeout = '2s'; SET statement_timeout = '30s'";
/// Returns `on` on a standby, and on a primary that has been fenced off.
pub(super) const IS_READ_ONLY: &str = "SHOW transaction_read_only";

const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than the statement timeout, so only an unresponsive connection reaches it.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(35);
/// Applies to each stage of closing.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Database {
    pub(super) pool: AnyPool,
    pub(super) dialect: Dialect,
    /// `None` on PostgreSQL.
    files: Option<Arc<sqlite::Files>>,
    writer: Writer,
    pub(super) wakeups: Arc<Wakeups>,
}

#[derive(Clone)]
pub(super) enum Dialect {
    Sqlite { path: Arc<Path> },
    Postgres { url: Arc<str> },
}

impl Database {
    /// Connects to `sqlite://PATH` or `postgres://…` and brings the schema up to date.
    pub async fn open(url: &str) -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        let dialect = Dialect::parse(url)?;
        let (url, options, files) = match &dialect {
            Dialect::Sqlite { path } => {
                (sqlite::url(path)?, sqlite_pool(), Some(Arc::new(sqlite::Files::open(path)?)))
            }
            Dialect::Postgres { url } => (url.to_string(), postgres_pool(), None),
        };
        let pool = options.acquire_timeout(ACQUIRE_TIMEOUT).connect(&url).await;
        let pool = pool.with_context(|| {
            let name = dialect.describe();
            format!("cannot open {name}; check --database, and that it is running and takes writes")
        })?;
        dialect
            .migrator()
            .run(&pool)
            .await
            .context("cannot bring the database's schema up to date")?;
        let writer = match &files {
            Some(files) => Writer::grouped(pool.clone(), files.writing.clone()),
            None => Writer::Concurrent(pool.clone()),
        };
        Ok(Self { pool, dialect, files, writer, wakeups: Arc::default() })
    }

    /// Closes all connections. Afterwards SQLite's main file holds everything, unless another
    /// process has it open, in which case that happens when the other process closes it.
    pub async fn close(&self) -> anyhow::Result<()> {
        if let Some(files) = &self.files {
            // If this times out, the next start scrubs instead.
            drop(timeout(CLOSE_TIMEOUT, files.scrub()).await);
        }
        drop(timeout(CLOSE_TIMEOUT, self.pool.close()).await);
        let Some(files) = &self.files else { return Ok(()) };
        let is_complete = files.close().await.with_context(|| {
            format!("nothing is lost, but {} is whole only with its -wal file", self.describe())
        })?;
        if !is_complete {
            tracing::warn!("another process is reading the database, so its -wal file stays");
        }
        Ok(())
    }

    /// An id that all replicas on this database share, and that no other database has.
    pub async fn deployment_id(&self) -> Result<String> {
        self.write(|tx| {
            Box::pin(async move {
                sqlx::query(
                    "INSERT INTO deployment (singleton, id) VALUES (1, $1) ON CONFLICT DO NOTHING",
                )
                .bind(crate::ids::generate())
                .execute(&mut *tx)
                .await?;
                Ok(sqlx::query_scalar("SELECT id FROM deployment").fetch_one(tx).await?)
            })
        })
        .await
    }

    pub fn sqlite_path(&self) -> Option<&Path> {
        match &self.dialect {
            Dialect::Sqlite { path } => Some(path),
            Dialect::Postgres { .. } => None,
        }
    }

    /// Names the database without its password.
    pub fn describe(&self) -> String {
        self.dialect.describe()
    }

    /// Makes this process the only server on a SQLite file, for as long as the result is kept.
    /// Earlier servers are then known to be dead, so their leases are ended at once.
    pub async fn lock(&self) -> anyhow::Result<Option<File>> {
        let Some(files) = &self.files else { return Ok(None) };
        let lock = files.lock().await?;
        if let Err(error) = files.make_shrinkable().await {
            tracing::warn!(
                %error,
                "could not rewrite the database, so it may hold deleted data; free twice its size on the disk and restart"
            );
        }
        self.pool.execute("DELETE FROM replicas").await?;
        Ok(Some(lock))
    }

    pub(super) fn reader(&self) -> Reader<'_> {
        Reader(&self.pool)
    }

    /// Runs `job` in a transaction, which finishes even if the caller is cancelled.
    pub(super) async fn write<T, F>(&self, job: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, Result<T>> + Send + 'static,
    {
        let (value, woken) = self.writer.write(|tx| Box::pin(wakeups::collect(job(tx)))).await?;
        self.wakeups.add(woken);
        Ok(value)
    }

    /// Fills in `{now}`, the database's clock, and `{skip_locked}`.
    pub(super) fn sql(&self, template: &'static str) -> SqlStr {
        let (now, skip_locked) = match self.dialect {
            Dialect::Sqlite { .. } => ("CAST(unixepoch('subsec') * 1000000 AS BIGINT)", ""),
            Dialect::Postgres { .. } => (
                "CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS BIGINT)",
                "FOR UPDATE SKIP LOCKED",
            ),
        };
        AssertSqlSafe(template.replace("{now}", now).replace("{skip_locked}", skip_locked))
            .into_sql_str()
    }
}

fn sqlite_pool() -> AnyPoolOptions {
    AnyPoolOptions::new().max_connections(5).test_before_acquire(false).after_connect(
        |connection, _| Box::pin(async move { connection.execute(sqlite::SETUP).await.map(drop) }),
    )
}

/// After a failover the old primary may keep its connections open. Dropping them makes new
/// connections resolve the host again. This check replaces the pool's own ping.
fn postgres_pool() -> AnyPoolOptions {
    async fn check(connection: &mut AnyConnection) -> sqlx::Result<()> {
        check_writable(connection.fetch_one(IS_READ_ONLY).await?.try_get(0)?)
    }
    AnyPoolOptions::new()
        .max_connections(16)
        .test_before_acquire(false)
        .before_acquire(|connection, _| {
            Box::pin(async move { check(connection).await.map(|()| true) })
        })
        .after_connect(|connection, _| {
            Box::pin(async move {
                connection.execute(POSTGRES_SETUP).await?;
                check(connection).await
            })
        })
}

/// Fails unless the result of [`IS_READ_ONLY`] says that the server accepts writes.
pub(super) fn check_writable(read_only: String) -> sqlx::Result<()> {
    if read_only != "off" {
        let problem = "the PostgreSQL server is read-only; waiting for a primary at its address";
        return Err(sqlx::Error::Configuration(problem.into()));
    }
    Ok(())
}

pub(super) async fn with_timeout<T>(
    work: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    let result = timeout(RESPONSE_TIMEOUT, work).await;
    result.unwrap_or_else(|elapsed| Err(sqlx::Error::Io(elapsed.into())))
}

impl Dialect {
    fn parse(url: &str) -> anyhow::Result<Self> {
        match url.trim().split_once("://") {
            Some(("sqlite", path)) if path.starts_with('~') => {
                bail!("--database: no shell expands `~` there, so write the folder out")
            }
            Some(("sqlite", path)) if !path.is_empty() => {
                Ok(Self::Sqlite { path: std::path::absolute(path)?.into() })
            }
            Some(("postgres" | "postgresql", _)) => Ok(Self::Postgres { url: url.trim().into() }),
            _ => bail!("--database must be sqlite://PATH or postgres://USER:PASSWORD@HOST/NAME"),
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Sqlite { path } => format!("the SQLite database {}", path.display()),
            Self::Postgres { url } => match Url::parse(url) {
                Ok(url) => format!(
                    "the PostgreSQL database {}{}",
                    url.host_str().unwrap_or_default(),
                    url.path()
                ),
                Err(_) => "the PostgreSQL database".into(),
            },
        }
    }

    fn migrator(&self) -> Migrator {
        let migrations =
            MIGRATIONS.iter().zip(1..).map(|([name, sql, sqlite, postgres], version)| {
                let sql = match self {
                    Self::Sqlite { .. } => sql.replace("BYTEA", "BLOB") + sqlite,
                    Self::Postgres { .. } => format!("{sql}{postgres}"),
                };
                Migration::new(
                    version,
                    (*name).into(),
                    MigrationType::Simple,
                    AssertSqlSafe(sql).into_sql_str(),
                    false,
                )
            });
        let mut migrator = Migrator::with_migrations(migrations.collect());
        migrator.set_ignore_missing(true);
        migrator
    }
}
