//! Reads, appends and redacts the versions of a memory store.

use std::ops::Range;

use berth_api::v1::{MemoryActor, MemoryFile, MemoryOperation, MemoryVersion};
use berth_machine::Time;
use sqlx::any::AnyRow;
use sqlx::{Any, AnyConnection, AssertSqlSafe, Executor, Row};

use super::rules::{self, KEPT_VERSIONS};
use super::{MemoryStores, Refusable, Refusal, StoredMemoryStore, lock};
use crate::ids;
use crate::store::Result;

const COLUMNS: &str = "position, id, file_id, file_created_at, operation, is_current, conflicted, \
    path, sha256, size, session_name, api_key_id, created_at, redacted_at, redacted_by";
const CONTENT_BATCH: usize = 100;

#[derive(Clone)]
pub struct Version {
    pub position: i64,
    pub is_current: bool,
    pub(super) file_created_at: Time,
    pub record: MemoryVersion,
}

/// An empty field matches everything.
pub struct VersionFilter {
    pub file_id: String,
    pub operation: MemoryOperation,
    pub author: MemoryActor,
    pub created: Range<i64>,
    pub before: i64,
}

/// A version that is about to be appended.
pub(super) struct Draft<'a> {
    pub file_id: &'a str,
    pub file_created_at: Time,
    pub operation: MemoryOperation,
    pub path: &'a str,
    /// Empty for a deletion.
    pub content: &'a str,
    pub conflicted: bool,
}

impl Version {
    pub fn into_file(self) -> MemoryFile {
        let record = self.record;
        MemoryFile {
            memory_file_id: record.memory_file_id,
            memory_store_id: record.memory_store_id,
            path: record.path,
            content: record.content,
            sha256: record.sha256,
            size_bytes: record.size_bytes,
            memory_version_id: record.memory_version_id,
            create_time: Some(self.file_created_at.into()),
            update_time: record.create_time,
        }
    }

    pub(super) fn modified<'a>(&'a self, path: &'a str, content: &'a str) -> Draft<'a> {
        Draft {
            file_id: &self.record.memory_file_id,
            file_created_at: self.file_created_at,
            operation: MemoryOperation::Modified,
            path,
            content,
            conflicted: false,
        }
    }

    pub(super) fn deleted(&self) -> Draft<'_> {
        Draft { operation: MemoryOperation::Deleted, ..self.modified(&self.record.path, "") }
    }
}

impl<'a> Draft<'a> {
    pub fn created(file_id: &'a str, path: &'a str, content: &'a str, now: Time) -> Self {
        let operation = MemoryOperation::Created;
        Self { file_id, file_created_at: now, operation, path, content, conflicted: false }
    }
}

impl MemoryStores {
    pub async fn version(&self, store: &StoredMemoryStore, id: &str) -> Result<Option<Version>> {
        find(self.db.reader(), store, "id = $2", id).await
    }

    /// Lists versions newest first, without their content.
    pub async fn history(
        &self,
        store: &StoredMemoryStore,
        filter: VersionFilter,
        limit: usize,
    ) -> Result<Vec<Version>> {
        // Written so that one file's history can use its index.
        let of_file = if filter.file_id.is_empty() { "$2 = ''" } else { "file_id = $2" };
        let select = format!(
            "SELECT {COLUMNS} FROM memory_versions WHERE store_id = $1 AND {of_file}
                 AND $3 IN (0, operation) AND $4 IN ('', session_name) AND $5 IN ('', api_key_id)
                 AND created_at >= $6 AND created_at < $7 AND position < $8
             ORDER BY position DESC LIMIT $9"
        );
        let select = (sqlx::query(AssertSqlSafe(select)).bind(&store.id).bind(filter.file_id))
            .bind(filter.operation as i64)
            .bind(filter.author.session_id)
            .bind(filter.author.api_key_id)
            .bind(filter.created.start)
            .bind(filter.created.end)
            .bind(filter.before)
            .bind(limit as i64);
        select.fetch_all(self.db.reader()).await?.iter().map(|row| read(store, row)).collect()
    }

    /// The current version of every file, without its content, by path.
    pub async fn files(&self, store: &StoredMemoryStore) -> Result<Vec<Version>> {
        let select =
            format!("SELECT {COLUMNS} FROM memory_versions WHERE store_id = $1 AND is_current = 1");
        let select = sqlx::query(AssertSqlSafe(select)).bind(&store.id);
        let rows = select.fetch_all(self.db.reader()).await?;
        let mut files = rows.iter().map(|row| read(store, row)).collect::<Result<Vec<_>>>()?;
        // The two databases would sort them differently.
        files.sort_by(|a, b| a.record.path.cmp(&b.record.path));
        Ok(files)
    }

    /// Adds their content to listed versions, apart from any that has lost it since.
    pub async fn load_content(
        &self,
        store: &StoredMemoryStore,
        versions: &mut [&mut Version],
    ) -> Result<()> {
        for batch in versions.chunks_mut(CONTENT_BATCH) {
            let positions = Vec::from_iter(batch.iter().map(|it| it.position.to_string()));
            let select = format!(
                "SELECT position, content FROM memory_versions WHERE store_id = $1 AND sha256 <> '' AND position IN ({})",
                positions.join(", ")
            );
            let select = sqlx::query_as(AssertSqlSafe(select)).persistent(false).bind(&store.id);
            let rows: Vec<(i64, String)> = select.fetch_all(self.db.reader()).await?;
            for (position, content) in rows {
                if let Some(version) = batch.iter_mut().find(|it| it.position == position) {
                    version.record.content = Some(content);
                }
            }
        }
        Ok(())
    }

