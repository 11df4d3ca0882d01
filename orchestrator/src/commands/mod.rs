//! The operator's commands. Those for clients are in `berth-cli`.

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

    async fn store(&self) -> anyhow::Result<Store> {
        // A key in the wrong database would leave the server open.
        let database = self.open().await?;
        eprintln!("Using {}.", database.describe());
        Ok(Store::new(database))
    }
}

fn default_database() -> String {
    let home = std::env::home_dir().unwrap_or_default();
    format!("sqlite://{}", home.join(".local/share/berth/berth.db").display())
}
