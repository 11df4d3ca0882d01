//! Merges a session's edits into a memory store.
//!
//! An edit takes effect only if the file is still at the version that the session's copy came from.
//! Otherwise the store's version stays current, and the session's text goes into the history. So an
//! old copy can revert nothing, and merging the same edits again adds no version.

use berth_api::v1::MemoryActor;
use berth_machine::Time;
use sqlx::AnyConnection;

use super::files::{lock_for_writing, write};
use super::versions::{Draft, append, find};
use super::{MemoryStores, Refusal, StoredMemoryStore, rules};
use crate::ids;
use crate::store::Result;

/// A file that a session has written or deleted.
#[derive(Clone, Debug, PartialEq)]
pub struct Edit {
    pub path: String,
    /// The position of the version that the session's copy came from.
    pub base: Option<i64>,
    /// With secrets masked. `None` for a deletion.
    pub content: Option<String>,
    /// The hash of the session's copy, before masking.
    pub copy_sha256: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Merged {
    /// It is the new version at this position.
    Stored(i64),
    /// The store already agrees: the file has this content at this position, or is deleted.
    Same(Option<i64>),
    /// The history has this content, and the file has changed since.
    Outdated,
    /// Someone else changed the file first. Holds the id of the version that keeps the session's
    /// text, unless the edit is a deletion.
    Conflict(Option<String>),
    Refused(Refusal),
}

impl MemoryStores {
    /// Merges the edits in order, in one transaction. `synced` is the store's head when the
    /// session's copy was last brought up to date.
    pub async fn merge(
        &self,
        store: &StoredMemoryStore,
        synced: i64,
        edits: Vec<Edit>,
        session_name: &str,
        now: Time,
    ) -> Result<Vec<Merged>> {
        let store = store.clone();
        let author = MemoryActor { session_id: session_name.into(), ..Default::default() };
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    if let Err(refusal) = lock_for_writing(tx, &store).await? {
                        return Ok(vec![Merged::Refused(refusal); edits.len()]);
                    }
                    let mut results = Vec::new();
                    for edit in &edits {
                        results.push(merge(tx, &store, synced, edit, &author, now).await?);
                    }
                    Ok(results)
                })
            })
            .await
    }
}

async fn merge(
    tx: &mut AnyConnection,
    store: &StoredMemoryStore,
    synced: i64,
    edit: &Edit,
    author: &MemoryActor,
    now: Time,
) -> Result<Merged> {
    let current = find(&mut *tx, store, "path = $2 AND is_current = 1", &edit.path).await?;
    let is_based_on_current = current.as_ref().map(|it| it.position) == edit.base;
    let Some(content) = &edit.content else {
        return Ok(match current {
            None => Merged::Same(None),
            Some(current) if is_based_on_current => {
                Merged::Stored(append(tx, store, current.deleted(), author, now).await?.position)
            }
            Some(_) => Merged::Conflict(None),
        });
    };

    let sha256 = rules::sha256(content);
    let stored = |written: std::result::Result<super::Version, Refusal>| {
        written.map_or_else(Merged::Refused, |version| Merged::Stored(version.position))
    };
    if let Some(current) = &current {
        if [&sha256, &edit.copy_sha256].contains(&&current.record.sha256) {
            return Ok(Merged::Same(Some(current.position)));
        }
        if is_based_on_current {
            let draft = current.modified(&edit.path, content);
            return Ok(stored(write(tx, store, draft, author, now).await?));
        }
    }

    // A sync that was cut short, or a checkpoint from before one, leaves files that look edited.
    let known = sqlx::query(
        "SELECT 1 FROM memory_versions WHERE store_id = $1 AND sha256 IN ($2, $3) AND path = $4 AND position > $5",
    );
    let known = known.bind(&store.id).bind(&sha256).bind(&edit.copy_sha256).bind(&edit.path);
    if known.bind(synced).fetch_optional(&mut *tx).await?.is_some() {
        return Ok(Merged::Outdated);
    }

    let rival = match (current, edit.base) {
        (None, Some(base)) => find(&mut *tx, store, "position = $2", base).await?,
        (current, _) => current,
    };
    let Some(rival) = rival else {
        let file_id = format!("mem_{}", ids::generate());
        let draft = Draft::created(&file_id, &edit.path, content, now);
        return Ok(stored(write(tx, store, draft, author, now).await?));
    };
    let draft = Draft { conflicted: true, ..rival.modified(&edit.path, content) };
    let kept = append(tx, store, draft, author, now).await?;
    Ok(Merged::Conflict(Some(kept.record.memory_version_id)))
}
