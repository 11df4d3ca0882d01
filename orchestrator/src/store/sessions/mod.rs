//! Creates, finds, lists, forks and deletes sessions.
//!
//! A session's name is unique within its tenant and can be reused after a delete. Its id is never
//! reused. Its row holds a summary as of the last commit, so reading that needs no replay.

mod deletion;
mod forks;
mod list;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, Session, SessionCreated, SessionUpdated};
use berth_machine::features::resources::file_of;
use berth_machine::{State, Time};
use prost::Message;
use sqlx::AnyConnection;

pub use self::list::SessionFilter;
use super::webhooks::{self, EventType};
use super::{
    Bus, DELETED, Database, Error, Log, Memories, READER, Result, Sealed, check_reader, decode,
    files, log, tenants, vaults,
};
use crate::ids::{SessionId, SessionKey, Tenant};

#[derive(Clone, Debug, PartialEq)]
pub struct StoredSession {
    pub key: SessionKey,
    pub summary: Session,
    pub create_request_id: String,
}

#[derive(Clone)]
pub struct Sessions {
    pub(super) db: Database,
    pub(super) bus: Arc<Bus>,
    pub(super) log: Log,
    pub(super) memories: Memories,
}

impl Sessions {
    #[cfg(test)]
    pub async fn create(
        &self,
        tenant: &Tenant,
        created: SessionCreated,
        request_id: String,
        now: Time,
    ) -> Result<Option<StoredSession>> {
        self.create_with_tokens(tenant, created, Vec::new(), request_id, now).await
    }

    /// Returns `None` if the name is taken. `tokens` are the session's own, for its repositories.
    pub async fn create_with_tokens(
        &self,
        tenant: &Tenant,
        created: SessionCreated,
        tokens: Vec<Sealed>,
        request_id: String,
        now: Time,
    ) -> Result<Option<StoredSession>> {
        let (session, events) = new_session(tenant, created, request_id, now);
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    if !insert(tx, &session, "").await? {
                        return Ok(None);
                    }
                    log::insert(tx, &session.key, &events).await?;
                    vaults::give(tx, &session.key.id, &tokens).await?;
                    Ok(Some(session))
                })
            })
            .await
    }

    pub async fn find(&self, tenant: &Tenant, name: &str) -> Result<Option<StoredSession>> {
        let row: Option<(String, Vec<u8>, String)> = sqlx::query_as(
            "SELECT id, summary, create_request_id FROM sessions WHERE tenant = $1 AND name = $2",
        )
        .bind(&**tenant)
        .bind(name)
        .fetch_optional(self.db.reader())
        .await?;
        let Some((id, summary, create_request_id)) = row else { return Ok(None) };
        let key = SessionKey { id: id.into(), tenant: tenant.clone(), name: name.into() };
        Ok(Some(StoredSession { key, summary: decode(summary)?, create_request_id }))
    }

    /// The session itself, or for a sub-agent its topmost parent.
    pub async fn root(&self, id: &SessionId) -> Result<SessionKey> {
        let row = sqlx::query_as(
            "WITH RECURSIVE above (id, parent_id, tenant, name) AS (
                 SELECT id, parent_id, tenant, name FROM sessions WHERE id = $1
                 UNION SELECT s.id, s.parent_id, s.tenant, s.name FROM sessions s JOIN above ON s.id = above.parent_id
             ) SELECT id, tenant, name FROM above WHERE parent_id = '' AND tenant <> ''",
        );
        let row = row.bind(&**id).fetch_optional(self.db.reader()).await?;
        let (id, tenant, name): (String, String, String) = row.ok_or(Error::NoSession)?;
        Ok(SessionKey { id: id.into(), tenant: tenant.into(), name: name.into() })
    }

    pub async fn summary(&self, id: &SessionId) -> Result<Session> {
        let row =
            sqlx::query_scalar("SELECT summary FROM sessions WHERE id = $1 AND min_reader <> $2");
        let row = row.bind(&**id).bind(DELETED);
        decode(row.fetch_optional(self.db.reader()).await?.ok_or(Error::NoSession)?)
    }

    /// Returns whether the session is busy or has unread commands.
    pub async fn has_work(&self, id: &SessionId) -> Result<bool> {
        let busy = "SELECT 1 FROM sessions WHERE id = $1 AND (busy = 1 OR inbox_head > inbox_done)";
        Ok(sqlx::query(busy).bind(&**id).fetch_optional(self.db.reader()).await?.is_some())
    }
}

