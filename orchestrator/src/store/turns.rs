//! An index of finished turns, by session and by tenant.
//!
//! A tenant's turns have positions in commit order, so a reader that follows them misses none.

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, TurnResult};
use sqlx::AnyConnection;

use super::{DELETED, Database, Result, decode};
use crate::ids::{SessionId, SessionKey, Tenant};

const PAGE: i64 = 32;

#[derive(Debug, PartialEq)]
pub struct EndedTurn {
    pub position: i64,
    pub session_name: String,
    pub result: TurnResult,
}

#[derive(Clone)]
pub struct Turns {
    pub(super) db: Database,
}

impl Turns {
    /// Returns `None` until the turn has ended.
    pub async fn result(&self, id: &SessionId, turn: i32) -> Result<Option<TurnResult>> {
        let body = sqlx::query_scalar(
            "SELECT body FROM turns JOIN events ON events.session_id = turns.session_id AND sequence = end_sequence
             WHERE turns.session_id = $1 AND turn = $2",
        );
        body.bind(&**id)
            .bind(i64::from(turn))
            .fetch_optional(self.db.reader())
            .await?
            .map(result_of)
            .transpose()
    }

    /// Returns the next page of the tenant's turns after a position.
    pub async fn ended(&self, tenant: &Tenant, after: i64) -> Result<Vec<EndedTurn>> {
        let rows: Vec<(i64, String, Vec<u8>)> = sqlx::query_as(
            "SELECT position, name, body FROM turns JOIN sessions ON sessions.id = turns.session_id
             JOIN events ON events.session_id = turns.session_id AND sequence = end_sequence
             WHERE turns.tenant = $1 AND sessions.min_reader <> $4 AND position > $2 ORDER BY position LIMIT $3",
        )
        .bind(&**tenant)
        .bind(after)
        .bind(PAGE)
        .bind(DELETED)
        .fetch_all(self.db.reader())
        .await?;
        rows.into_iter()
            .map(|(position, session_name, body)| {
                Ok(EndedTurn { position, session_name, result: result_of(body)? })
            })
            .collect()
    }

    pub async fn last_position(&self, tenant: &Tenant) -> Result<i64> {
        let position = sqlx::query_scalar("SELECT last_turn_position FROM tenants WHERE name = $1")
            .bind(&**tenant);
        Ok(position.fetch_optional(self.db.reader()).await?.unwrap_or(0))
    }
}

/// Indexes the event if it ends a turn. Taking a position locks the tenant's row until the commit.
pub(super) async fn project(
    tx: &mut AnyConnection,
    session: &SessionKey,
    sequence: i64,
    kind: &Kind,
) -> Result<()> {
    let Kind::TurnEnded(result) = kind else { return Ok(()) };
    let position: i64 = sqlx::query_scalar(
        "INSERT INTO tenants (name, last_turn_position) VALUES ($1, 1)
         ON CONFLICT (name) DO UPDATE SET last_turn_position = tenants.last_turn_position + 1 RETURNING last_turn_position",
    )
    .bind(&*session.tenant).fetch_one(&mut *tx).await?;
    sqlx::query("INSERT INTO turns (session_id, turn, tenant, position, end_sequence) VALUES ($1, $2, $3, $4, $5)")
        .bind(&*session.id).bind(i64::from(result.turn)).bind(&*session.tenant).bind(position).bind(sequence)
        .execute(tx).await?;
    Ok(())
}

fn result_of(body: Vec<u8>) -> Result<TurnResult> {
    match decode::<Event>(body)?.kind {
        Some(Kind::TurnEnded(result)) => Ok(result),
        _ => Err(super::Error::TooNew),
    }
}
