//! The queue of each webhook's deliveries.
//!
//! A sender claims a delivery by moving its due time past the end of the attempt. If the sender
//! dies, the delivery is simply due again.

use berth_api::v1::{WebhookDelivery, WebhookDeliveryState};
use berth_machine::Time;
use sqlx::AssertSqlSafe;

use super::{KEPT_FOR, RETRY_FOR, StoredWebhook};
use crate::ids::WebhookId;
use crate::store::database::wakeups::{Wakeups, wake_after_commit};
use crate::store::{Database, Result};

const COLUMNS: &str =
    "id, event_type, body, state, attempts, last_error, created_at, attempted_at, due_at";

/// The values of [`COLUMNS`].
type Row = (String, String, String, i64, i64, String, i64, i64, i64);

/// A delivery that this replica is to attempt.
pub struct Claim {
    pub id: String,
    pub body: String,
    /// The number of this attempt, from 1.
    pub attempt: i64,
    webhook: WebhookId,
    until: Time,
}

#[derive(Clone)]
pub struct Deliveries {
    pub(super) db: Database,
}

impl Deliveries {
    /// Names the webhooks for which this replica has stored something to send.
    pub fn wakeups(&self) -> &Wakeups {
        &self.db.wakeups
    }

    /// Lists deliveries newest first. An unspecified state means any.
    pub async fn list(
        &self,
        webhook: &WebhookId,
        state: WebhookDeliveryState,
        before: Option<&str>,
        limit: usize,
    ) -> Result<Vec<WebhookDelivery>> {
        let mut sql = format!("SELECT {COLUMNS} FROM webhook_deliveries WHERE webhook = $1");
        if state != WebhookDeliveryState::Unspecified {
            sql += &format!(" AND state = {}", i32::from(state));
        }
        sql += if before.is_some() { " AND id < $2" } else { " AND id > $2" };
        sql += " ORDER BY id DESC LIMIT $3";
        let rows: Vec<Row> = sqlx::query_as(AssertSqlSafe(sql))
            .bind(&**webhook)
            .bind(before.unwrap_or_default())
            .bind(limit as i64)
            .fetch_all(self.db.reader())
            .await?;
        Ok(rows.into_iter().map(delivery).collect())
    }

    pub async fn count_pending(&self, webhook: &WebhookId) -> Result<i64> {
        let count = "SELECT COUNT(*) FROM webhook_deliveries WHERE webhook = $1 AND state = 1";
        Ok(sqlx::query_scalar(count).bind(&**webhook).fetch_one(self.db.reader()).await?)
    }

