//! The secrets in vaults, and a record of which secrets each session was given.
//!
//! Values are stored and returned encrypted. The store never has the key.

use berth_machine::Time;
use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AnyConnection, AssertSqlSafe};

use super::{Vaults, at_most, lock, lock_even_if_archived};
use crate::ids::{SessionId, Tenant};
use crate::store::{Contents, Result, sessions};

const MAX_SECRETS: i64 = 100;
const MAX_VAULT_BYTES: i64 = 128 << 10;
const MAX_OLD_TOKENS: usize = 8;

const COLUMNS: &str =
    "tenant, vault, name, variable, updated_at, key_id, sealed, repository_host, hosts";
const TABLES: [&str; 2] = ["secrets", "given_secrets"];

/// The values of [`COLUMNS`].
type Row = (String, String, String, i64, i64, String, Vec<u8>, String, String);

/// Everything about a secret except its value.
#[derive(Clone, Debug, PartialEq)]
pub struct Label {
    pub tenant: Tenant,
    pub vault: String,
    pub name: String,
    pub variable: bool,
    pub repository_host: String,
    pub hosts: Vec<String>,
    pub update_time: Time,
}

/// A secret whose value is encrypted with the key `key_id`.
#[derive(Clone, Debug, PartialEq)]
pub struct Sealed {
    pub label: Label,
    pub key_id: String,
    pub bytes: Vec<u8>,
}

impl Vaults {
    /// Returns whether the secret existed.
    pub async fn delete_secret(&self, tenant: &Tenant, vault: &str, name: &str) -> Result<bool> {
        let (tenant, vault, name) = (tenant.clone(), vault.to_owned(), name.to_owned());
        self.db
            .delete(move |tx| {
                Box::pin(async move {
                    // Otherwise an update of its credential could write it back.
                    lock_even_if_archived(tx, &tenant, &vault).await?;
                    let delete = sqlx::query(
                        "DELETE FROM secrets WHERE tenant = $1 AND vault = $2 AND name = $3",
                    );
                    let delete = delete.bind(&*tenant).bind(&vault).bind(&name);
                    Ok(delete.execute(tx).await?.rows_affected() > 0)
                })
            })
            .await
    }

    /// Adds or replaces a secret. Returns false if its vault does not exist.
    pub async fn set_secret(&self, secret: Sealed) -> Result<bool> {
        self.db
            .replace(move |tx| {
                Box::pin(async move {
                    if !lock(tx, &secret.label.tenant, &secret.label.vault).await? {
                        return Ok(false);
                    }
                    Contents::Secret(secret).write(tx).await.map(|()| true)
                })
            })
            .await
    }

    pub async fn secrets(&self, tenant: &Tenant, vault: &str) -> Result<Vec<Sealed>> {
        self.select("secrets WHERE tenant = $1 AND vault = $2", &[tenant, vault]).await
    }

    pub async fn given_secrets(&self, session: &SessionId) -> Result<Vec<Sealed>> {
        self.select("given_secrets WHERE session_id = $1", &[session]).await
    }

    /// Records that the session's sandbox was given these secrets. The record also covers the
    /// session's ancestors and all their sub-agents, which may share that sandbox.
    pub async fn give_secrets(&self, session: &SessionId, secrets: Vec<Sealed>) -> Result<()> {
        let session = session.clone();
        self.db.write(move |tx| Box::pin(async move { give(tx, &session, &secrets).await })).await
    }

    /// Gives a session a newer value of one of its own tokens. The last few stay, to be masked.
    pub async fn replace_own_token(&self, session: &SessionId, mut token: Sealed) -> Result<()> {
        let session = session.clone();
        self.db.replace(move |tx| Box::pin(async move {
            sessions::lock(tx, &session).await?;
            let times = sqlx::query_scalar("SELECT updated_at FROM given_secrets WHERE session_id = $1 AND vault = $2 AND name = $3 ORDER BY updated_at DESC");
            let Label { vault, name, update_time, .. } = &mut token.label;
            let times: Vec<i64> = times.bind(&*session).bind(&*vault).bind(&*name).fetch_all(&mut *tx).await?;
            // The latest wins, whatever the replicas' clocks say.
            update_time.0 = update_time.0.max(times.first().map_or(0, |latest| latest + 1));
            sqlx::query("DELETE FROM given_secrets WHERE session_id = $1 AND vault = $2 AND name = $3 AND updated_at <= $4")
                .bind(&*session).bind(&*vault).bind(&*name).bind(times.get(MAX_OLD_TOKENS).copied().unwrap_or(0)).execute(&mut *tx).await?;
            give(tx, &session, &[token]).await
        })).await
    }

