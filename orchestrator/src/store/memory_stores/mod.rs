//! Memory stores: folders of versioned text files. [`super::memories`] has the recalled notes.
//!
//! Every change is one version, at the store's next *position*. A write locks the store's row
//! first, so positions are in commit order.

mod files;
mod merge;
pub mod rules;
mod versions;

use std::ops::Range;

use berth_api::v1::MemoryStore;
use berth_machine::Time;
use prost::Message;
use sqlx::AnyConnection;

pub use self::files::FileUpdate;
pub use self::merge::{Edit, Merged};
pub use self::rules::Refusal;
pub use self::versions::{Version, VersionFilter};
use super::webhooks::{EventType, notify};
use super::{Database, Error, Result, decode, tenants};
use crate::ids::{self, Tenant};

const MAX_STORES: i64 = 100_000;
const PURGE_BATCH: i64 = 64;

/// A refused write has changed nothing.
pub type Refusable<T> = Result<std::result::Result<T, Refusal>>;

#[derive(Clone)]
pub struct StoredMemoryStore {
    /// Never reused, unlike the id that clients see.
    pub id: String,
    /// The position of its latest version.
    pub head: i64,
    pub store: MemoryStore,
}

type Row = (String, i64, Vec<u8>);

fn stored((id, head, body): Row) -> Result<StoredMemoryStore> {
    Ok(StoredMemoryStore { id, head, store: decode(body)? })
}

#[derive(Clone)]
pub struct MemoryStores {
    pub(super) db: Database,
}

impl MemoryStores {
    /// If a request with the same id has created the store, returns that one.
    pub async fn create(
        &self,
        tenant: &Tenant,
        store: MemoryStore,
        request_id: String,
    ) -> Refusable<MemoryStore> {
        let tenant = tenant.clone();
        self.db.write(move |tx| Box::pin(async move {
            tenants::lock(tx, &tenant).await?;
            let existing: Option<(String, Vec<u8>)> =
                sqlx::query_as("SELECT request_id, body FROM memory_stores WHERE tenant = $1 AND name = $2")
                    .bind(&*tenant).bind(&store.memory_store_id).fetch_optional(&mut *tx).await?;
            match existing {
                Some((first, body)) if first == request_id => return Ok(Ok(decode(body)?)),
                Some(_) => return Ok(Err(Refusal::StoreExists(store.memory_store_id))),
                None => {}
            }
            let count: i64 = sqlx::query_scalar("SELECT COUNT(*) FROM memory_stores WHERE tenant = $1")
                .bind(&*tenant).fetch_one(&mut *tx).await?;
            if count >= MAX_STORES {
                return Err(Error::Quota { limit: MAX_STORES, what: "memory stores" });
            }
            sqlx::query("INSERT INTO memory_stores (id, tenant, name, request_id, created_at, body) VALUES ($1, $2, $3, $4, $5, $6)")
                .bind(ids::generate()).bind(&*tenant).bind(&store.memory_store_id).bind(request_id)
                .bind(Time::from(store.create_time.unwrap_or_default()).0).bind(store.encode_to_vec())
                .execute(&mut *tx).await?;
            notify(tx, &tenant, &[EventType::MemoryStoreCreated.of(&store.memory_store_id)]).await?;
            Ok(Ok(store))
        })).await
    }

    pub async fn find(&self, tenant: &Tenant, name: &str) -> Result<Option<StoredMemoryStore>> {
        let select = "SELECT id, head, body FROM memory_stores WHERE tenant = $1 AND name = $2";
        let select = sqlx::query_as(select).bind(&**tenant).bind(name);
        select.fetch_optional(self.db.reader()).await?.map(stored).transpose()
    }