    /// Makes a delivery pending and due. Returns `None` if there is no such delivery.
    pub async fn resend(
        &self,
        webhook: &WebhookId,
        id: &str,
        now: Time,
    ) -> Result<Option<WebhookDelivery>> {
        let (webhook, id) = (webhook.clone(), id.to_owned());
        let sql = format!(
            "UPDATE webhook_deliveries SET state = 1, attempts = 0, due_at = $3, expires_at = $4
             WHERE webhook = $1 AND id = $2 RETURNING {COLUMNS}"
        );
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    let query = sqlx::query_as(AssertSqlSafe(sql)).bind(&*webhook).bind(id);
                    let row =
                        query.bind(now.0).bind((now + RETRY_FOR).0).fetch_optional(tx).await?;
                    wake_after_commit(webhook);
                    Ok(row.map(delivery))
                })
            })
            .await
    }

    /// Lists the unpaused webhooks that have a delivery due by then.
    pub async fn webhooks_due(&self, by: Time) -> Result<Vec<WebhookId>> {
        // MIN reads one index entry for each webhook, however long its backlog is.
        let ids = sqlx::query_scalar(
            "SELECT id FROM webhooks WHERE paused = 0
             AND (SELECT MIN(due_at) FROM webhook_deliveries WHERE webhook = webhooks.id AND state = 1) <= $1",
        );
        let ids: Vec<String> = ids.bind(by.0).fetch_all(self.db.reader()).await?;
        Ok(ids.into_iter().map(WebhookId::from).collect())
    }

    /// The webhook as it is now, and when its next delivery is due. Returns `None` if it is paused
    /// or deleted, or has none pending.
    pub async fn next_due(&self, webhook: &WebhookId) -> Result<Option<(StoredWebhook, Time)>> {
        let due = sqlx::query_scalar(
            "SELECT due_at FROM webhook_deliveries WHERE webhook = $1 AND state = 1 ORDER BY due_at LIMIT 1",
        );
        let Some(due) = due.bind(&**webhook).fetch_optional(self.db.reader()).await? else {
            return Ok(None);
        };
        let sql = format!("SELECT {} FROM webhooks WHERE id = $1 AND paused = 0", super::COLUMNS);
        let row = sqlx::query_as(AssertSqlSafe(sql)).bind(&**webhook);
        let row: Option<super::Row> = row.fetch_optional(self.db.reader()).await?;
        Ok(row.map(|row| (row.into(), Time(due))))
    }

    /// Takes the deliveries that have been due longest. No other replica takes them before `until`.
    pub async fn claim(
        &self,
        webhook: &WebhookId,
        limit: usize,
        now: Time,
        until: Time,
    ) -> Result<Vec<Claim>> {
        let webhook = webhook.clone();
        let sql = self.db.sql(
            "WITH due AS MATERIALIZED (
                 SELECT id FROM webhook_deliveries WHERE webhook = $1 AND state = 1 AND due_at <= $2
                 ORDER BY due_at LIMIT $4 {skip_locked}
             )
             UPDATE webhook_deliveries SET attempts = attempts + 1, attempted_at = $2, due_at = $3
             WHERE webhook = $1 AND id IN (SELECT id FROM due) RETURNING id, body, attempts",
        );
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    let query = sqlx::query_as(sql).bind(&*webhook).bind(now.0).bind(until.0);
                    let rows = query.bind(limit as i64).fetch_all(tx).await?;
                    let claim = |(id, body, attempt)| Claim {
                        id,
                        body,
                        attempt,
                        webhook: webhook.clone(),
                        until,
                    };
                    Ok(rows.into_iter().map(claim).collect())
                })
            })
            .await
    }

    pub async fn mark_delivered(&self, claim: Claim, now: Time) -> Result<()> {
        let sql = "UPDATE webhook_deliveries SET state = 2, last_error = $4, expires_at = $5
            WHERE webhook = $1 AND id = $2 AND due_at = $3";
        self.settle(sql, claim, String::new(), now + KEPT_FOR).await
    }

    pub async fn retry_at(&self, claim: Claim, error: String, due: Time) -> Result<()> {
        let sql = "UPDATE webhook_deliveries SET last_error = $4, due_at = $5
            WHERE webhook = $1 AND id = $2 AND due_at = $3 AND state = 1";
        self.settle(sql, claim, error, due).await
    }

    /// Does nothing if the delivery has been resent or claimed again meanwhile.
    async fn settle(&self, sql: &'static str, claim: Claim, error: String, at: Time) -> Result<()> {
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    let query = sqlx::query(sql).bind(&*claim.webhook).bind(claim.id);
                    query.bind(claim.until.0).bind(error).bind(at.0).execute(tx).await?;
                    Ok(())
                })
            })
            .await
    }
}

fn delivery(row: Row) -> WebhookDelivery {
    let (delivery_id, event_type, body, state, attempts, last_error, created, attempted, due) = row;
    let is_pending = state == WebhookDeliveryState::Pending as i64;
    WebhookDelivery {
        delivery_id,
        event_type,
        body,
        state: state as i32,
        attempts: attempts as i32,
        last_error,
        create_time: Some(Time(created).into()),
        last_attempt_time: (attempted > 0).then(|| Time(attempted).into()),
        next_attempt_time: is_pending.then(|| Time(due).into()),
    }
}
