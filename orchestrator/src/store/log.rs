//! Each session's event log.
//!
//! Only the replica with the lease appends, and only at the head that it expects. Events are never
//! changed. Reading fails on an event from a newer version rather than skipping it.

use std::ops::Range;
use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, Session, SessionCreated, SessionSandbox, SessionState};
use berth_machine::driver::Taken;
use berth_machine::{Spend, Time};
use futures::TryStreamExt;
use prost::Message;
use sqlx::{AnyConnection, AssertSqlSafe};

use super::database::with_timeout;
use super::{
    Bus, Database, Error, Lease, READER, Removal, Result, Retention, check_reader, checkpoints,
    cleanup, decode, inbox, sessions, turns, usage, webhooks,
};
use crate::ids::{SessionId, SessionKey};

/// A page stops after this many bytes, to stay under the 4 MiB that gRPC clients accept.
const PAGE_BYTES: i64 = 3 << 20;
/// The most rows in one INSERT. Each row count needs its own prepared statement, so this is small.
const EVENTS_PER_INSERT: usize = 8;
/// Keeps each statement of a replay short, however long the log is.
const EVENTS_PER_REPLAY_QUERY: i64 = 1_024;

/// What a driver writes in one transaction.
pub struct Commit {
    pub events: Arc<[Event]>,
    pub taken: Vec<Taken>,
    /// The model calls that `events` end.
    pub spends: Vec<Spend>,
    /// The session's summary after `events`.
    pub summary: Session,
    pub busy: bool,
    /// Whether to release the lease even though the session has work.
    pub hand_over: bool,
    pub retention: Retention,
}

/// The values that a busy session's indexed columns come from. See [`update_head`].
#[derive(Clone, Debug, PartialEq)]
pub(super) struct IndexedColumns {
    state: i32,
    sandbox: Option<SessionSandbox>,
    inbox_done: i64,
}

#[derive(Debug, PartialEq)]
pub struct Committed {
    /// Whether the lease was released, as it is when the session is idle and its inbox is empty.
    pub released: bool,
    pub has_commands: bool,
    /// The sandboxes and snapshots that these events left unused.
    pub removals: Vec<Removal>,
}

/// Which of a session's events to read.
#[derive(Default)]
pub struct EventFilter {
    pub sequences: Range<i64>,
    /// Field numbers in the event's `kind`. Empty means all.
    pub kinds: Vec<u32>,
    pub newest_first: bool,
}

#[derive(Clone)]
pub struct Log {
    pub(super) db: Database,
    pub(super) bus: Arc<Bus>,
}

impl Log {
    /// Atomically appends events and marks commands as taken. Fails with [`Error::Fenced`] if the
    /// lease is lost or the log's head has moved.
    pub async fn commit(&self, lease: &mut Lease, commit: Commit) -> Result<Committed> {
        lease.inbox_done = commit.taken.last().map_or(lease.inbox_done, |taken| taken.position);
        let head = commit.summary.last_sequence;
        let ends_turn =
            commit.events.iter().any(|event| matches!(event.kind, Some(Kind::TurnEnded(_))));
        let settled = ends_turn
            || !commit.taken.is_empty()
            || commit.summary.state() != SessionState::Running;
        let held = lease.clone();
        let state = commit.summary.state();
        let indexed = (commit.busy && !commit.hand_over).then(|| IndexedColumns {
            state: commit.summary.state,
            sandbox: commit.summary.sandbox.clone(),
            inbox_done: lease.inbox_done,
        });
        let same_indexes = indexed.is_some() && lease.indexed.take() == indexed;
        let write = self.db.write(move |tx| Box::pin(append(tx, held, commit, same_indexes)));
        let committed = write.await?;
        lease.indexed = indexed;
        lease.state = state;
        self.bus.committed(&lease.session.id, head, settled);
        if ends_turn {
            self.bus.turn_ended(&lease.session.tenant);
        }
        Ok(committed)
    }

    /// Returns up to `limit` events after a sequence number, and fewer if they are large.
    pub async fn events(&self, id: &SessionId, after: i64, limit: usize) -> Result<Vec<Event>> {
        let rows: Vec<(Vec<u8>, i64)> = sqlx::query_as(
            "SELECT body, (SELECT min_reader FROM sessions WHERE id = $1) FROM events
             WHERE session_id = $1 AND sequence > $2 AND sequence <= (
                 SELECT MAX(sequence) FROM (
                     SELECT sequence, SUM(size) OVER (ORDER BY sequence) AS total
                     FROM events WHERE session_id = $1 AND sequence > $2 AND sequence <= $3
                 ) AS page WHERE total <= $4 OR sequence - 1 = $2
             ) ORDER BY sequence",
        )
        .bind(&**id)
        .bind(after)
        .bind(after.saturating_add(limit as i64))
        .bind(PAGE_BYTES)
        .fetch_all(self.db.reader())
        .await?;
        rows.into_iter().map(decode_event).collect()
    }

