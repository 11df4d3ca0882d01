//! A session's inbox: the commands that wait for its driver, and what became of each.
//!
//! Any replica may add a command. Commands are read in the order in which they were stored, and one
//! that is sent again under the same request id is stored only once. The inbox is bounded.

use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{DropReason, MessageReceived, MessageState, SessionState};
use berth_machine::driver::Taken;
use berth_machine::{Command, Rejection};
use sqlx::AnyConnection;

use super::{Bus, Database, Error, Lease, READER, Result, check_reader, tenants};
use crate::ids::{SessionId, SessionKey};

const MAX_PENDING_MESSAGES: i64 = 100;
const MAX_UNREAD_COMMANDS: i64 = 1_000;
const READ_BATCH: i64 = 32;

const MESSAGE: &str = "message";
const CLOSE: &str = "close";

/// Identifies one command in one session's inbox.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub session: SessionKey,
    kind: &'static str,
    pub request_id: String,
    /// Stored with the command, to tell a retry from a different request with the same id. May be
    /// empty.
    pub fingerprint: String,
}

/// What has happened to a stored command so far.
#[derive(Debug, PartialEq)]
pub struct Receipt {
    /// The head of the log when the driver took the command. `None` until then.
    pub taken_at: Option<i64>,
    pub rejection: Option<Rejection>,
    pub message_state: MessageState,
    /// The turn that a message was delivered in, or that was running for any other command.
    pub turn: i32,
    /// The fingerprint of the first ticket that had this request id.
    pub fingerprint: String,
}

impl Ticket {
    /// Each kind of command has its own request ids.
    pub fn new(session: &SessionKey, request_id: String, command: &Command) -> Self {
        let kind = match command {
            Command::Send(_) => MESSAGE,
            Command::Archive(_) | Command::Expire(_) => CLOSE,
            Command::Interrupt(_) => "interrupt",
            _ => "other",
        };
        Self { session: session.clone(), kind, request_id, fingerprint: String::new() }
    }

    pub fn of_message(session: &SessionKey, request_id: String) -> Self {
        Self { session: session.clone(), kind: MESSAGE, request_id, fingerprint: String::new() }
    }
}

#[derive(Clone)]
pub struct Inbox {
    pub(super) db: Database,
    pub(super) bus: Arc<Bus>,
}

impl Inbox {
    /// Stores a command, unless one with the same ticket is already stored.
    pub async fn enqueue(&self, ticket: &Ticket, command: &Command) -> Result<()> {
        let mut bytes = Vec::new();
        command.encode(&mut bytes);
        let Ticket { session, kind, request_id, fingerprint } = ticket.clone();
        let is_leased = self.db.write(move |tx| Box::pin(async move {
            // The no-op update locks the session's row, which orders this with the driver's
            // commits.
            let row = sqlx::query_as("UPDATE sessions SET inbox_head = inbox_head WHERE id = $1 RETURNING inbox_head, inbox_done, state, owner, min_reader");
            let (head, done, session_state, owner, min_reader): (i64, i64, i64, String, i64) =
                row.bind(&*session.id).fetch_optional(&mut *tx).await?.ok_or(Error::NoSession)?;
            check_reader(min_reader)?;
            let state = if kind == MESSAGE { MessageState::Pending } else { MessageState::Unspecified };
            let inserted = sqlx::query(
                "INSERT INTO inbox (session_id, kind, request_id, position, command, message_state, fingerprint)
                 VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING",
            )
            .bind(&*session.id).bind(kind).bind(request_id).bind(head + 1).bind(bytes).bind(state as i64).bind(fingerprint)
            .execute(&mut *tx).await?;
            if inserted.rows_affected() == 0 {
                return Ok(false);
            }
            if head - done >= MAX_UNREAD_COMMANDS {
                return Err(Error::InboxFull(MAX_UNREAD_COMMANDS));
            }
            sqlx::query("UPDATE sessions SET inbox_head = inbox_head + 1 WHERE id = $1").bind(&*session.id).execute(&mut *tx).await?;
            if min_reader < READER {
                // A claim raises `min_reader`, so any replica with the lease is an older version,
                // which could misread the command. Revoke the lease so that a newer replica takes
                // over.
                sqlx::query("UPDATE sessions SET min_reader = $2, owner = '', epoch = epoch + 1 WHERE id = $1")
                    .bind(&*session.id).bind(READER).execute(&mut *tx).await?;
            }
            if kind == MESSAGE {
                check_message(tx, &session, SessionState::try_from(session_state as i32).unwrap_or_default(), done).await?;
            }
            Ok(!owner.is_empty())
        })).await?;
        if is_leased {
            self.bus.enqueued(&ticket.session.id);
        }
        Ok(())
    }

    /// Returns the next batch of commands that the driver has not taken, with their positions. If
    /// there are none, it fails with [`Error::Fenced`] when the lease is lost.
    pub async fn unread(&self, lease: &Lease) -> Result<Vec<(i64, Command)>> {
        let rows: Vec<(i64, Vec<u8>)> =
            sqlx::query_as("SELECT position, command FROM inbox WHERE session_id = $1 AND position > $2 ORDER BY position LIMIT $3")
                .bind(&*lease.session.id).bind(lease.inbox_done).bind(READ_BATCH).fetch_all(self.db.reader()).await?;
        if rows.is_empty() {
            let held = sqlx::query("SELECT 1 FROM sessions WHERE id = $1 AND epoch = $2")
                .bind(&*lease.session.id)
                .bind(lease.epoch);
            held.fetch_optional(self.db.reader()).await?.ok_or(Error::Fenced)?;
        }
        rows.into_iter().map(|(position, bytes)| Ok((position, decode(bytes)?))).collect()
    }

