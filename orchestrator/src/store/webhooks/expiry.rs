//! Gives up and removes deliveries that are too old or too many.
//!
//! This is done in the background and in small transactions, so that a large backlog costs a
//! session's commits nothing.

use berth_api::v1::WebhookDeliveryState::{self, Delivered, Failed, Pending};
use berth_machine::Time;
use sqlx::AssertSqlSafe;

use super::{Deliveries, KEPT_FOR};
use crate::ids::WebhookId;
use crate::store::Result;

/// The most deliveries of one webhook in each state.
const MAX_DELIVERIES: i64 = 100_000;
const BATCH: u64 = 500;

const DELETE: &str = "DELETE FROM webhook_deliveries";

impl Deliveries {
    /// Returns how many pending deliveries it gave up.
    pub async fn expire(&self, now: Time) -> Result<u64> {
        let expired = |states| format!("state IN ({states}) AND expires_at < {}", now.0);
        self.in_batches(DELETE, &expired("2, 3"), &[]).await?;
        let error =
            "CASE last_error WHEN '' THEN 'it was not sent within a day' ELSE last_error END";
        self.in_batches(&give_up(error, now), &expired("1"), &[]).await
    }

    /// Keeps only each webhook's newest deliveries. Returns how many pending ones it gave up.
    pub async fn trim(&self, now: Time) -> Result<u64> {
        let error = format!("'over {MAX_DELIVERIES} deliveries were pending'");
        let given_up = self.change_excess(Pending, &give_up(&error, now)).await?;
        self.change_excess(Delivered, DELETE).await?;
        self.change_excess(Failed, DELETE).await?;
        Ok(given_up)
    }

    pub async fn count_all_pending(&self) -> Result<i64> {
        let count = "SELECT COUNT(*) FROM webhook_deliveries WHERE state = 1 AND webhook IN (SELECT id FROM webhooks)";
        Ok(sqlx::query_scalar(count).fetch_one(self.db.reader()).await?)
    }

    pub(super) async fn delete_all(&self, webhook: &WebhookId) -> Result<()> {
        self.in_batches(DELETE, "webhook = $1", &[webhook]).await.map(drop)
    }

    async fn change_excess(&self, state: WebhookDeliveryState, change: &str) -> Result<u64> {
        let state = i32::from(state);
        let newest_excess = format!(
            "SELECT id, COALESCE((
                 SELECT id FROM webhook_deliveries WHERE webhook = webhooks.id AND state = {state}
                 ORDER BY id DESC LIMIT 1 OFFSET {MAX_DELIVERIES}
             ), '') FROM webhooks"
        );
        let webhooks: Vec<(String, String)> =
            sqlx::query_as(AssertSqlSafe(newest_excess)).fetch_all(self.db.reader()).await?;
        let excess = format!("webhook = $1 AND state = {state} AND id <= $2");
        let mut changed = 0;
        for (webhook, id) in webhooks.iter().filter(|(_, id)| !id.is_empty()) {
            changed += self.in_batches(change, &excess, &[webhook, id]).await?;
        }
        Ok(changed)
    }

    /// Applies an UPDATE or DELETE to the rows that meet `condition`, and returns their number.
    async fn in_batches(&self, change: &str, condition: &str, values: &[&str]) -> Result<u64> {
        // The condition is repeated for a row that another transaction changes meanwhile.
        let sql = format!(
            "{change} WHERE (webhook, id) IN (
                 SELECT webhook, id FROM webhook_deliveries WHERE {condition} LIMIT {BATCH}
             ) AND ({condition}) IS TRUE"
        );
        let mut total = 0;
        loop {
            let query = sqlx::query(AssertSqlSafe(sql.clone())).persistent(false);
            let query = values.iter().fold(query, |query, value| query.bind(value.to_string()));
            let batch = self.db.write(move |tx| {
                Box::pin(async move { Ok(query.execute(tx).await?.rows_affected()) })
            });
            let changed = batch.await?;
            total += changed;
            if changed < BATCH {
                return Ok(total);
            }
        }
    }
}

/// `error` is an SQL expression.
fn give_up(error: &str, now: Time) -> String {
    let removed_at = (now + KEPT_FOR).0;
    format!(
        "UPDATE webhook_deliveries SET state = 3, last_error = {error}, expires_at = {removed_at}"
    )
}
