//! Finds the sessions that the sweeper should park, checkpoint, expire or move.
//!
//! Each query uses an index of only the matching sessions, so its cost does not grow with the
//! number of stored sessions.

use berth_machine::Time;

use super::{Database, READER, Result};
use crate::ids::SessionKey;

#[derive(Clone, Debug)]
pub enum Sweep {
    /// Idle sessions whose sandbox is running, on one node or on any.
    Park { idle_since: Time, node: Option<String> },
    /// Sessions whose failed checkpoint is due to be retried.
    Save { now: Time },
    /// Open sessions that have been idle since then.
    Expire { idle_since: Time },
    /// Sessions whose sandbox is on the node.
    Move { node: String },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub session: SessionKey,
    pub node: String,
    active_at: i64,
}

#[derive(Clone)]
pub struct Sweeps {
    pub(super) db: Database,
}

impl Sweeps {
    /// Returns the next batch, longest idle first. The result may be stale, so each session checks
    /// the condition again when it gets the command.
    pub async fn candidates(
        &self,
        sweep: &Sweep,
        after: Option<&Candidate>,
        limit: usize,
    ) -> Result<Vec<Candidate>> {
        let (condition, node, idle_since) = match sweep {
            Sweep::Park { idle_since, node } => (
                "sandbox_running = 1 AND busy = 0 AND save_retry_at = 0 AND $1 IN ('', node)",
                node.as_deref().unwrap_or_default(),
                *idle_since,
            ),
            Sweep::Save { now } => {
                ("save_retry_at > 0 AND save_retry_at <= $2 AND busy = 0 AND $1 = ''", "", *now)
            }
            Sweep::Expire { idle_since } => {
                ("state = 1 AND busy = 0 AND save_retry_at = 0 AND $1 = ''", "", *idle_since)
            }
            Sweep::Move { node } => ("node = $1", node.as_str(), Time(i64::MAX)),
        };
        let sql = format!(
            "SELECT id, tenant, name, node, active_at FROM sessions
             WHERE {condition} AND active_at <= $2 AND (active_at, id) > ($3, $4) AND inbox_head = inbox_done AND min_reader <= $5
             ORDER BY active_at, id LIMIT $6"
        );
        let (after_time, after_id) =
            after.map_or((i64::MIN, ""), |last| (last.active_at, &last.session.id));
        let rows: Vec<(String, String, String, String, i64)> =
            sqlx::query_as(sqlx::AssertSqlSafe(sql))
                .bind(node)
                .bind(idle_since.0)
                .bind(after_time)
                .bind(after_id)
                .bind(READER)
                .bind(limit as i64)
                .fetch_all(self.db.reader())
                .await?;
        let candidate =
            |(id, tenant, name, node, active_at): (String, String, String, _, _)| Candidate {
                session: SessionKey { id: id.into(), tenant: tenant.into(), name: name.into() },
                node,
                active_at,
            };
        Ok(rows.into_iter().map(candidate).collect())
    }
}