    /// Returns `None` if there is no such command, or the session was deleted.
    pub async fn receipt(&self, ticket: &Ticket) -> Result<Option<Receipt>> {
        let row: Option<(i64, i64, i64, i64, String)> = sqlx::query_as(
            "SELECT taken_at, rejection, message_state, turn, fingerprint FROM inbox WHERE session_id = $1 AND kind = $2 AND request_id = $3",
        )
        .bind(&*ticket.session.id).bind(ticket.kind).bind(&ticket.request_id).fetch_optional(self.db.reader()).await?;
        Ok(row.map(|(taken_at, rejection, state, turn, fingerprint)| Receipt {
            taken_at: Some(taken_at).filter(|head| *head > 0),
            rejection: Rejection::try_from(rejection as i32).ok(),
            message_state: MessageState::try_from(state as i32).unwrap_or_default(),
            turn: turn as i32,
            fingerprint,
        }))
    }

    /// Lists the messages that the model has not seen yet, with their positions.
    pub async fn pending_messages(
        &self,
        id: &SessionId,
        after: i64,
        limit: usize,
    ) -> Result<Vec<(i64, MessageReceived)>> {
        let rows: Vec<(i64, Vec<u8>)> = sqlx::query_as(
            "SELECT position, command FROM inbox WHERE session_id = $1 AND message_state = 1 AND position > $2 ORDER BY position LIMIT $3",
        )
        .bind(&**id).bind(after).bind(limit as i64).fetch_all(self.db.reader()).await?;
        let mut messages = Vec::new();
        for (position, bytes) in rows {
            if let Command::Send(send) = decode(bytes)? {
                messages.push((position, *send.message));
            }
        }
        Ok(messages)
    }
}

/// Refuses a message that the session could not accept. Once acknowledged, it must not be refused.
async fn check_message(
    tx: &mut AnyConnection,
    session: &SessionKey,
    state: SessionState,
    done: i64,
) -> Result<()> {
    if matches!(state, SessionState::Archived | SessionState::Expired) {
        return Err(Error::Closed);
    }
    let (pending, closing): (i64, i64) = sqlx::query_as(
        "SELECT (SELECT COUNT(*) FROM inbox WHERE session_id = $1 AND message_state = 1),
                (SELECT COUNT(*) FROM inbox WHERE session_id = $1 AND position > $2 AND kind = $3)",
    )
    .bind(&*session.id)
    .bind(done)
    .bind(CLOSE)
    .fetch_one(&mut *tx)
    .await?;
    if closing > 0 {
        return Err(Error::Closing);
    }
    if pending > MAX_PENDING_MESSAGES {
        return Err(Error::InboxFull(MAX_PENDING_MESSAGES));
    }
    if state == SessionState::Idle && pending == 1 {
        tenants::check_running(tx, &session.tenant).await?;
    }
    Ok(())
}

pub(super) async fn mark_taken(
    tx: &mut AnyConnection,
    id: &SessionId,
    taken: &Taken,
) -> Result<()> {
    sqlx::query(
        "UPDATE inbox SET taken_at = $3, rejection = $4, turn = CASE WHEN message_state = 0 THEN $5 ELSE 0 END,
             message_state = CASE WHEN $4 = 0 THEN message_state ELSE 0 END
         WHERE session_id = $1 AND position = $2",
    )
    .bind(&**id).bind(taken.position).bind(taken.head).bind(taken.rejection.map_or(0, |rejection| rejection as i64)).bind(i64::from(taken.turn))
    .execute(tx).await?;
    Ok(())
}

/// Records that a message was delivered or dropped. Its text is in the log by then, so the inbox's
/// copy is cleared.
pub(super) async fn project(tx: &mut AnyConnection, id: &SessionId, kind: &Kind) -> Result<()> {
    let (request_id, state, turn) = match kind {
        Kind::TurnStarted(started) => (&started.request_id, MessageState::Delivered, started.turn),
        Kind::MessageSteered(steered) => {
            (&steered.request_id, MessageState::Delivered, steered.turn)
        }
        Kind::MessageDropped(dropped) => match dropped.reason() {
            DropReason::PolicyViolation => (&dropped.request_id, MessageState::PolicyViolation, 0),
            DropReason::MissedTurn => (&dropped.request_id, MessageState::MissedTurn, 0),
            DropReason::Withdrawn | DropReason::Unspecified => {
                (&dropped.request_id, MessageState::Withdrawn, 0)
            }
        },
        _ => return Ok(()),
    };
    sqlx::query("UPDATE inbox SET message_state = $4, turn = $5, command = $6 WHERE session_id = $1 AND kind = $2 AND request_id = $3")
        .bind(&**id).bind(MESSAGE).bind(request_id).bind(state as i64).bind(i64::from(turn)).bind(Vec::<u8>::new())
        .execute(tx).await?;
    Ok(())
}

fn decode(bytes: Vec<u8>) -> Result<Command> {
    super::decode::<berth_machine::StoredCommand>(bytes)?.command.ok_or(Error::TooNew)
}
