//! `berth tenants`: sets and lists quotas and rate limits. Running servers apply a change at once.

use berth_shared::id::ClientId;

use super::database::DatabaseArgs;
use crate::ids::Tenant;
use crate::store::{Quota, Store};

#[derive(Clone, Debug, clap::Subcommand)]
pub enum Command {
    /// Change a tenant's limits; 0 lifts one, and those not given stay
    Set {
        #[arg(value_name = "TENANT", value_parser = parse_name)]
        name: Tenant,
        /// Stored sessions
        #[arg(long, value_name = "N")]
        max_sessions: Option<u32>,
        /// Sessions with a turn to run, on all replicas together
        #[arg(long, value_name = "N")]
        max_running_sessions: Option<u32>,
        /// Calls a second, on each replica
        #[arg(long, value_name = "N")]
        requests_per_second: Option<u32>,
        #[command(flatten)]
        database: DatabaseArgs,
    },
    /// List the tenants and their limits
    List(DatabaseArgs),
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    let (Command::Set { database, .. } | Command::List(database)) = command.clone();
    database.with_store(async |store| apply(command, store).await).await
}

async fn apply(command: Command, store: Store) -> anyhow::Result<()> {
    match command {
        Command::Set { name, max_sessions, max_running_sessions, requests_per_second, .. } => {
            let old = store
                .tenants()
                .list()
                .await?
                .into_iter()
                .find(|(tenant, _)| *tenant == name)
                .map(|(_, quota)| quota)
                .unwrap_or_default();
            let quota = Quota {
                max_sessions: max_sessions.map_or(old.max_sessions, Into::into),
                max_running_sessions: max_running_sessions
                    .map_or(old.max_running_sessions, Into::into),
                requests_per_second: requests_per_second
                    .map_or(old.requests_per_second, Into::into),
            };
            store.tenants().set_quota(&name, quota).await?;
        }
        Command::List(_) => {
            let shown = |limit: i64| if limit == 0 { "-".into() } else { limit.to_string() };
            println!("{:<24}{:<10}{:<10}REQUESTS/S", "TENANT", "SESSIONS", "RUNNING");
            for (name, quota) in store.tenants().list().await? {
                let [sessions, running, rate] =
                    [quota.max_sessions, quota.max_running_sessions, quota.requests_per_second]
                        .map(shown);
                println!("{name:<23} {sessions:<10}{running:<10}{rate}");
            }
        }
    }
    Ok(())
}

pub(super) fn parse_name(name: &str) -> anyhow::Result<Tenant> {
    Ok(ClientId::parse("tenant", name)?.as_str().into())
}
