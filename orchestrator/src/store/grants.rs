//! The OAuth grants in vaults, and the lock that lets one replica at a time refresh each.
//!
//! Tokens are stored and returned encrypted. Every write that follows from a refresh names the
//! version that it started from, so it never overwrites a newer login or revives a removed grant.

use std::collections::HashMap;
use std::time::Duration;

use berth_api::v1::Grant;
use berth_machine::Time;
use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AnyConnection, AssertSqlSafe};

use super::vaults::{self, at_most};
use super::{Contents, Database, Result};
use crate::ids::Tenant;

const MAX_GRANTS: i64 = 100;
/// Bounds a listing of vaults.
const MAX_LISTED_BYTES: i64 = 64 << 10;

const COLUMNS: &str =
    "tenant, vault, server_url, scopes, created_at, version, issued_at, key_id, sealed, revoked";

/// The values of [`COLUMNS`].
type Row = (String, String, String, String, i64, String, i64, String, Vec<u8>, i64);
type Statement = Query<'static, Any, AnyArguments>;

#[derive(Clone, Debug, PartialEq)]
pub struct GrantKey {
    pub tenant: Tenant,
    pub vault: String,
    pub server_url: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StoredGrant {
    pub key: GrantKey,
    pub scopes: Vec<String>,
    pub create_time: Time,
    pub tokens: SealedTokens,
    pub is_revoked: bool,
}

/// One set of tokens, encrypted with the key `key_id`.
#[derive(Clone, Debug, PartialEq)]
pub struct SealedTokens {
    /// Unique to this set. Encrypting it again with another key keeps the version.
    pub version: String,
    pub issue_time: Time,
    pub key_id: String,
    pub bytes: Vec<u8>,
}

/// One attempt to refresh one version of a grant.
pub struct RefreshLock {
    pub key: GrantKey,
    pub version: String,
    /// Unique to the attempt.
    pub holder: String,
    /// How long the lock lasts unless it is extended.
    pub lease: Duration,
}

#[derive(Clone)]
pub struct Grants {
    pub(super) db: Database,
}

impl Grants {
    /// Adds or replaces a grant. Returns false if its vault does not exist.
    pub async fn set(&self, grant: StoredGrant) -> Result<bool> {
        self.db
            .replace(move |tx| {
                Box::pin(async move {
                    if !vaults::lock(tx, &grant.key.tenant, &grant.key.vault).await? {
                        return Ok(false);
                    }
                    Contents::Grant(grant).write(tx).await.map(|()| true)
                })
            })
            .await
    }

    pub async fn get(&self, key: &GrantKey) -> Result<Option<StoredGrant>> {
        let filter = "tenant = $1 AND vault = $2 AND server_url = $3";
        Ok(self.select(filter, &[&key.tenant, &key.vault, &key.server_url]).await?.pop())
    }

    /// The grants of these vaults, by vault.
    pub(super) async fn list(
        &self,
        tenant: &Tenant,
        names: &[&str],
    ) -> Result<HashMap<String, Vec<Grant>>> {
        let select = "SELECT vault, server_url, scopes, created_at, revoked FROM grants";
        let rows: Vec<(String, String, String, i64, i64)> =
            vaults::rows_of(&self.db, select, "server_url", tenant, names).await?;
        let mut grants = HashMap::<_, Vec<_>>::new();
        for (vault, server_url, scopes, created_at, revoked) in rows {
            grants.entry(vault).or_default().push(Grant {
                server_url,
                scopes: split(&scopes),
                create_time: Some(Time(created_at).into()),
                revoked: revoked != 0,
            });
        }
        Ok(grants)
    }

    /// Returns whether the grant existed.
    pub async fn delete(&self, key: GrantKey) -> Result<bool> {
        self.db
            .delete(move |tx| {
                Box::pin(async move {
                    vaults::lock_even_if_archived(tx, &key.tenant, &key.vault).await?;
                    let delete = sqlx::query(
                        "DELETE FROM grants WHERE tenant = $1 AND vault = $2 AND server_url = $3",
                    );
                    Ok(with_key(delete, &key).execute(tx).await?.rows_affected() > 0)
                })
            })
            .await
    }

    /// Returns false if another attempt has the lock, or the version can no longer be refreshed.
    pub async fn lock(&self, lock: &RefreshLock) -> Result<bool> {
        let update = self.db.sql(
            "UPDATE grants SET locked_by = $5, locked_until = {now} + $6
             WHERE tenant = $1 AND vault = $2 AND server_url = $3 AND version = $4 AND revoked = 0 AND (locked_by = $5 OR locked_until < {now})",
        );
        self.update(with_lock(sqlx::query(update), lock).bind(lock.lease.as_micros() as i64)).await
    }

    /// Returns whether the attempt still has the lock.
    pub async fn extend(&self, lock: &RefreshLock) -> Result<bool> {
        let update = self.db.sql(
            "UPDATE grants SET locked_until = {now} + $6
             WHERE tenant = $1 AND vault = $2 AND server_url = $3 AND version = $4 AND locked_by = $5",
        );
        self.update(with_lock(sqlx::query(update), lock).bind(lock.lease.as_micros() as i64)).await
    }

    /// Ends an attempt that gave no tokens. Returns whether it still had the lock.
    pub async fn unlock(&self, lock: &RefreshLock, is_revoked: bool) -> Result<bool> {
        let update = sqlx::query(
            "UPDATE grants SET revoked = $6, locked_by = '', locked_until = 0
             WHERE tenant = $1 AND vault = $2 AND server_url = $3 AND version = $4 AND locked_by = $5",
        );
        self.update(with_lock(update, lock).bind(i64::from(is_revoked))).await
    }

