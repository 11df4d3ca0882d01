//! Vaults, which hold secrets and grants.

mod secrets;

use std::collections::HashMap;

use berth_api::v1::{Credential, Secret, Vault};
use berth_machine::Time;
use prost::Message;
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, FromRow};

pub use self::secrets::{Label, Sealed};
pub(super) use self::secrets::{give, split, write_secret};
use super::webhooks::{EventType, notify};
use super::{
    CreationCursor, Credentials, Database, Error, Grants, Result, credentials, decode, nonzero,
    tenants,
};
use crate::ids::Tenant;

const MAX_VAULTS: i64 = 100_000;

const SELECT: &str =
    "SELECT name, body, created_at, updated_at, archived_at FROM vaults WHERE tenant = $1";

type Row = (String, Option<Vec<u8>>, i64, i64, i64);

/// The order of a list, and the vault that it starts after.
pub enum VaultOrder<'a> {
    ByName(&'a str),
    NewestFirst(Option<&'a CreationCursor>),
}

#[derive(Clone)]
pub struct Vaults {
    pub(super) db: Database,
}

impl Vaults {
    pub fn grants(&self) -> Grants {
        Grants { db: self.db.clone() }
    }

    pub fn credentials(&self) -> Credentials {
        Credentials { db: self.db.clone() }
    }

    /// Takes the vault's id, display name and labels. Does nothing if it exists.
    pub async fn create(&self, tenant: &Tenant, vault: Vault, now: Time) -> Result<()> {
        let tenant = tenant.clone();
        self.db.write(move |tx| Box::pin(async move {
            tenants::lock(tx, &tenant).await?;
            let inserted = sqlx::query("INSERT INTO vaults (tenant, name, body, created_at) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING")
                .bind(&*tenant).bind(&vault.vault_id).bind(body(&vault)).bind(now.0).execute(&mut *tx).await?;
            if inserted.rows_affected() > 0 {
                notify(tx, &tenant, &[EventType::VaultCreated.of(&vault.vault_id)]).await?;
            }
            let count = sqlx::query_scalar("SELECT COUNT(*) FROM vaults WHERE tenant = $1");
            at_most(count.bind(&*tenant).fetch_one(tx).await?, MAX_VAULTS, "vaults")
        })).await
    }

    pub async fn get(&self, tenant: &Tenant, name: &str) -> Result<Option<Vault>> {
        let row = sqlx::query_as(AssertSqlSafe(format!("{SELECT} AND name = $2")));
        let rows = row.bind(&**tenant).bind(name).fetch_all(self.db.reader()).await?;
        Ok(self.with_contents(tenant, rows).await?.pop())
    }

    pub async fn list(
        &self,
        tenant: &Tenant,
        order: VaultOrder<'_>,
        include_archived: bool,
        limit: usize,
    ) -> Result<Vec<Vault>> {
        let active = if include_archived { "" } else { "AND archived_at = 0" };
        let select = |rest| {
            let select = AssertSqlSafe(format!("{SELECT} {active} AND {rest} LIMIT $2"));
            sqlx::query_as(select).bind(&**tenant).bind(limit as i64)
        };
        let rows = match order {
            VaultOrder::ByName(after) => select("name > $3 ORDER BY name").bind(after),
            VaultOrder::NewestFirst(after) => {
                let (time, name) = CreationCursor::bound(after);
                let rest = "(created_at, name) < ($3, $4) ORDER BY created_at DESC, name DESC";
                select(rest).bind(time).bind(name)
            }
        };
        self.with_contents(tenant, rows.fetch_all(self.db.reader()).await?).await
    }

    /// Adds each vault's secrets and grants.
    async fn with_contents(&self, tenant: &Tenant, vaults: Vec<Row>) -> Result<Vec<Vault>> {
        let names = Vec::from_iter(vaults.iter().map(|row| row.0.as_str()));
        let select =
            "SELECT vault, name, variable, repository_host, hosts, updated_at FROM secrets";
        let rows: Vec<(String, String, i64, String, String, i64)> =
            rows_of(&self.db, select, "name", tenant, &names).await?;
        let mut secrets = HashMap::<_, Vec<_>>::new();
        for (vault, name, variable, repository_host, hosts, updated_at) in rows {
            let update_time = Some(Time(updated_at).into());
            secrets.entry(vault).or_default().push(Secret {
                name,
                variable: variable != 0,
                repository_host,
                hosts: split(&hosts),
                update_time,
            });
        }
        let mut grants = self.grants().list(tenant, &names).await?;
        let vault = |(vault_id, body, created_at, updated_at, archived_at): Row| {
            Ok(Vault {
                grants: grants.remove(&vault_id).unwrap_or_default(),
                secrets: secrets.remove(&vault_id).unwrap_or_default(),
                create_time: Some(Time(created_at).into()),
                update_time: Some(nonzero(updated_at).unwrap_or(Time(created_at)).into()),
                archive_time: nonzero(archived_at).map(Into::into),
                vault_id,
                ..decode(body.unwrap_or_default())?
            })
        };
        vaults.into_iter().map(vault).collect()
    }

    /// Stores the vault's display name, labels and update time. Returns false, with nothing done, if
    /// it has changed since it was read.
    pub async fn update(
        &self,
        tenant: &Tenant,
        vault: &Vault,
        read_update_time: Time,
    ) -> Result<bool> {
        let update = sqlx::query(
            "UPDATE vaults SET body = $3, updated_at = $4
             WHERE tenant = $1 AND name = $2 AND archived_at = 0 AND COALESCE(NULLIF(updated_at, 0), created_at) = $5",
        );
        let update = update.bind(tenant.to_string()).bind(vault.vault_id.clone()).bind(body(vault));
        let update_time = Time::from(vault.update_time.unwrap_or_default());
        let update = update.bind(update_time.0).bind(read_update_time.0);
        self.db
            .write(|tx| Box::pin(async move { Ok(update.execute(tx).await?.rows_affected() > 0) }))
            .await
    }

    /// Keeps these descriptions of its credentials, and deletes every secret and grant.
    pub async fn archive(
        &self,
        tenant: &Tenant,
        name: &str,
        described: Vec<Credential>,
        now: Time,
    ) -> Result<()> {
        let (tenant, name) = (tenant.clone(), name.to_owned());
        self.db.delete(move |tx| Box::pin(async move {
            let archived = sqlx::query("UPDATE vaults SET archived_at = $3, updated_at = $3 WHERE tenant = $1 AND name = $2 AND archived_at = 0")
                .bind(&*tenant).bind(&name).bind(now.0).execute(&mut *tx).await?;
            if archived.rows_affected() > 0 {
                notify(tx, &tenant, &[EventType::VaultArchived.of(&name)]).await?;
            }
            for credential in &described {
                credentials::archive(tx, &tenant, credential, now).await?;
            }
            for table in ["secrets", "grants"] {
                let delete = AssertSqlSafe(format!("DELETE FROM {table} WHERE tenant = $1 AND vault = $2"));
                sqlx::query(delete).bind(&*tenant).bind(&name).execute(&mut *tx).await?;
            }
            Ok(())
        })).await
    }

    /// Returns whether the vault existed.
    pub async fn delete(&self, tenant: &Tenant, name: &str) -> Result<bool> {
        let (tenant, name) = (tenant.clone(), name.to_owned());
        self.db
            .delete(move |tx| {
                Box::pin(async move {
                    let delete = sqlx::query("DELETE FROM vaults WHERE tenant = $1 AND name = $2");
                    let existed =
                        delete.bind(&*tenant).bind(&name).execute(&mut *tx).await?.rows_affected()
                            > 0;
                    if existed {
                        notify(tx, &tenant, &[EventType::VaultDeleted.of(&name)]).await?;
                    }
                    Ok(existed)
                })
            })
            .await
    }
}

/// Locks a vault's row until the transaction ends, to change what it holds. Returns whether it exists.
pub(super) async fn lock(tx: &mut AnyConnection, tenant: &Tenant, name: &str) -> Result<bool> {
    match lock_even_if_archived(tx, tenant, name).await? {
        None => Ok(false),
        Some(0) => Ok(true),
        Some(_) => Err(Error::VaultArchived(name.into())),
    }
}

/// Returns the vault's `archived_at`, if it exists.
pub(super) async fn lock_even_if_archived(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    name: &str,
) -> Result<Option<i64>> {
    let lock = sqlx::query_scalar(
        "UPDATE vaults SET created_at = created_at WHERE tenant = $1 AND name = $2 RETURNING archived_at",
    );
    Ok(lock.bind(&**tenant).bind(name).fetch_optional(tx).await?)
}

/// The rows that `select` finds in the named vaults, in order of the column `key`.
pub(super) async fn rows_of<R>(
    db: &Database,
    select: &str,
    key: &str,
    tenant: &Tenant,
    names: &[&str],
) -> Result<Vec<R>>
where
    R: for<'r> FromRow<'r, AnyRow> + Send + Unpin,
{
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let list = Vec::from_iter((2..names.len() + 2).map(|number| format!("${number}"))).join(", ");
    let select = format!("{select} WHERE tenant = $1 AND vault IN ({list}) ORDER BY vault, {key}");
    let mut select = sqlx::query_as(AssertSqlSafe(select)).bind(&**tenant);
    for name in names {
        select = select.bind(*name);
    }
    Ok(select.fetch_all(db.reader()).await?)
}

fn body(vault: &Vault) -> Vec<u8> {
    let (display_name, labels) = (vault.display_name.clone(), vault.labels.clone());
    Vault { display_name, labels, ..Default::default() }.encode_to_vec()
}

pub(super) fn at_most(count: i64, limit: i64, what: &'static str) -> Result<()> {
    if count > limit { Err(Error::Quota { limit, what }) } else { Ok(()) }
}
