//! Reads sessions for clients, to whom one with an unread message is already running.
//!
//! A list is in order of id, since ids sort by their creation time. SQL narrows it with the indexes,
//! and [`SessionFilter::matches`] applies what only the summary knows.

use std::collections::BTreeMap;
use std::ops::Range;

use berth_api::v1::{Session, SessionState};
use berth_machine::Time;
use sqlx::AssertSqlSafe;

use super::Sessions;
use crate::ids::{SessionId, Tenant};
use crate::store::{DELETED, Error, Result, decode};

/// Whether an idle session has a message that no driver has taken yet.
const IS_STARTING: &str = "(state = 1 AND inbox_head > inbox_done
    AND EXISTS (SELECT 1 FROM inbox WHERE inbox.session_id = id AND message_state = 1))";
/// More than the time in a session's id can differ from its `create_time`.
const ID_SLACK_MILLIS: i64 = 60_000;
/// The rows that are read at once, after a first batch has not filled the page.
const SCAN_BATCH: usize = 1_000;

#[derive(Default)]
pub struct SessionFilter {
    pub labels: BTreeMap<String, String>,
    /// Empty for any.
    pub states: Vec<SessionState>,
    /// Applies only to running sessions.
    pub waits_for_model: Option<bool>,
    pub agent_id: Option<String>,
    pub agent_version: Option<i32>,
    pub memory_store_id: Option<String>,
    pub schedule_id: Option<String>,
    /// In microseconds.
    pub created: Option<Range<i64>>,
    /// Only this session's sub-agents. With `None`, only sessions that are not sub-agents.
    pub parent: Option<SessionId>,
    /// Also the sub-agents of those.
    pub all_depths: bool,
    pub oldest_first: bool,
    /// Only sessions that come after this one, in that order.
    pub after: Option<SessionId>,
}

impl Sessions {
    pub async fn status(&self, id: &SessionId) -> Result<Session> {
        let sql = format!("SELECT {} FROM sessions WHERE id = $1 AND min_reader <> $2", columns());
        let row = sqlx::query_as(AssertSqlSafe(sql)).bind(&**id).bind(DELETED);
        let row = row.fetch_optional(self.db.reader()).await?;
        Ok(from_row(row.ok_or(Error::NoSession)?)?.1)
    }

    pub async fn list(
        &self,
        tenant: &Tenant,
        filter: &SessionFilter,
        limit: usize,
    ) -> Result<Vec<(SessionId, Session)>> {
        let mut found = Vec::new();
        let mut after = filter.after.clone();
        let mut batch = limit;
        loop {
            let (sql, texts) = filter.query(tenant, after.as_ref(), batch);
            let query = sqlx::query_as(AssertSqlSafe(sql));
            let query = texts.into_iter().fold(query, |query, text| query.bind(text));
            let rows = query.fetch_all(self.db.reader()).await?;
            let is_last = rows.len() < batch;
            for row in rows {
                let (id, session) = from_row(row)?;
                after = Some(id.clone());
                if filter.matches(&session) {
                    found.push((id, session));
                }
            }
            if is_last || found.len() >= limit {
                found.truncate(limit);
                return Ok(found);
            }
            batch = SCAN_BATCH;
        }
    }
}

impl SessionFilter {
    fn matches(&self, session: &Session) -> bool {
        let created = Time::from(session.create_time.unwrap_or_default()).0;
        let waits = session.model_wait.is_some();
        let mounts = |id: &String| session.memory_stores.iter().any(|it| it.memory_store_id == *id);
        (self.states.is_empty() || self.states.contains(&session.state()))
            && (session.state() != SessionState::Running
                || self.waits_for_model.is_none_or(|wanted| wanted == waits))
            && self.agent_id.as_ref().is_none_or(|id| *id == session.agent_id)
            && self.agent_version.is_none_or(|version| version == session.agent_version)
            && self.memory_store_id.as_ref().is_none_or(mounts)
            && self.created.as_ref().is_none_or(|range| range.contains(&created))
    }