    /// Redacting a version again changes nothing.
    pub async fn redact(
        &self,
        store: &StoredMemoryStore,
        id: String,
        api_key_id: String,
        now: Time,
    ) -> Refusable<Version> {
        let store = store.clone();
        self.db.replace(move |tx| Box::pin(async move {
            if lock(tx, &store).await?.is_none() {
                return Ok(Err(store.missing()));
            }
            sqlx::query(
                "UPDATE memory_versions SET path = '', sha256 = '', size = 0, content = '', redacted_at = $3, redacted_by = $4
                 WHERE store_id = $1 AND id = $2 AND is_current = 0 AND redacted_at = 0",
            ).bind(&store.id).bind(&id).bind(now.0).bind(api_key_id).execute(&mut *tx).await?;
            Ok(match find(tx, &store, "id = $2", &id).await? {
                None => Err(Refusal::NoVersion(id)),
                Some(version) if version.is_current => Err(Refusal::Current),
                Some(version) => Ok(version),
            })
        })).await
    }
}

/// The latest version that meets `condition`, in which `$2` is `value`, with its content.
pub(super) async fn find<'c, 'q, T>(
    db: impl Executor<'c, Database = Any>,
    store: &StoredMemoryStore,
    condition: &'static str,
    value: T,
) -> Result<Option<Version>>
where
    T: sqlx::Encode<'q, Any> + sqlx::Type<Any>,
{
    let select = format!(
        "SELECT {COLUMNS}, content FROM memory_versions WHERE store_id = $1 AND {condition} ORDER BY position DESC LIMIT 1"
    );
    let select = sqlx::query(AssertSqlSafe(select)).bind(&store.id).bind(value);
    let Some(row) = select.fetch_optional(db).await? else { return Ok(None) };
    let mut version = read(store, &row)?;
    if !version.record.sha256.is_empty() {
        version.record.content = Some(row.try_get("content")?);
    }
    Ok(Some(version))
}

/// Adds a version to a locked store.
pub(super) async fn append(
    tx: &mut AnyConnection,
    store: &StoredMemoryStore,
    draft: Draft<'_>,
    author: &MemoryActor,
    now: Time,
) -> Result<Version> {
    let Draft { file_id, file_created_at, operation, path, content, conflicted } = draft;
    let has_content = operation != MemoryOperation::Deleted;
    let next = "UPDATE memory_stores SET head = head + 1 WHERE id = $1 RETURNING head";
    let position: i64 = sqlx::query_scalar(next).bind(&store.id).fetch_one(&mut *tx).await?;
    if !conflicted {
        let retire = "UPDATE memory_versions SET is_current = 0 WHERE store_id = $1 AND file_id = $2 AND is_current = 1";
        sqlx::query(retire).bind(&store.id).bind(file_id).execute(&mut *tx).await?;
    }
    if position > KEPT_VERSIONS {
        let prune =
            "DELETE FROM memory_versions WHERE store_id = $1 AND position <= $2 AND is_current = 0";
        sqlx::query(prune).bind(&store.id).bind(position - KEPT_VERSIONS).execute(&mut *tx).await?;
    }
    let insert = format!(
        "INSERT INTO memory_versions (store_id, {COLUMNS}, content)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, 0, '', $15) RETURNING {COLUMNS}"
    );
    let insert = (sqlx::query(AssertSqlSafe(insert)).bind(&store.id).bind(position))
        .bind(format!("memver_{}", ids::generate()))
        .bind(file_id)
        .bind(file_created_at.0)
        .bind(operation as i64)
        .bind(i64::from(has_content && !conflicted))
        .bind(i64::from(conflicted))
        .bind(path)
        .bind(if has_content { rules::sha256(content) } else { String::new() })
        .bind(content.len() as i64)
        .bind(&author.session_id)
        .bind(&author.api_key_id)
        .bind(now.0)
        .bind(content);
    let mut version = read(store, &insert.fetch_one(tx).await?)?;
    version.record.content = has_content.then(|| content.into());
    Ok(version)
}

fn read(store: &StoredMemoryStore, row: &AnyRow) -> Result<Version> {
    let number = |column| row.try_get::<i64, _>(column);
    let text = |column| row.try_get::<String, _>(column);
    let actor = |session_id, api_key_id| {
        Some(MemoryActor { session_id, api_key_id }).filter(|it| *it != MemoryActor::default())
    };
    let redacted_at = number("redacted_at")?;
    let record = MemoryVersion {
        memory_version_id: text("id")?,
        memory_store_id: store.store.memory_store_id.clone(),
        memory_file_id: text("file_id")?,
        operation: number("operation")? as i32,
        path: text("path")?,
        content: None,
        sha256: text("sha256")?,
        size_bytes: number("size")? as i32,
        author: actor(text("session_name")?, text("api_key_id")?),
        create_time: Some(Time(number("created_at")?).into()),
        conflicted: number("conflicted")? == 1,
        redact_time: (redacted_at > 0).then(|| Time(redacted_at).into()),
        redactor: actor(String::new(), text("redacted_by")?),
    };
    Ok(Version {
        position: number("position")?,
        is_current: number("is_current")? == 1,
        file_created_at: Time(number("file_created_at")?),
        record,
    })
}
