//! The operator's commands. Those for clients are in `berth-cli`.

pub mod backup;
pub mod doctor;
pub mod keys;
pub mod serve;
pub mod tenants;

use crate::store::{Database, Store};

#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct DatabaseArgs {
    /// Where sessions are kept: sqlite://PATH, or postgres://… for several replicas
    #[arg(long, value_name = "URL", default_value = default_database(), hide_env_values = true)]
    database: String,
}

impl DatabaseArgs {
    async fn open(&self) -> anyhow::Result<Database> {
        Database::open(&self.database).await
    }

    /// Closes the database whatever `work` returns.
    async fn with_store(
        &self,
        work: impl AsyncFnOnce(Store) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let database = self.open().await?;
        // A key in the wrong database would leave the server open.
        eprintln!("Using {}.", database.describe());
        let result = work(Store::new(database.clone())).await;
        result.and(database.close().await)
    }
}

fn default_database() -> String {
    let home = std::env::home_dir().unwrap_or_default();
    format!("sqlite://{}", home.join(".local/share/berth/berth.db").display())
}
