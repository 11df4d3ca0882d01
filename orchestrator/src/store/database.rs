//! Opening the database, and the little that differs between its two kinds.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use futures::future::BoxFuture;
use sqlx::any::AnyPoolOptions;
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::{AnyConnection, AnyPool, AssertSqlSafe, Executor, SqlSafeStr, SqlStr};
use url::Url;

use super::Result;
use super::reader::Reader;
use super::writer::Writer;

/// A released migration is never edited, and only adds, so two versions can run side by side.
/// After its name and its SQL come additions for SQLite alone, and for PostgreSQL alone.
const MIGRATIONS: &[[&str; 4]] = &[
    ["sessions", include_str!("../../migrations/0001_sessions.sql"), "", ""],
    ["vaults", include_str!("../../migrations/0002_vaults.sql"), "", ""],
    [
        "memories",
        include_str!("../../migrations/0003_memories.sql"),
        include_str!("../../migrations/0003_memories.sqlite.sql"),
        include_str!("../../migrations/0003_memories.postgres.sql"),
    ],
    ["skills", include_str!("../../migrations/0004_skills.sql"), "", ""],
    ["checkpoints", include_str!("../../migrations/0005_checkpoints.sql"), "", ""],
    ["masking_keys", include_str!("../../migrations/0006_masking_keys.sql"), "", ""],
];

const SQLITE_SETUP: &str =
    "PRAGMA busy_timeout = 5000; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL";
/// A replica that freezes inside a transaction must not keep its row locks.
const POSTGRES_SETUP: &str =
    "SET idle_in_transaction_session_timeout = '2s'; SET statement_timeout = '30s'";

const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than PostgreSQL lets a statement run, so only a silent connection gets this far.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(35);
const PREDECESSOR_WAIT: Duration = Duration::from_secs(7);

#[derive(Clone)]
pub struct Database {
    pub(super) pool: AnyPool,
    pub(super) dialect: Dialect,
    writer: Writer,
}

#[derive(Clone)]
pub(super) enum Dialect {
    Sqlite { path: PathBuf },
    Postgres { url: String },
}

impl Database {
    /// Connects to `sqlite://PATH` or `postgres://…` and brings the schema up to date.
    pub async fn open(url: &str) -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        let dialect = Dialect::parse(url)?;
        let (url, setup, connections) = match &dialect {
            Dialect::Sqlite { path } => (sqlite_url(path)?, SQLITE_SETUP, 5),
            Dialect::Postgres { url } => (url.clone(), POSTGRES_SETUP, 16),
        };
        let pool = AnyPoolOptions::new()
            .max_connections(connections)
            .acquire_timeout(ACQUIRE_TIMEOUT)
            .test_before_acquire(matches!(dialect, Dialect::Postgres { .. }))
            .after_connect(move |connection, _| {
                Box::pin(async move { connection.execute(setup).await.map(drop) })
            })
            .connect(&url)
            .await
            .with_context(|| {
                format!(
                    "cannot open {}; check --database, and that it is running",
                    dialect.describe()
                )
            })?;
        dialect
            .migrator()
            .run(&pool)
            .await
            .context("cannot bring the database's schema up to date")?;
        let writer = match dialect {
            Dialect::Sqlite { .. } => Writer::grouped(pool.clone()),
            Dialect::Postgres { .. } => Writer::Concurrent(pool.clone()),
        };
        Ok(Self { pool, dialect, writer })
    }

    /// Names the database without its password.
    pub fn describe(&self) -> String {
        self.dialect.describe()
    }

    /// Makes this process the only server on a SQLite file, for as long as the result is kept.
    /// Its predecessors are then known to be dead, so their leases need not run out.
    pub async fn lock(&self) -> anyhow::Result<Option<File>> {
        let Dialect::Sqlite { path } = &self.dialect else { return Ok(None) };
        let lock = File::create(path.with_added_extension("lock"))?;
        let start = Instant::now();
        loop {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => {
                    return Err(error).context("cannot lock the database");
                }
                Err(TryLockError::WouldBlock) if start.elapsed() > PREDECESSOR_WAIT => {
                    bail!(
                        "another `berth serve` is using {}; replicas need PostgreSQL",
                        path.display()
                    )
                }
                Err(TryLockError::WouldBlock) => {
                    tokio::time::sleep(Duration::from_millis(50)).await
                }
            }
        }
        self.pool.execute("DELETE FROM replicas").await?;
        Ok(Some(lock))
    }

    pub(super) fn reader(&self) -> Reader<'_> {
        Reader(&self.pool)
    }

    /// Runs `job` in a transaction, which goes on to its end even if the caller goes away.
    pub(super) async fn write<T, F>(&self, job: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'c> FnOnce(&'c mut AnyConnection) -> BoxFuture<'c, Result<T>> + Send + 'static,
    {
        self.writer.write(job).await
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

pub(super) async fn in_time<T>(work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    let result = tokio::time::timeout(SILENCE_TIMEOUT, work).await;
    result.unwrap_or_else(|elapsed| Err(sqlx::Error::Io(elapsed.into())))
}

impl Dialect {
    fn parse(url: &str) -> anyhow::Result<Self> {
        match url.trim().split_once("://") {
            Some(("sqlite", path)) if path.starts_with('~') => {
                bail!("--database: no shell expands `~` there, so write the folder out")
            }
            Some(("sqlite", path)) if !path.is_empty() => {
                Ok(Self::Sqlite { path: std::path::absolute(path)? })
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

fn sqlite_url(path: &std::path::Path) -> anyhow::Result<String> {
    if let Some(folder) = path.parent() {
        // It will hold every conversation.
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .with_context(|| format!("cannot create {}; check --database", folder.display()))?;
    }
    let file = Url::from_file_path(path).ok().context("--database has no usable path")?;
    Ok(format!("sqlite://{}?mode=rwc", file.path()))
}