    /// The SQL and its parameters.
    fn query(
        &self,
        tenant: &str,
        after: Option<&SessionId>,
        limit: usize,
    ) -> (String, Vec<String>) {
        let mut texts = vec![tenant.to_owned(), self.parent.as_deref().unwrap_or_default().into()];
        let mut bind = |text: &str| {
            texts.push(text.into());
            format!("${}", texts.len())
        };
        let mut labels = self.labels.iter();
        // Few sessions are active or share a parent, so those indexes are more selective than a
        // label's.
        let is_narrow = self.parent.is_some() || self.is_only_active();
        let indexed_label = if is_narrow { None } else { labels.next() };
        let (mut sql, order) = match indexed_label {
            None => ("sessions WHERE tenant = $1".to_owned(), "id"),
            Some((name, value)) => {
                let sql = format!(
                    "session_labels AS label CROSS JOIN sessions
                     WHERE label.tenant = $1 AND label.name = {} AND label.value = {} AND id = label.session_id",
                    bind(name),
                    bind(value)
                );
                (sql, "label.session_id")
            }
        };
        sql += if self.all_depths {
            " AND parent_id IN (WITH RECURSIVE below (id) AS (
                 SELECT id FROM sessions WHERE id = $2
                 UNION SELECT s.id FROM below JOIN sessions s ON s.tenant = $1 AND s.parent_id = below.id
             ) SELECT id FROM below)"
        } else {
            " AND parent_id = $2"
        };
        let (beyond, direction) = if self.oldest_first { (">", "ASC") } else { ("<", "DESC") };
        if let Some(after) = after {
            sql += &format!(" AND {order} {beyond} {}", bind(after));
        }
        if let Some(range) = &self.created {
            let start = bind(&id_prefix(range.start / 1_000 - ID_SLACK_MILLIS));
            let end = bind(&id_prefix(range.end / 1_000 + ID_SLACK_MILLIS));
            sql += &format!(" AND {order} >= {start} AND {order} < {end}");
        }
        if let Some(agent_id) = &self.agent_id {
            sql += &format!(" AND agent_id IN ({}, '')", bind(agent_id));
        }
        if let Some(schedule_id) = &self.schedule_id {
            sql += &format!(" AND schedule_id = {} AND schedule_id <> ''", bind(schedule_id));
        }
        for (name, value) in labels {
            sql += &format!(
                " AND EXISTS (SELECT 1 FROM session_labels WHERE session_id = id AND name = {} AND value = {})",
                bind(name),
                bind(value)
            );
        }
        sql += &self.state_condition();
        (
            format!("SELECT {} FROM {sql} ORDER BY {order} {direction} LIMIT {limit}", columns()),
            texts,
        )
    }

    fn is_only_active(&self) -> bool {
        let is_active = |state| matches!(state, &SessionState::Running | &SessionState::Waiting);
        !self.states.is_empty() && self.states.iter().all(is_active)
    }

    fn state_condition(&self) -> String {
        if self.states.is_empty() {
            return String::new();
        }
        let numbers = self.states.iter().map(|state| i32::from(*state).to_string());
        let is_listed = format!("state IN ({})", Vec::from_iter(numbers).join(", "));
        let has = |state| self.states.contains(&state);
        if !has(SessionState::Running) || has(SessionState::Idle) {
            format!(" AND {is_listed}")
        } else if self.is_only_active() && self.parent.is_none() {
            // Each half has an index of its own, so no idle session is read.
            format!(
                " AND id IN (SELECT id FROM sessions WHERE tenant = $1 AND parent_id = $2 AND {is_listed}
                     UNION SELECT id FROM sessions WHERE tenant = $1 AND (busy = 1 OR inbox_head > inbox_done) AND {IS_STARTING})"
            )
        } else {
            format!(" AND ({is_listed} OR {IS_STARTING})")
        }
    }
}

fn columns() -> String {
    format!("id, summary, CAST(CASE WHEN {IS_STARTING} THEN 1 ELSE 0 END AS BIGINT)")
}

fn from_row((id, summary, is_starting): (String, Vec<u8>, i64)) -> Result<(SessionId, Session)> {
    let mut session: Session = decode(summary)?;
    if is_starting == 1 {
        session.set_state(SessionState::Running);
    }
    Ok((id.into(), session))
}

/// An id is a version 7 UUID, which starts with its time in milliseconds.
fn id_prefix(millis: i64) -> String {
    format!("{:012x}", millis.clamp(0, (1 << 48) - 1))
}