    /// Returns up to `limit` events that match, and fewer if they are large.
    pub async fn search(
        &self,
        id: &SessionId,
        filter: &EventFilter,
        limit: usize,
    ) -> Result<Vec<Event>> {
        let order = if filter.newest_first { "DESC" } else { "ASC" };
        let of_kinds = match Vec::from_iter(filter.kinds.iter().map(u32::to_string)).join(", ") {
            none if none.is_empty() => none,
            kinds => format!("AND kind IN ({kinds})"),
        };
        // With `IN (…)` for the page, PostgreSQL may search again for each event of the session.
        let sql = format!(
            "SELECT (SELECT body FROM events WHERE session_id = $1 AND sequence = page.sequence),
                 (SELECT min_reader FROM sessions WHERE id = $1)
             FROM (
                 SELECT sequence, size, SUM(size) OVER (ORDER BY sequence {order}) AS total FROM (
                     SELECT sequence, size FROM events WHERE session_id = $1 AND sequence >= $2 AND sequence < $3 {of_kinds}
                     ORDER BY sequence {order} LIMIT $4
                 ) AS found
             ) AS page WHERE total <= $5 OR total = size ORDER BY page.sequence {order}"
        );
        let rows: Vec<(Vec<u8>, i64)> = sqlx::query_as(AssertSqlSafe(sql))
            .bind(&**id)
            .bind(filter.sequences.start)
            .bind(filter.sequences.end)
            .bind(limit as i64)
            .bind(PAGE_BYTES)
            .fetch_all(self.db.reader())
            .await?;
        rows.into_iter().map(decode_event).collect()
    }

    /// The first event of a session, which holds its config.
    pub async fn created(&self, id: &SessionId) -> Result<SessionCreated> {
        match self.events(id, 0, 1).await?.pop().and_then(|event| event.kind) {
            Some(Kind::SessionCreated(created)) => Ok(created),
            _ => Err(Error::NoSession),
        }
    }

    /// Passes every event after a sequence number to `apply`, in order.
    pub async fn replay(
        &self,
        id: &SessionId,
        mut after: i64,
        mut apply: impl FnMut(&Event) + Send,
    ) -> Result<()> {
        loop {
            let end = after.saturating_add(EVENTS_PER_REPLAY_QUERY);
            // Rows are streamed, so memory use is small and reading overlaps with applying.
            let mut rows = sqlx::query_as(
                "SELECT body, (SELECT min_reader FROM sessions WHERE id = $1) FROM events
                 WHERE session_id = $1 AND sequence > $2 AND sequence <= $3 ORDER BY sequence",
            )
            .bind(&**id)
            .bind(after)
            .bind(end)
            .fetch(&self.db.pool);
            while let Some(row) = with_timeout(rows.try_next()).await? {
                let event = decode_event(row)?;
                after = event.sequence;
                apply(&event);
            }
            if after < end {
                return Ok(());
            }
        }
    }
}

/// The transaction of [`Log::commit`].
async fn append(
    tx: &mut AnyConnection,
    lease: Lease,
    commit: Commit,
    same_indexes: bool,
) -> Result<Committed> {
    let mut committed = if same_indexes {
        update_head(tx, &lease, &commit).await?
    } else {
        update_session(tx, &lease, &commit).await?
    };
    let session = &lease.session;
    insert(tx, session, &commit.events).await?;
    for taken in &commit.taken {
        inbox::mark_taken(tx, &session.id, taken).await?;
    }
    for spend in &commit.spends {
        usage::add(tx, &session.id, &commit.summary.agent_id, spend).await?;
    }
    for event in commit.events.iter() {
        let Some(kind) = &event.kind else { continue };
        inbox::project(tx, &session.id, kind).await?;
        sessions::project(tx, session, kind).await?;
        let sandbox = cleanup::project(tx, &session.tenant, kind).await?;
        let snapshots =
            checkpoints::project(tx, session, event.sequence, kind, commit.retention).await?;
        committed.removals.extend(sandbox.into_iter().chain(snapshots));
        turns::project(tx, session, event.sequence, kind).await?;
    }
    let notifications = webhooks::of_commit(lease.state, &commit.events, &commit.summary);
    webhooks::notify(tx, &session.tenant, &notifications).await?;
    Ok(committed)
}

/// Decodes an event, given its body and its session's `min_reader`. Decoding drops unknown fields,
/// so an event from a newer version is refused rather than returned with parts missing.
fn decode_event((body, min_reader): (Vec<u8>, i64)) -> Result<Event> {
    check_reader(min_reader)?;
    let event: Event = decode(body)?;
    if event.kind.is_none() { Err(Error::TooNew) } else { Ok(event) }
}