    /// Lists every secret that is encrypted with a key other than `key_id`.
    pub async fn sealed_without(&self, key_id: &str) -> Result<Vec<Sealed>> {
        let mut all = Vec::new();
        for table in TABLES {
            all.extend(self.select(&format!("{table} WHERE key_id <> $1"), &[key_id]).await?);
        }
        Ok(all)
    }

    /// Replaces each old ciphertext with its new one, unless the secret has been set meanwhile.
    pub async fn reseal(&self, changes: Vec<(Sealed, Sealed)>) -> Result<()> {
        self.db.write(move |tx| Box::pin(async move {
            for (old, new) in &changes {
                for table in TABLES {
                    let update = format!(
                        "UPDATE {table} SET key_id = $6, sealed = $7
                         WHERE tenant = $1 AND vault = $2 AND name = $3 AND variable = $4 AND updated_at = $5 AND repository_host = $8 AND hosts = $9 AND sealed = $10"
                    );
                    with_columns(update, new).bind(old.bytes.clone()).execute(&mut *tx).await?;
                }
            }
            Ok(())
        })).await
    }

    async fn select(&self, from: &str, values: &[&str]) -> Result<Vec<Sealed>> {
        let query = sqlx::query_as(AssertSqlSafe(format!("SELECT {COLUMNS} FROM {from}")));
        let query = values.iter().fold(query, |query, value| query.bind(*value));
        let rows: Vec<Row> = query.fetch_all(self.db.reader()).await?;
        let secrets = rows.into_iter().map(
            |(tenant, vault, name, variable, updated_at, key_id, bytes, repository_host, hosts)| {
                let tenant = tenant.into();
                let variable = variable != 0;
                let update_time = Time(updated_at);
                let hosts = split(&hosts);
                Sealed {
                    label: Label {
                        tenant,
                        vault,
                        name,
                        variable,
                        repository_host,
                        hosts,
                        update_time,
                    },
                    key_id,
                    bytes,
                }
            },
        );
        Ok(secrets.collect())
    }
}

pub async fn give(tx: &mut AnyConnection, session: &SessionId, secrets: &[Sealed]) -> Result<()> {
    for secret in secrets {
        let insert = format!(
            "WITH RECURSIVE above (id, parent_id) AS (
                 SELECT id, parent_id FROM sessions WHERE id = $10
                 UNION SELECT s.id, s.parent_id FROM sessions s JOIN above ON s.id = above.parent_id
             ), family (id) AS (
                 SELECT id FROM above
                 UNION SELECT s.id FROM sessions s JOIN family ON s.tenant = $1 AND s.parent_id = family.id
             )
             INSERT INTO given_secrets ({COLUMNS}, session_id)
             SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, id FROM family WHERE TRUE ON CONFLICT DO NOTHING"
        );
        with_columns(insert, secret).bind(&**session).execute(&mut *tx).await?;
    }
    Ok(())
}

/// Adds or replaces a secret. The caller holds its vault's lock.
pub async fn write_secret(tx: &mut AnyConnection, secret: &Sealed) -> Result<()> {
    let Label { tenant, vault, .. } = &secret.label;
    let insert = format!(
        "INSERT INTO secrets ({COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT (tenant, vault, name)
         DO UPDATE SET variable = $4, updated_at = $5, key_id = $6, sealed = $7, repository_host = $8, hosts = $9"
    );
    with_columns(insert, secret).execute(&mut *tx).await?;
    let (count, bytes): (i64, i64) = sqlx::query_as(
        "SELECT COUNT(*), CAST(SUM(LENGTH(sealed)) AS BIGINT) FROM secrets WHERE tenant = $1 AND vault = $2",
    )
    .bind(&**tenant).bind(vault).fetch_one(tx).await?;
    at_most(count, MAX_SECRETS, "secrets in one vault")?;
    at_most(bytes, MAX_VAULT_BYTES, "bytes in one vault")
}

/// Binds [`COLUMNS`] as `$1` to `$9`.
fn with_columns(sql: String, secret: &Sealed) -> Query<'_, Any, AnyArguments> {
    let Label { tenant, vault, name, variable, repository_host, hosts, update_time } =
        &secret.label;
    let query = sqlx::query(AssertSqlSafe(sql)).bind(&**tenant).bind(vault).bind(name);
    query
        .bind(i64::from(*variable))
        .bind(update_time.0)
        .bind(&secret.key_id)
        .bind(secret.bytes.clone())
        .bind(repository_host)
        .bind(hosts.join(" "))
}

pub fn split(hosts: &str) -> Vec<String> {
    hosts.split_whitespace().map(String::from).collect()
}
