//! Creating, finding, listing and deleting sessions.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{Session, SessionCreated, SessionState};
use berth_machine::{State, Time};
use prost::Message;
use sqlx::AssertSqlSafe;

use super::{Error, READER, Removal, Result, Store, blobs, decode, log, removals, tenants};
use crate::ids::{self, SessionId, SessionKey, Tenant};

#[derive(Clone, Debug, PartialEq)]
pub struct StoredSession {
    pub key: SessionKey,
    pub summary: Session,
    pub create_request_id: String,
}

#[derive(Default)]
pub struct SessionFilter {
    pub labels: BTreeMap<String, String>,
    pub state: Option<SessionState>,
    /// Only sessions older than this one.
    pub before: Option<SessionId>,
}

impl Store {
    /// `None` if the name is taken.
    pub async fn create_session(
        &self,
        tenant: &Tenant,
        created: SessionCreated,
        request_id: String,
        now: Time,
    ) -> Result<Option<StoredSession>> {
        let key = SessionKey {
            id: ids::mint().into(),
            tenant: tenant.clone(),
            name: created.session_id.as_str().into(),
        };
        let (mut state, mut events) = (State::new(&*key.id), Vec::new());
        state.record(vec![Kind::SessionCreated(created)], now, &mut events);
        let session =
            StoredSession { key, summary: state.summary(), create_request_id: request_id };
        self.db.write(move |tx| Box::pin(async move {
            let StoredSession { key, summary, create_request_id } = &session;
            let inserted = sqlx::query(
                "INSERT INTO sessions (id, tenant, name, create_request_id, min_reader, head, summary, state, active_at)
                 VALUES ($1, $2, $3, $4, $5, 1, $6, $7, $8) ON CONFLICT DO NOTHING",
            )
            .bind(&*key.id).bind(&*key.tenant).bind(&*key.name).bind(create_request_id).bind(READER)
            .bind(summary.encode_to_vec()).bind(i64::from(summary.state)).bind(now.0)
            .execute(&mut *tx).await?;
            if inserted.rows_affected() == 0 {
                return Ok(None);
            }
            for (name, value) in &summary.labels {
                sqlx::query("INSERT INTO session_labels (session_id, name, value) VALUES ($1, $2, $3)")
                    .bind(&*key.id).bind(name).bind(value).execute(&mut *tx).await?;
            }
            log::insert(tx, key, &events).await?;
            tenants::check_sessions(tx, &key.tenant).await?;
            Ok(Some(session))
        })).await
    }

    pub async fn find_session(&self, tenant: &Tenant, name: &str) -> Result<Option<StoredSession>> {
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

    pub async fn summary(&self, id: &SessionId) -> Result<Session> {
        let row = sqlx::query_scalar("SELECT summary FROM sessions WHERE id = $1").bind(&**id);
        decode(row.fetch_optional(self.db.reader()).await?.ok_or(Error::NoSession)?)
    }

    /// Newest first: ids sort by the time that they were minted.
    pub async fn list_sessions(
        &self,
        tenant: &Tenant,
        filter: &SessionFilter,
        limit: usize,
    ) -> Result<Vec<(SessionId, Session)>> {
        let mut sql = String::from("SELECT id, summary FROM sessions WHERE tenant = $1");
        let mut texts = vec![&**tenant];
        if let Some(before) = &filter.before {
            texts.push(before);
            sql += " AND id < $2";
        }
        for (name, value) in &filter.labels {
            texts.extend([name.as_str(), value]);
            let value = texts.len();
            sql += &format!(
                " AND id IN (SELECT session_id FROM session_labels WHERE name = ${} AND value = ${value})",
                value - 1
            );
        }
        if let Some(state) = filter.state {
            sql += &format!(" AND state = {}", i32::from(state));
        }
        sql += &format!(" ORDER BY id DESC LIMIT ${}", texts.len() + 1);
        let query = texts
            .into_iter()
            .fold(sqlx::query_as(AssertSqlSafe(sql)), |query, text| query.bind(text));
        let rows: Vec<(String, Vec<u8>)> =
            query.bind(limit as i64).fetch_all(self.db.reader()).await?;
        rows.into_iter().map(|(id, summary)| Ok((id.into(), decode(summary)?))).collect()
    }

    /// Removes the session's rows at once, which also fences its holder. Returns its sandbox and
    /// snapshots, which stay listed until someone has deleted them.
    pub async fn delete_session(&self, key: &SessionKey) -> Result<Vec<Removal>> {
        let session = key.clone();
        let removals = self.db.write(move |tx| Box::pin(async move {
            let row = sqlx::query_as("UPDATE sessions SET epoch = epoch + 1 WHERE id = $1 RETURNING node, sandbox_id, min_reader");
            let (node, sandbox_id, min_reader): (String, String, i64) = row.bind(&*session.id).fetch_optional(&mut *tx).await?.ok_or(Error::NoSession)?;
            // It may own things that this version would not know to remove.
            if min_reader > READER {
                return Err(Error::TooNew);
            }
            let mut left = Vec::from_iter(removals::discard_sandbox(tx, &session.tenant, &node, &sandbox_id).await?);
            left.extend(removals::discard_old_checkpoints(tx, &session, 0).await?);
            blobs::purge(tx, &session).await?;
            sqlx::query("DELETE FROM sessions WHERE id = $1").bind(&*session.id).execute(tx).await?;
            Ok(left)
        })).await?;
        self.bus.deleted(&key.id);
        Ok(removals)
    }
}
