//! A client's changes to the files of a memory store.

use berth_api::v1::MemoryActor;
use berth_machine::Time;
use futures::future::BoxFuture;
use sqlx::AnyConnection;

use super::rules::{MAX_FILES, MAX_STORE_BYTES};
use super::versions::{Draft, append, find};
use super::{MemoryStores, Refusable, Refusal, StoredMemoryStore, Version, lock};
use crate::store::Result;

const CURRENT: &str = "file_id = $2 AND is_current = 1";

pub struct FileUpdate {
    pub file_id: String,
    pub path: Option<String>,
    pub content: Option<String>,
    /// Empty if any will do.
    pub expected_sha256: String,
}

impl MemoryStores {
    pub async fn file(&self, store: &StoredMemoryStore, file_id: &str) -> Result<Option<Version>> {
        find(self.db.reader(), store, CURRENT, file_id).await
    }

    /// If a file has had this id, returns its first version and changes nothing.
    pub async fn create_file(
        &self,
        store: &StoredMemoryStore,
        file_id: String,
        path: String,
        content: String,
        author: MemoryActor,
        now: Time,
    ) -> Refusable<Version> {
        self.write_locked(store, move |tx, store| {
            Box::pin(async move {
                if let Some(first) =
                    find(&mut *tx, &store, "file_id = $2 AND operation = 1", &file_id).await?
                {
                    return Ok(Ok(first));
                }
                write(tx, &store, Draft::created(&file_id, &path, &content, now), &author, now)
                    .await
            })
        })
        .await
    }

    /// An update that would change nothing succeeds whatever it expects, since it may be a retry.
    pub async fn update_file(
        &self,
        store: &StoredMemoryStore,
        update: FileUpdate,
        author: MemoryActor,
        now: Time,
    ) -> Refusable<Version> {
        self.write_locked(store, move |tx, store| {
            Box::pin(async move {
                let Some(current) = find(&mut *tx, &store, CURRENT, &update.file_id).await? else {
                    return Ok(Err(Refusal::NoFile(update.file_id)));
                };
                let old_content = current.record.content.as_deref().unwrap_or_default();
                let content = update.content.as_deref().unwrap_or(old_content);
                let path = update.path.as_ref().unwrap_or(&current.record.path);
                if content == old_content && *path == current.record.path {
                    return Ok(Ok(current));
                }
                if let Err(refusal) = check_expected(&current, &update.expected_sha256) {
                    return Ok(Err(refusal));
                }
                write(tx, &store, current.modified(path, content), &author, now).await
            })
        })
        .await
    }

    pub async fn delete_file(
        &self,
        store: &StoredMemoryStore,
        file_id: String,
        expected_sha256: String,
        author: MemoryActor,
        now: Time,
    ) -> Refusable<Version> {
        let store = store.clone();
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    if lock(tx, &store).await?.is_none() {
                        return Ok(Err(store.missing()));
                    }
                    let Some(current) = find(&mut *tx, &store, CURRENT, &file_id).await? else {
                        return Ok(Err(Refusal::NoFile(file_id)));
                    };
                    if let Err(refusal) = check_expected(&current, &expected_sha256) {
                        return Ok(Err(refusal));
                    }
                    append(tx, &store, current.deleted(), &author, now).await.map(Ok)
                })
            })
            .await
    }

    /// Runs `job` under the store's lock, unless the store is gone or archived.
    async fn write_locked<F>(&self, store: &StoredMemoryStore, job: F) -> Refusable<Version>
    where
        F: for<'c> FnOnce(
            &'c mut AnyConnection,
            StoredMemoryStore,
        ) -> BoxFuture<'c, Refusable<Version>>,
        F: Send + 'static,
    {
        let store = store.clone();
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    match lock_for_writing(tx, &store).await? {
                        Ok(store) => job(tx, store).await,
                        Err(refusal) => Ok(Err(refusal)),
                    }
                })
            })
            .await
    }
}

fn check_expected(current: &Version, sha256: &str) -> std::result::Result<(), Refusal> {
    if !sha256.is_empty() && sha256 != current.record.sha256 {
        return Err(Refusal::Changed(current.record.sha256.clone()));
    }
    Ok(())
}

pub(super) async fn lock_for_writing(
    tx: &mut AnyConnection,
    store: &StoredMemoryStore,
) -> Refusable<StoredMemoryStore> {
    Ok(match lock(tx, store).await? {
        None => Err(store.missing()),
        Some(it) if it.is_archived() => Err(Refusal::Archived(it.store.memory_store_id)),
        Some(locked) => Ok(locked),
    })
}

/// Makes `draft` its file's current version, if it fits among the other files of a locked store.
pub(super) async fn write(
    tx: &mut AnyConnection,
    store: &StoredMemoryStore,
    draft: Draft<'_>,
    author: &MemoryActor,
    now: Time,
) -> Refusable<Version> {
    // A path cannot be both a file and a folder.
    let overlapping = sqlx::query_as(
        "SELECT path, file_id FROM memory_versions WHERE store_id = $1 AND is_current = 1 AND file_id <> $2
             AND (substr($3, 1, length(path) + 1) = path || '/' OR substr(path, 1, length($3)) = $3) LIMIT 1",
    );
    let overlapping = overlapping.bind(&store.id).bind(draft.file_id);
    let overlapping = overlapping.bind(format!("{}/", draft.path)).fetch_optional(&mut *tx).await?;
    if let Some((path, file_id)) = overlapping {
        return Ok(Err(Refusal::PathTaken { path, file_id }));
    }
    let others = sqlx::query_as(
        "SELECT COUNT(*), CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM memory_versions
         WHERE store_id = $1 AND is_current = 1 AND file_id <> $2",
    );
    let (files, bytes): (i64, i64) =
        others.bind(&store.id).bind(draft.file_id).fetch_one(&mut *tx).await?;
    if files >= MAX_FILES {
        return Ok(Err(Refusal::TooManyFiles));
    }
    if bytes + draft.content.len() as i64 > MAX_STORE_BYTES {
        return Ok(Err(Refusal::TooManyBytes));
    }
    append(tx, store, draft, author, now).await.map(Ok)
}
