//! `berth keys`: creates, lists and revokes API keys. It works directly on the database, so it needs
//! no running server and no key.

use std::time::{Duration, SystemTime};

use anyhow::ensure;

use super::database::DatabaseArgs;
use crate::clock;
use crate::ids::{self, Tenant};
use crate::store::{Role, Store};

#[derive(Clone, Debug, clap::Subcommand)]
pub enum Command {
    /// Print a new key. From the first key on, every call needs one
    Create {
        /// Whose sessions, agents and environments it reaches
        #[arg(long, default_value = ids::DEFAULT, value_parser = super::tenants::parse_name)]
        tenant: Tenant,
        /// What it may do
        #[arg(long, default_value = "run")]
        role: Role,
        /// What it is for
        #[arg(long, default_value = "", hide_default_value = true)]
        note: String,
        #[command(flatten)]
        database: DatabaseArgs,
    },
    /// List the keys, without their secrets
    List(DatabaseArgs),
    /// Refuse a key from now on
    Revoke {
        /// As `berth keys list` shows it
        id: String,
        #[command(flatten)]
        database: DatabaseArgs,
    },
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    let (Command::Create { database, .. }
    | Command::List(database)
    | Command::Revoke { database, .. }) = command.clone();
    database.with_store(async |store| apply(command, store).await).await
}

async fn apply(command: Command, store: Store) -> anyhow::Result<()> {
    match command {
        Command::Create { tenant, role, note, .. } => {
            let (id, secret) = store.api_keys().create(&tenant, role, &note, clock::now()).await?;
            eprintln!(
                "Created the {} key {id} for the tenant {tenant}. It is not shown again.",
                role.name()
            );
            println!("{secret}");
        }
        Command::List(_) => {
            println!(
                "{:<10}{:<18}{:<7}{:<22}{:<9}NOTE",
                "ID", "TENANT", "ROLE", "CREATED", "STATE"
            );
            for key in store.api_keys().list().await? {
                let created = humantime::format_rfc3339_seconds(
                    SystemTime::UNIX_EPOCH
                        + Duration::from_micros(key.create_time.0.unsigned_abs()),
                );
                let state = if key.revoked { "revoked" } else { "active" };
                println!(
                    "{:<10}{:<17} {:<7}{created}  {state:<9}{}",
                    key.id,
                    key.tenant,
                    key.role.name(),
                    key.note.escape_debug()
                );
            }
        }
        Command::Revoke { id, .. } => {
            let revoked = store.api_keys().revoke(&id, clock::now()).await?;
            ensure!(revoked, "no key has that id; `berth keys list` shows them");
        }
    }
    Ok(())
}
