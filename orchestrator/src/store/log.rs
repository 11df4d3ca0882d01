//! The event log: appended to by the lease holder, read by anyone, never rewritten.

use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, Session, SessionCreated, SessionSandbox, SessionState};
use berth_machine::{Rejection, Time};
use futures::TryStreamExt;
use prost::Message;
use sqlx::{AnyConnection, AssertSqlSafe};

use super::database::in_time;
use super::{
    Bus, Database, Error, Lease, READER, Removal, Result, Retention, check_reader, checkpoints,
    decode, inbox, removals, turns,
};
use crate::ids::{SessionId, SessionKey};

/// A page stops after this many bytes, to stay under the 4 MiB that gRPC clients accept.
const PAGE_BYTES: i64 = 3 << 20;
/// Each count is a prepared statement of its own, so there are few.
const EVENTS_AT_ONCE: usize = 8;
/// Keeps each statement of a replay short, however long the log is.
const EVENTS_A_REPLAY_QUERY: i64 = 1_024;

pub struct Commit {
    pub events: Arc<[Event]>,
    pub taken: Vec<Taken>,
    /// The session after `events`.
    pub summary: Session,
    pub busy: bool,
    /// Give the lease up even though the session has work.
    pub hand_over: bool,
    pub retention: Retention,
}

/// A command that was read from the inbox.
pub struct Taken {
    pub position: i64,
    /// The head of the log and the running turn when it was read.
    pub head: i64,
    pub turn: i32,
    pub rejection: Option<Rejection>,
}

/// What a busy session is indexed by.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Standing {
    state: i32,
    sandbox: Option<SessionSandbox>,
    inbox_done: i64,
}

#[derive(Debug, PartialEq)]
pub struct Committed {
    /// Whether the lease was given up: an idle session with an empty inbox holds none.
    pub released: bool,
    pub has_commands: bool,
    /// The sandboxes and snapshots that the events let go of.
    pub removals: Vec<Removal>,
}

#[derive(Clone)]
pub struct Log {
    pub(super) db: Database,
    pub(super) bus: Arc<Bus>,
}

impl Log {
    /// Appends events and marks commands as taken, all or nothing, if the lease is still good.
    pub async fn commit(&self, lease: &mut Lease, commit: Commit) -> Result<Committed> {
        lease.inbox_done = commit.taken.last().map_or(lease.inbox_done, |taken| taken.position);
        let head = commit.summary.last_sequence;
        let ends_turn =
            commit.events.iter().any(|event| matches!(event.kind, Some(Kind::TurnEnded(_))));
        let settled = ends_turn
            || !commit.taken.is_empty()
            || commit.summary.state() != SessionState::Running;
        let held = lease.clone();
        let standing = (commit.busy && !commit.hand_over).then(|| Standing {
            state: commit.summary.state,
            sandbox: commit.summary.sandbox.clone(),
            inbox_done: lease.inbox_done,
        });
        let is_unmoved = standing.is_some() && lease.standing.take() == standing;
        let committed = self
            .db
            .write(move |tx| {
                Box::pin(async move {
                    let mut committed = match is_unmoved {
                        true => advance(tx, &held, &commit).await?,
                        false => fence(tx, &held, &commit).await?,
                    };
                    insert(tx, &held.session, &commit.events).await?;
                    for taken in &commit.taken {
                        inbox::mark_taken(tx, &held.session.id, taken).await?;
                    }
                    for (sequence, kind) in commit
                        .events
                        .iter()
                        .filter_map(|event| Some((event.sequence, event.kind.as_ref()?)))
                    {
                        inbox::project(tx, &held.session.id, kind).await?;
                        let (session, gone) = (&held.session, &mut committed.removals);
                        gone.extend(removals::project(tx, &session.tenant, kind).await?);
                        gone.extend(
                            checkpoints::project(tx, session, sequence, kind, commit.retention)
                                .await?,
                        );
                        turns::project(tx, &held.session, sequence, kind).await?;
                    }
                    Ok(committed)
                })
            })
            .await?;
        lease.standing = standing;
        self.bus.committed(&lease.session.id, head, settled);
        if ends_turn {
            self.bus.turn_ended(&lease.session.tenant);
        }
        Ok(committed)
    }

    /// The events after a sequence: at most `limit`, and fewer if they are large.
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
        rows.into_iter().map(read).collect()
    }

    /// The first event of a session, which holds its config.
    pub async fn created(&self, id: &SessionId) -> Result<SessionCreated> {
        match self.events(id, 0, 1).await?.pop().and_then(|event| event.kind) {
            Some(Kind::SessionCreated(created)) => Ok(created),
            _ => Err(Error::NoSession),
        }
    }

    /// Passes every event after a sequence to `apply`.
    pub async fn replay(
        &self,
        id: &SessionId,
        mut after: i64,
        mut apply: impl FnMut(&Event) + Send,
    ) -> Result<()> {
        loop {
            let end = after.saturating_add(EVENTS_A_REPLAY_QUERY);
            // Streamed, so memory needs no bound in bytes, and reading overlaps with applying.
            let mut rows = sqlx::query_as(
                "SELECT body, (SELECT min_reader FROM sessions WHERE id = $1) FROM events
                 WHERE session_id = $1 AND sequence > $2 AND sequence <= $3 ORDER BY sequence",
            )
            .bind(&**id)
            .bind(after)
            .bind(end)
            .fetch(&self.db.pool);
            while let Some(row) = in_time(rows.try_next()).await? {
                let event = read(row)?;
                after = event.sequence;
                apply(&event);
            }
            if after < end {
                return Ok(());
            }
        }
    }
}

/// Takes an event's body and its session's `min_reader`. Decoding drops what this version does not
/// know, so such an event is refused rather than passed on with parts missing.
fn read((body, min_reader): (Vec<u8>, i64)) -> Result<Event> {
    check_reader(min_reader)?;
    let event: Event = decode(body)?;
    if event.kind.is_none() { Err(Error::TooNew) } else { Ok(event) }
}

async fn fence(tx: &mut AnyConnection, lease: &Lease, commit: &Commit) -> Result<Committed> {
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

/// [`fence`] for a step that changes no index, which spares most of a commit's writes. `active_at`
/// may lag, since nothing is parked or expired while it is busy.
async fn advance(tx: &mut AnyConnection, lease: &Lease, commit: &Commit) -> Result<Committed> {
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
    for batch in events.chunks(EVENTS_AT_ONCE) {
        let row =
            |n: usize| format!("($1, $2, ${}, ${}, ${}, ${}, ${})", n, n + 1, n + 2, n + 3, n + 4);
        let rows = Vec::from_iter((3..).step_by(5).take(batch.len()).map(row)).join(", ");
        let sql = format!(
            "INSERT INTO events (session_id, tenant, sequence, kind, time, size, body) VALUES {rows}"
        );
        let mut query = sqlx::query(AssertSqlSafe(sql)).bind(&*session.id).bind(&*session.tenant);
        for event in batch {
            let (body, time) = (event.encode_to_vec(), Time::from(event.time.unwrap_or_default()));
            query = query.bind(event.sequence).bind(kind_number(event, &body)).bind(time.0);
            query = query.bind(body.len() as i64).bind(body);
        }
        query.execute(&mut *tx).await?;
    }
    Ok(())
}

/// The field number of the event's case in the proto, for people who query the table.
fn kind_number(event: &Event, body: &[u8]) -> i64 {
    let header = Event { kind: None, ..*event }.encoded_len();
    let key = prost::encoding::decode_key(&mut &body[header..]);
    key.map_or(0, |(number, _)| number.into())
}
