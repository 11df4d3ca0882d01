//! Memories and profiles, which outlive the sessions that write them.
//!
//! Adding a memory is idempotent by its id, and a retry does not bring back one that was deleted in
//! the last 30 days. Every write keeps the tenant's quota count and the search's term counts up to
//! date in the same transaction.

mod search;
mod terms;

use berth_api::v1::Memory;
use berth_machine::Time;
use berth_machine::features::memory::private_to;
use serde_json::Value;
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Row};

pub use self::search::Query;
use super::database::Dialect;
use super::{Database, Error, Result, sessions};
use crate::ids::{self, Tenant};

pub const MAX_TEXT_BYTES: usize = 4 << 10;
const MAX_ITEMS: i64 = 10_000_000;
/// How long a deleted memory's id cannot be used again.
const TOMBSTONE_MICROS: i64 = 30 * 24 * 3_600 * 1_000_000;
const DELETE_BATCH: usize = 16;

const COLUMNS: &str = "id, store, identity, text, session_name, created_at, updated_at";

/// One identity's memories in one store.
#[derive(Clone)]
pub struct Scope {
    tenant: Tenant,
    store: String,
    identity: String,
    pub hash: String,
}

impl Scope {
    pub fn new(tenant: &Tenant, store: &str, identity: &str) -> Self {
        let store = if store.is_empty() { ids::DEFAULT } else { store };
        let hash = hash(&[tenant, store, identity]);
        Self { tenant: tenant.clone(), store: store.into(), identity: identity.into(), hash }
    }

    /// Derives a memory's id from its `origin`, so that a retry gets the same id.
    pub fn memory_id(&self, origin: [&str; 2]) -> String {
        hash(&[&self.hash, origin[0], origin[1]])
    }
}

#[derive(Clone)]
pub struct Memories {
    pub(super) db: Database,
}

impl Memories {
    /// Adds a memory. If the id was used before, this changes nothing and returns the existing
    /// memory, or `None` if it was deleted.
    pub async fn add(
        &self,
        scope: &Scope,
        id: &str,
        text: &str,
        session_name: &str,
        now: Time,
    ) -> Result<Option<Memory>> {
        let dialect = self.db.dialect.clone();
        let scope = scope.clone();
        let terms = terms::of(text).join(" ");
        let [id, text, session_name] = [id, text, session_name].map(String::from);
        self.db.write(move |tx| Box::pin(async move {
            let Scope { tenant, store, identity, hash } = &scope;
            // A session's private memories are deleted with it, so none may be added afterwards.
            if let Some(session) = private_to(identity) {
                sessions::lock(tx, &session.into()).await?;
            }
            lock(tx, tenant).await?;
            let insert = format!(
                "INSERT INTO memories (tenant, scope, terms, {COLUMNS}, position)
                 SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $9, COALESCE((SELECT MAX(position) FROM memories {}), 0) + 1
                 WHERE NOT EXISTS (SELECT 1 FROM forgotten_memories WHERE tenant = $1 AND id = $4)
                 ON CONFLICT (tenant, id) DO NOTHING",
                match dialect {
                    Dialect::Sqlite { .. } => "",
                    Dialect::Postgres { .. } => "WHERE scope = $2",
                }
            );
            let inserted = sqlx::query(AssertSqlSafe(insert))
                .bind(&**tenant).bind(hash).bind(&terms).bind(&id).bind(store).bind(identity)
                .bind(text).bind(session_name).bind(now.0).execute(&mut *tx).await?;
            if inserted.rows_affected() > 0 {
                count_items(tx, tenant, 1).await?;
                count_terms(tx, &dialect, hash, &terms, 1).await?;
            }
            find(tx, tenant, &id).await
        })).await
    }

    /// Returns `None` if there is no such memory.
    pub async fn update(
        &self,
        tenant: &Tenant,
        id: &str,
        text: &str,
        now: Time,
    ) -> Result<Option<Memory>> {
        let dialect = self.db.dialect.clone();
        let tenant = tenant.clone();
        let terms = terms::of(text).join(" ");
        let [id, text] = [id, text].map(String::from);
        self.db.replace(move |tx| Box::pin(async move {
            lock(tx, &tenant).await?;
            let old: Option<(String, String)> = sqlx::query_as("SELECT scope, terms FROM memories WHERE tenant = $1 AND id = $2")
                .bind(&*tenant).bind(&id).fetch_optional(&mut *tx).await?;
            let Some((scope, old_terms)) = old else { return Ok(None) };
            sqlx::query("UPDATE memories SET text = $3, terms = $4, updated_at = $5 WHERE tenant = $1 AND id = $2")
                .bind(&*tenant).bind(&id).bind(text).bind(&terms).bind(now.0).execute(&mut *tx).await?;
            count_terms(tx, &dialect, &scope, &terms, 1).await?;
            count_terms(tx, &dialect, &scope, &old_terms, -1).await?;
            find(tx, &tenant, &id).await
        })).await
    }