    /// Lists stores newest first.
    pub async fn list(
        &self,
        tenant: &Tenant,
        show_archived: bool,
        created: Range<i64>,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<StoredMemoryStore>> {
        let select = sqlx::query_as(
            "SELECT id, head, body FROM memory_stores
             WHERE tenant = $1 AND id < $2 AND archived <= $3 AND created_at >= $4 AND created_at < $5
             ORDER BY id DESC LIMIT $6",
        );
        // Ids are hexadecimal, so all sort before "g".
        let select = select.bind(&**tenant).bind(before.unwrap_or("g"));
        let select = select.bind(i64::from(show_archived)).bind(created.start).bind(created.end);
        let rows = select.bind(limit as i64).fetch_all(self.db.reader()).await?;
        rows.into_iter().map(stored).collect()
    }

    /// Applies `change` while no other write can. If that fails, nothing is stored.
    pub async fn update<E: From<Refusal> + Send + 'static>(
        &self,
        store: &StoredMemoryStore,
        change: impl FnOnce(&mut MemoryStore) -> std::result::Result<(), E> + Send + 'static,
    ) -> Result<std::result::Result<MemoryStore, E>> {
        let store = store.clone();
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    let Some(StoredMemoryStore { id, mut store, .. }) = lock(tx, &store).await?
                    else {
                        return Ok(Err(store.missing().into()));
                    };
                    let was_archived = store.archive_time.is_some();
                    if let Err(error) = change(&mut store) {
                        return Ok(Err(error));
                    }
                    let update = sqlx::query_scalar(
                        "UPDATE memory_stores SET archived = $2, body = $3 WHERE id = $1
                         RETURNING tenant",
                    );
                    let is_archived = store.archive_time.is_some();
                    let update =
                        update.bind(id).bind(i64::from(is_archived)).bind(store.encode_to_vec());
                    let tenant: String = update.fetch_one(&mut *tx).await?;
                    if is_archived && !was_archived {
                        let event = EventType::MemoryStoreArchived.of(&store.memory_store_id);
                        notify(tx, &tenant.into(), &[event]).await?;
                    }
                    Ok(Ok(store))
                })
            })
            .await
    }

    /// Hides the store at once, and then removes its versions in batches. If a crash interrupts
    /// that, the maintenance task finishes it.
    pub async fn delete(&self, store: &StoredMemoryStore) -> Result<()> {
        let id = store.id.clone();
        let hide = self.db.delete_part(move |tx| {
            Box::pin(async move {
                let lock = sqlx::query_as(
                    "UPDATE memory_stores SET head = head WHERE id = $1 RETURNING tenant, name",
                );
                let row: Option<(String, String)> = lock.bind(&id).fetch_optional(&mut *tx).await?;
                if let Some((tenant, name)) = row {
                    notify(tx, &tenant.into(), &[EventType::MemoryStoreDeleted.of(&name)]).await?;
                }
                let hide = "UPDATE memory_stores SET tenant = '', name = id WHERE id = $1";
                Ok(sqlx::query(hide).bind(id).execute(tx).await.map(drop)?)
            })
        });
        hide.await?;
        if let Err(error) = self.purge(&store.id).await {
            tracing::warn!(%error, "a deleted memory store is still stored; trying again soon");
        }
        Ok(())
    }

    pub(super) async fn purge_deleted(&self) -> Result<()> {
        let hidden = sqlx::query_scalar("SELECT id FROM memory_stores WHERE tenant = '' LIMIT 100");
        let hidden: Vec<String> = hidden.fetch_all(self.db.reader()).await?;
        for id in hidden {
            self.purge(&id).await?;
        }
        Ok(())
    }

    async fn purge(&self, id: &str) -> Result<()> {
        loop {
            let id = id.to_owned();
            if self.db.delete_part(move |tx| Box::pin(purge_batch(tx, id))).await? {
                self.db.scrub().await;
                return Ok(());
            }
        }
    }
}

impl StoredMemoryStore {
    pub fn is_archived(&self) -> bool {
        self.store.archive_time.is_some()
    }

    fn missing(&self) -> Refusal {
        Refusal::NoStore(self.store.memory_store_id.clone())
    }
}

/// Blocks other writes to the store until the transaction ends, and reads it again. `None` if it
/// has been deleted.
async fn lock(
    tx: &mut AnyConnection,
    store: &StoredMemoryStore,
) -> Result<Option<StoredMemoryStore>> {
    let lock = sqlx::query_as(
        "UPDATE memory_stores SET head = head WHERE id = $1 AND tenant <> '' RETURNING id, head, body",
    );
    lock.bind(&store.id).fetch_optional(tx).await?.map(stored).transpose()
}

/// Returns whether it was the last batch.
async fn purge_batch(tx: &mut AnyConnection, id: String) -> Result<bool> {
    // Another replica may be purging it too.
    let lock = sqlx::query("UPDATE memory_stores SET head = head WHERE id = $1");
    lock.bind(&id).execute(&mut *tx).await?;
    let delete = sqlx::query(
        "DELETE FROM memory_versions WHERE store_id = $1 AND position IN
             (SELECT position FROM memory_versions WHERE store_id = $1 LIMIT $2)",
    );
    let deleted = delete.bind(&id).bind(PURGE_BATCH).execute(&mut *tx).await?.rows_affected();
    let is_last = deleted < PURGE_BATCH as u64;
    if is_last {
        sqlx::query("DELETE FROM memory_stores WHERE id = $1").bind(id).execute(tx).await?;
    }
    Ok(is_last)
}