/// Checks the lease and the head, and updates the session's whole row.
async fn update_session(
    tx: &mut AnyConnection,
    lease: &Lease,
    commit: &Commit,
) -> Result<Committed> {
    let Commit { events, summary, busy, hand_over, .. } = commit;
    let sandbox = summary.sandbox.clone().unwrap_or_default();
    let row = sqlx::query_as(
        "UPDATE sessions SET head = $4, summary = $5, state = $6, busy = $7, node = $8, sandbox_id = $9,
             sandbox_running = $10, active_at = $11, inbox_done = $12, min_reader = $14,
             owner = CASE WHEN $13 = 1 OR ($7 = 0 AND inbox_head = $12) THEN '' ELSE owner END
         WHERE id = $1 AND epoch = $2 AND head = $3 AND owner <> '' AND min_reader <= $14 RETURNING owner, inbox_head",
    )
    .bind(&*lease.session.id).bind(lease.epoch).bind(summary.last_sequence - events.len() as i64)
    .bind(summary.last_sequence).bind(summary.encode_to_vec()).bind(i64::from(summary.state)).bind(i64::from(*busy))
    .bind(sandbox.node).bind(sandbox.sandbox_id).bind(i64::from(sandbox.running))
    .bind(Time::from(summary.active_time.unwrap_or_default()).0).bind(lease.inbox_done).bind(i64::from(*hand_over)).bind(READER);
    let (owner, inbox_head): (String, i64) = row.fetch_optional(tx).await?.ok_or(Error::Fenced)?;
    Ok(Committed {
        released: owner.is_empty(),
        has_commands: inbox_head > lease.inbox_done,
        removals: Vec::new(),
    })
}

/// Like [`update_session`], for a commit that changes no indexed column, which avoids most of its writes.
/// `active_at` may fall behind, which is safe because a busy session is never parked or expired.
async fn update_head(tx: &mut AnyConnection, lease: &Lease, commit: &Commit) -> Result<Committed> {
    let Commit { events, summary, .. } = commit;
    let row = sqlx::query_scalar(
        "UPDATE sessions SET head = $4, summary = $5, min_reader = $6
         WHERE id = $1 AND epoch = $2 AND head = $3 AND owner <> '' AND min_reader <= $6 RETURNING inbox_head",
    )
    .bind(&*lease.session.id).bind(lease.epoch).bind(summary.last_sequence - events.len() as i64)
    .bind(summary.last_sequence).bind(summary.encode_to_vec()).bind(READER);
    let inbox_head: i64 = row.fetch_optional(tx).await?.ok_or(Error::Fenced)?;
    Ok(Committed {
        released: false,
        has_commands: inbox_head > lease.inbox_done,
        removals: Vec::new(),
    })
}

pub(super) async fn insert(
    tx: &mut AnyConnection,
    session: &SessionKey,
    events: &[Event],
) -> Result<()> {
    for batch in events.chunks(EVENTS_PER_INSERT) {
        let row =
            |n: usize| format!("($1, $2, ${}, ${}, ${}, ${}, ${})", n, n + 1, n + 2, n + 3, n + 4);
        let rows = Vec::from_iter((3..).step_by(5).take(batch.len()).map(row)).join(", ");
        let sql = format!(
            "INSERT INTO events (session_id, tenant, sequence, kind, time, size, body) VALUES {rows}"
        );
        let mut query = sqlx::query(AssertSqlSafe(sql)).bind(&*session.id).bind(&*session.tenant);
        for event in batch {
            let body = event.encode_to_vec();
            let time = Time::from(event.time.unwrap_or_default());
            query = query.bind(event.sequence).bind(kind_number(event, &body)).bind(time.0);
            query = query.bind(body.len() as i64).bind(body);
        }
        query.execute(&mut *tx).await?;
    }
    Ok(())
}

/// The field number of the event's case in the proto, by which the table is queried.
fn kind_number(event: &Event, body: &[u8]) -> i64 {
    // Fields are encoded in order, and only these two come before the case.
    let Event { sequence, time, .. } = *event;
    let header = Event { sequence, time, ..Default::default() }.encoded_len();
    match (&event.kind, prost::encoding::decode_key(&mut &body[header..])) {
        (Some(_), Ok((number, _))) => number.into(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use berth_api::v1::SandboxReleased;
    use berth_machine::State;

    use super::*;

    #[test]
    fn the_kind_column_has_the_case_of_an_event_that_the_machine_made() {
        let mut events = Vec::new();
        let released = Kind::SandboxReleased(SandboxReleased::default());
        State::new("s").record(vec![released], Time(1), &mut events);
        assert_eq!(kind_number(&events[0], &events[0].encode_to_vec()), 27);
    }
}