    /// Returns whether the memory existed.
    pub async fn delete(&self, tenant: &Tenant, id: &str, now: Time) -> Result<bool> {
        let dialect = self.db.dialect.clone();
        let tenant = tenant.clone();
        let id = id.to_owned();
        let deleted = self.db.delete(move |tx| {
            Box::pin(async move { delete(tx, &dialect, &tenant, &id, now).await })
        });
        deleted.await
    }

    /// Deletes all of a scope's memories in small batches. The caller must scrub afterwards.
    pub(super) async fn delete_all(&self, scope: &Scope, now: Time) -> Result<()> {
        loop {
            let batch = self.recent(scope, i64::MAX, DELETE_BATCH).await?;
            if batch.is_empty() {
                return Ok(());
            }
            let dialect = self.db.dialect.clone();
            let tenant = scope.tenant.clone();
            let deleted = self.db.delete_part(move |tx| {
                Box::pin(async move {
                    for (_, memory) in batch {
                        delete(tx, &dialect, &tenant, &memory.memory_id, now).await?;
                    }
                    Ok(())
                })
            });
            deleted.await?;
        }
    }

    /// Deletes a memory only if it is in `scope`. Returns whether it is or was in `scope`, so that
    /// a retry gets the same answer.
    pub async fn forget(&self, scope: &Scope, id: &str, now: Time) -> Result<bool> {
        let owner: Option<String> = sqlx::query_scalar(
            "SELECT scope FROM memories WHERE tenant = $1 AND id = $2
             UNION ALL SELECT scope FROM forgotten_memories WHERE tenant = $1 AND id = $2",
        )
        .bind(&*scope.tenant)
        .bind(id)
        .fetch_optional(self.db.reader())
        .await?;
        let is_in_scope = owner.as_ref() == Some(&scope.hash);
        if is_in_scope {
            self.delete(&scope.tenant, id, now).await?;
        }
        Ok(is_in_scope)
    }

    /// Lists the memories before a position, newest first, each with its position.
    pub async fn recent(
        &self,
        scope: &Scope,
        before: i64,
        limit: usize,
    ) -> Result<Vec<(i64, Memory)>> {
        let select = format!(
            "SELECT {COLUMNS}, position FROM memories WHERE scope = $1 AND position < $2 ORDER BY position DESC LIMIT $3"
        );
        let select = sqlx::query(AssertSqlSafe(select)).bind(&scope.hash).bind(before);
        let rows = select.bind(limit as i64).fetch_all(self.db.reader()).await?;
        rows.iter().map(|row| Ok((row.try_get("position")?, memory(row)?))).collect()
    }

    pub async fn profile(&self, tenant: &Tenant, identity: &str) -> Result<Option<String>> {
        let select =
            sqlx::query_scalar("SELECT text FROM profiles WHERE tenant = $1 AND identity = $2");
        Ok(select.bind(&**tenant).bind(identity).fetch_optional(self.db.reader()).await?)
    }

    /// Replaces the profile, or removes it if `text` is `None`. Returns whether there was one.
    pub async fn set_profile(
        &self,
        tenant: &Tenant,
        identity: &str,
        text: Option<&str>,
    ) -> Result<bool> {
        let tenant = tenant.clone();
        let identity = identity.to_owned();
        let text = text.map(String::from);
        match text {
            Some(text) => {
                self.db.replace(|tx| Box::pin(put_profile(tx, tenant, identity, Some(text)))).await
            }
            None => self.db.delete(|tx| Box::pin(put_profile(tx, tenant, identity, None))).await,
        }
    }
}

async fn put_profile(
    tx: &mut AnyConnection,
    tenant: Tenant,
    identity: String,
    text: Option<String>,
) -> Result<bool> {
    lock(tx, &tenant).await?;
    let delete = sqlx::query("DELETE FROM profiles WHERE tenant = $1 AND identity = $2");
    let existed =
        delete.bind(&*tenant).bind(&identity).execute(&mut *tx).await?.rows_affected() > 0;
    if let Some(text) = &text {
        let insert =
            sqlx::query("INSERT INTO profiles (tenant, identity, text) VALUES ($1, $2, $3)");
        insert.bind(&*tenant).bind(&identity).bind(text).execute(&mut *tx).await?;
    }
    count_items(tx, &tenant, i64::from(text.is_some()) - i64::from(existed)).await?;
    Ok(existed)
}

