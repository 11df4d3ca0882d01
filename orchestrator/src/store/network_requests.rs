//! The record of a session's requests to hosts that have secrets, and of those that were refused.

use berth_api::v1::NetworkRequest;
use prost::Message;

use super::{Database, Result, decode, sessions};
use crate::ids::SessionId;

pub const MAX_NETWORK_REQUESTS: i64 = 1_000_000;

pub struct RequestRecord {
    pub request_id: String,
    pub request: NetworkRequest,
    /// Otherwise it is not stored over an earlier record, since the two may arrive in any order.
    pub has_ended: bool,
}

#[derive(Clone)]
pub struct NetworkRequests {
    pub(super) db: Database,
}

impl NetworkRequests {
    /// Stores each record under its request's id. Returns whether the session is at its limit, from
    /// which on it keeps no further refusal.
    pub async fn save(&self, session: &SessionId, records: Vec<RequestRecord>) -> Result<bool> {
        let session = session.clone();
        self.db.write(move |tx| Box::pin(async move {
            sessions::lock(tx, &session).await?;
            let last = sqlx::query_scalar("SELECT COALESCE(MAX(position), 0) FROM network_requests WHERE session_id = $1");
            let mut last: i64 = last.bind(&*session).fetch_one(&mut *tx).await?;
            for RequestRecord { request_id, request, has_ended } in records {
                if last >= MAX_NETWORK_REQUESTS && request.secret_names.is_empty() {
                    continue;
                }
                let position: i64 = sqlx::query_scalar(
                    "INSERT INTO network_requests (session_id, position, request_id, body) VALUES ($1, $2, $3, $4)
                     ON CONFLICT (session_id, request_id)
                     DO UPDATE SET body = CASE WHEN $5 = 1 THEN $4 ELSE network_requests.body END RETURNING position",
                )
                .bind(&*session).bind(last + 1).bind(request_id).bind(request.encode_to_vec()).bind(i64::from(has_ended))
                .fetch_one(&mut *tx).await?;
                last = last.max(position);
            }
            Ok(last >= MAX_NETWORK_REQUESTS)
        })).await
    }

    /// Up to `limit` requests after a position, each with its own.
    pub async fn list(
        &self,
        session: &SessionId,
        after: i64,
        limit: usize,
    ) -> Result<Vec<(i64, NetworkRequest)>> {
        let rows: Vec<(i64, Vec<u8>)> = sqlx::query_as(
            "SELECT position, body FROM network_requests WHERE session_id = $1 AND position > $2 ORDER BY position LIMIT $3",
        )
        .bind(&**session).bind(after).bind(limit as i64).fetch_all(self.db.reader()).await?;
        rows.into_iter().map(|(position, body)| Ok((position, decode(body)?))).collect()
    }
}