/// Builds a new session and its first events, without storing them.
fn new_session(
    tenant: &Tenant,
    created: SessionCreated,
    create_request_id: String,
    now: Time,
) -> (StoredSession, Vec<Event>) {
    let key = SessionKey::generate(tenant, &created.session_id);
    let mut state = State::new(&*key.id);
    let mut events = Vec::new();
    state.record(vec![Kind::SessionCreated(created)], now, &mut events);
    (StoredSession { key, summary: state.summary(), create_request_id }, events)
}

/// Inserts the session's row and labels, and checks the quota. Returns false if the name is taken.
async fn insert(tx: &mut AnyConnection, session: &StoredSession, parent_id: &str) -> Result<bool> {
    let StoredSession { key, summary, create_request_id } = session;
    let inserted = sqlx::query(
        "INSERT INTO sessions (id, tenant, name, create_request_id, parent_id, min_reader, head, summary, state, active_at, agent_id)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) ON CONFLICT DO NOTHING",
    )
    .bind(&*key.id).bind(&*key.tenant).bind(&*key.name).bind(create_request_id).bind(parent_id).bind(READER)
    .bind(summary.last_sequence).bind(summary.encode_to_vec()).bind(i64::from(summary.state))
    .bind(Time::from(summary.active_time.unwrap_or_default()).0).bind(&summary.agent_id)
    .execute(&mut *tx).await?;
    if inserted.rows_affected() == 0 {
        return Ok(false);
    }
    super::schedules::attach_session(tx, key, summary).await?;
    insert_labels(tx, key, &summary.labels).await?;
    // In order, so that two sessions with the same files cannot deadlock.
    let contents = summary.resources.iter().filter_map(file_of).map(|file| &file.content_id);
    for content_id in BTreeSet::from_iter(contents) {
        files::keep_for(tx, &key.id, content_id).await?;
    }
    tenants::check_sessions(tx, &key.tenant).await?;
    if parent_id.is_empty() {
        webhooks::notify(tx, &key.tenant, &[EventType::SessionCreated.of(&key.name)]).await?;
    }
    Ok(true)
}

async fn insert_labels(
    tx: &mut AnyConnection,
    key: &SessionKey,
    labels: &BTreeMap<String, String>,
) -> Result<()> {
    for (name, value) in labels {
        let insert = sqlx::query(
            "INSERT INTO session_labels (session_id, tenant, name, value) VALUES ($1, $2, $3, $4)",
        );
        insert.bind(&*key.id).bind(&*key.tenant).bind(name).bind(value).execute(&mut *tx).await?;
    }
    Ok(())
}

/// Keeps the index of labels in step with the log.
pub(super) async fn project(tx: &mut AnyConnection, key: &SessionKey, kind: &Kind) -> Result<()> {
    let Kind::SessionUpdated(SessionUpdated { labels: Some(all), .. }) = kind else {
        return Ok(());
    };
    let clear = sqlx::query("DELETE FROM session_labels WHERE session_id = $1");
    clear.bind(&*key.id).execute(&mut *tx).await?;
    insert_labels(tx, key, &all.labels).await
}

/// Locks the session's row until the transaction ends, so that it is neither written nor deleted.
/// Fails for a newer version's session, since this version could add or copy the wrong things.
pub(super) async fn lock(tx: &mut AnyConnection, id: &SessionId) -> Result<()> {
    let row =
        sqlx::query_scalar("UPDATE sessions SET head = head WHERE id = $1 RETURNING min_reader");
    check_reader(row.bind(&**id).fetch_optional(tx).await?.ok_or(Error::NoSession)?)
}