async fn delete(
    tx: &mut AnyConnection,
    dialect: &Dialect,
    tenant: &Tenant,
    id: &str,
    now: Time,
) -> Result<bool> {
    lock(tx, tenant).await?;
    let old =
        sqlx::query_as("DELETE FROM memories WHERE tenant = $1 AND id = $2 RETURNING scope, terms");
    let old: Option<(String, String)> =
        old.bind(&**tenant).bind(id).fetch_optional(&mut *tx).await?;
    let Some((scope, terms)) = old else { return Ok(false) };
    count_items(tx, tenant, -1).await?;
    count_terms(tx, dialect, &scope, &terms, -1).await?;
    sqlx::query("DELETE FROM forgotten_memories WHERE tenant = $1 AND forgotten_at < $2")
        .bind(&**tenant)
        .bind(now.0 - TOMBSTONE_MICROS)
        .execute(&mut *tx)
        .await?;
    sqlx::query(
        "INSERT INTO forgotten_memories (tenant, id, scope, forgotten_at) VALUES ($1, $2, $3, $4)",
    )
    .bind(&**tenant)
    .bind(id)
    .bind(scope)
    .bind(now.0)
    .execute(tx)
    .await?;
    Ok(true)
}

/// Blocks other changes to the tenant's memories until the transaction ends.
async fn lock(tx: &mut AnyConnection, tenant: &Tenant) -> Result<()> {
    count_items(tx, tenant, 0).await
}

async fn count_items(tx: &mut AnyConnection, tenant: &Tenant, change: i64) -> Result<()> {
    let items: i64 = sqlx::query_scalar(
        "INSERT INTO memory_usage (tenant, items) VALUES ($1, $2)
         ON CONFLICT (tenant) DO UPDATE SET items = memory_usage.items + $2 RETURNING items",
    )
    .bind(&**tenant)
    .bind(change)
    .fetch_one(tx)
    .await?;
    if change > 0 && items > MAX_ITEMS {
        return Err(Error::Quota { limit: MAX_ITEMS, what: "memories and profiles" });
    }
    Ok(())
}

async fn count_terms(
    tx: &mut AnyConnection,
    dialect: &Dialect,
    scope: &str,
    terms: &str,
    change: i64,
) -> Result<()> {
    let entries = entries(scope, terms.split_whitespace());
    // Without the WHERE, SQLite would parse ON CONFLICT as a join's ON.
    let add = "INSERT INTO memory_counts (entry, memories) SELECT value, $2 FROM {list} WHERE true
               ON CONFLICT (entry) DO UPDATE SET memories = memory_counts.memories + $2";
    sqlx::query(sql(dialect, add)).bind(&entries).bind(change).execute(&mut *tx).await?;
    if change < 0 {
        let prune = "DELETE FROM memory_counts WHERE memories = 0 AND entry {among_texts}";
        sqlx::query(sql(dialect, prune)).bind(&entries).execute(tx).await?;
    }
    Ok(())
}

async fn find(tx: &mut AnyConnection, tenant: &Tenant, id: &str) -> Result<Option<Memory>> {
    let select = format!("SELECT {COLUMNS} FROM memories WHERE tenant = $1 AND id = $2");
    let row =
        sqlx::query(AssertSqlSafe(select)).bind(&**tenant).bind(id).fetch_optional(tx).await?;
    row.as_ref().map(memory).transpose()
}

/// Reads a row that starts with [`COLUMNS`].
fn memory(row: &AnyRow) -> Result<Memory> {
    Ok(Memory {
        memory_id: row.try_get(0)?,
        store_id: row.try_get(1)?,
        identity: row.try_get(2)?,
        text: row.try_get(3)?,
        session_id: row.try_get(4)?,
        create_time: Some(Time(row.try_get(5)?).into()),
        update_time: Some(Time(row.try_get(6)?).into()),
    })
}

/// The keys in `memory_counts` of a scope and of these terms in it, as a JSON array.
fn entries<'t>(scope: &str, terms: impl Iterator<Item = &'t str>) -> String {
    Value::from_iter(terms.chain([""]).map(|term| format!("{scope}{term}"))).to_string()
}

/// Fills in `{list}`, `{among_texts}` and `{among_numbers}`, which each read `$1` as a JSON array.
fn sql(dialect: &Dialect, template: &str) -> AssertSqlSafe<String> {
    let (list, texts, numbers) = match dialect {
        Dialect::Sqlite { .. } => {
            ("json_each($1)", "IN (SELECT value FROM {list})", "IN (SELECT value FROM {list})")
        }
        // Unlike IN, this is never planned as a join that reads the whole scope.
        Dialect::Postgres { .. } => (
            "json_array_elements_text(CAST($1 AS json))",
            "= ANY (ARRAY(SELECT value FROM {list}))",
            "= ANY (ARRAY(SELECT CAST(value AS BIGINT) FROM {list}))",
        ),
    };
    let filled = template.replace("{among_texts}", texts).replace("{among_numbers}", numbers);
    AssertSqlSafe(filled.replace("{list}", list))
}

/// A 128-bit hash in hexadecimal. Each part's length is hashed too, so the boundaries matter.
fn hash(parts: &[&str]) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
    }
    hasher.finalize().to_hex()[..32].into()
}
