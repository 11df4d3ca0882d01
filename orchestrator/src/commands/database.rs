//! The `--database` flag, which every operator command takes.

use crate::store::{Database, Store};

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct DatabaseArgs {
    /// Where sessions are kept: sqlite://PATH, or postgres://… for several replicas
    #[arg(long, value_name = "URL", default_value = default_database(), hide_env_values = true)]
    pub(super) database: String,
}

impl DatabaseArgs {
    pub(super) async fn open(&self) -> anyhow::Result<Database> {
        Database::open(&self.database).await
    }

    /// Whether no database was named, and the default one does not exist.
    pub(super) fn is_missing_default(&self) -> bool {
        let path = self.database.strip_prefix("sqlite://").unwrap_or_default();
        self.database == default_database() && !std::path::Path::new(path).exists()
    }

    /// Opens the database, runs `work`, and closes it even if `work` fails.
    pub(super) async fn with_store(
        &self,
        work: impl AsyncFnOnce(Store) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let database = self.open().await?;
        // Name the database: a key created in the wrong one would leave the server unprotected.
        eprintln!("Using {}.", database.describe());
        let result = work(Store::new(database.clone())).await;
        result.and(database.close().await)
    }
}

/// The database of `berth up`, unless one is already where it goes without `XDG_DATA_HOME`.
fn default_database() -> String {
    let usual = std::env::home_dir().unwrap_or_default().join(".local/share/berth/berth.db");
    let path = match dirs::data_dir() {
        Some(data) if !usual.exists() => data.join("berth/berth.db"),
        _ => usual,
    };
    format!("sqlite://{}", path.display())
}