    /// Ends an attempt that gave tokens, and returns whether they were stored. They are stored even
    /// if the lock ran out and a second attempt was refused, since only these tokens work now.
    pub async fn save(&self, lock: &RefreshLock, tokens: &SealedTokens) -> Result<bool> {
        let update = sqlx::query(
            "UPDATE grants SET version = $4, issued_at = $5, key_id = $6, sealed = $7, revoked = 0, locked_by = '', locked_until = 0
             WHERE tenant = $1 AND vault = $2 AND server_url = $3 AND version = $8",
        );
        let update = with_tokens(with_key(update, &lock.key), tokens);
        self.update(update.bind(lock.version.clone())).await
    }

    /// Lists every grant that is encrypted with a key other than `key_id`.
    pub async fn sealed_without(&self, key_id: &str) -> Result<Vec<StoredGrant>> {
        self.select("key_id <> $1", &[key_id]).await
    }

    /// Replaces the ciphertext of the same version. Returns false if the grant has changed.
    pub async fn reseal(&self, key: &GrantKey, tokens: &SealedTokens) -> Result<bool> {
        let update = sqlx::query(
            "UPDATE grants SET key_id = $6, sealed = $7
             WHERE tenant = $1 AND vault = $2 AND server_url = $3 AND version = $4 AND issued_at = $5",
        );
        self.update(with_tokens(with_key(update, key), tokens)).await
    }

    /// Returns whether a row matched.
    async fn update(&self, update: Statement) -> Result<bool> {
        self.db
            .write(|tx| Box::pin(async move { Ok(update.execute(tx).await?.rows_affected() > 0) }))
            .await
    }

    async fn select(&self, filter: &str, values: &[&str]) -> Result<Vec<StoredGrant>> {
        let select = AssertSqlSafe(format!("SELECT {COLUMNS} FROM grants WHERE {filter}"));
        let query = values.iter().fold(sqlx::query_as(select), |query, value| query.bind(*value));
        let rows: Vec<Row> = query.fetch_all(self.db.reader()).await?;
        Ok(rows.into_iter().map(from_row).collect())
    }
}

/// Adds or replaces a grant. The caller holds its vault's lock.
pub(super) async fn write(tx: &mut AnyConnection, grant: &StoredGrant) -> Result<()> {
    let GrantKey { tenant, vault, .. } = &grant.key;
    let insert = sqlx::query(AssertSqlSafe(format!(
        "INSERT INTO grants ({COLUMNS}, locked_by, locked_until) VALUES ($1, $2, $3, $8, $9, $4, $5, $6, $7, $10, '', 0)
         ON CONFLICT (tenant, vault, server_url) DO UPDATE SET version = $4, issued_at = $5, key_id = $6, sealed = $7,
         scopes = $8, created_at = $9, revoked = $10, locked_by = '', locked_until = 0"
    )));
    with_tokens(with_key(insert, &grant.key), &grant.tokens)
        .bind(grant.scopes.join(" "))
        .bind(grant.create_time.0)
        .bind(i64::from(grant.is_revoked))
        .execute(&mut *tx)
        .await?;
    let (count, bytes): (i64, i64) = sqlx::query_as(
        "SELECT COUNT(*), CAST(SUM(LENGTH(server_url) + LENGTH(scopes)) AS BIGINT) FROM grants WHERE tenant = $1 AND vault = $2",
    )
    .bind(&**tenant).bind(vault).fetch_one(tx).await?;
    at_most(count, MAX_GRANTS, "grants in one vault")?;
    at_most(bytes, MAX_LISTED_BYTES, "bytes of grants' URLs and scopes in one vault")
}

/// Keeps a refresh from starting until the transaction ends. Returns false if one is in progress, or
/// the grant no longer has this version.
pub(super) async fn lock_if_idle(
    db: &Database,
    tx: &mut AnyConnection,
    key: &GrantKey,
    version: &str,
) -> Result<bool> {
    let lock = sqlx::query(db.sql(
        "UPDATE grants SET locked_by = locked_by
         WHERE tenant = $1 AND vault = $2 AND server_url = $3 AND version = $4 AND locked_until < {now}",
    ));
    Ok(with_key(lock, key).bind(version).execute(tx).await?.rows_affected() > 0)
}

fn from_row(row: Row) -> StoredGrant {
    let (tenant, vault, server_url, scopes, created_at, version, issued_at, key_id, bytes, revoked) =
        row;
    StoredGrant {
        key: GrantKey { tenant: tenant.into(), vault, server_url },
        scopes: split(&scopes),
        create_time: Time(created_at),
        tokens: SealedTokens { version, issue_time: Time(issued_at), key_id, bytes },
        is_revoked: revoked != 0,
    }
}

fn split(scopes: &str) -> Vec<String> {
    scopes.split_whitespace().map(String::from).collect()
}

/// Binds `$1` to `$3`.
fn with_key(statement: Statement, key: &GrantKey) -> Statement {
    statement.bind(key.tenant.to_string()).bind(key.vault.clone()).bind(key.server_url.clone())
}

/// Binds `$1` to `$5`.
fn with_lock(statement: Statement, lock: &RefreshLock) -> Statement {
    with_key(statement, &lock.key).bind(lock.version.clone()).bind(lock.holder.clone())
}

/// Binds `$4` to `$7`, after the key.
fn with_tokens(statement: Statement, tokens: &SealedTokens) -> Statement {
    let SealedTokens { version, issue_time, key_id, bytes } = tokens.clone();
    statement.bind(version).bind(issue_time.0).bind(key_id).bind(bytes)
}
