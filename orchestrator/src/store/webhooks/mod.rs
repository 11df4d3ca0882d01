//! Webhooks and their deliveries.
//!
//! A delivery is stored in the transaction of the event that causes it ([`notify`]), so an event
//! that happened always has one. Times come from the replicas' clocks: a difference between them
//! can only delay an attempt or repeat it.

mod deliveries;
mod events;
mod expiry;
mod sessions;

use std::time::Duration;

use berth_machine::Time;
use sqlx::{AnyConnection, AssertSqlSafe};

pub use self::deliveries::{Claim, Deliveries};
pub(super) use self::events::notify;
pub use self::events::{EventType, Notification};
pub(super) use self::sessions::of_commit;
use super::database::wakeups::wake_after_commit;
use super::vaults::at_most;
use super::{Database, Result, tenants};
use crate::ids::{Tenant, WebhookId};

const MAX_WEBHOOKS: i64 = 32;
const RETRY_FOR: Duration = Duration::from_secs(24 * 3_600);
/// How long a delivery is kept once it is delivered or has failed.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3_600);

const COLUMNS: &str =
    "id, tenant, name, url, event_types, description, paused, created_at, updated_at,
    secret, secret_request_id, previous_secret, previous_secret_until";

/// The values of [`COLUMNS`].
type Row =
    (String, String, String, String, String, String, i64, i64, i64, Vec<u8>, String, Vec<u8>, i64);

pub struct StoredWebhook {
    pub id: WebhookId,
    pub tenant: Tenant,
    pub name: String,
    pub url: String,
    pub event_types: Vec<String>,
    pub description: String,
    pub paused: bool,
    pub create_time: Time,
    pub update_time: Time,
    /// Sealed, as is the previous one.
    pub secret: Vec<u8>,
    pub secret_request_id: String,
    pub previous_secret: Vec<u8>,
    pub previous_secret_until: Time,
}

#[derive(Clone)]
pub struct Webhooks {
    pub(super) db: Database,
}

impl Webhooks {
    pub fn deliveries(&self) -> Deliveries {
        Deliveries { db: self.db.clone() }
    }

    /// Returns the webhook that has the name afterwards, which is another one if it was taken.
    pub async fn create(&self, webhook: StoredWebhook) -> Result<StoredWebhook> {
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    tenants::lock(tx, &webhook.tenant).await?;
                    if let Some(existing) = lock(tx, &webhook.tenant, &webhook.name).await? {
                        return Ok(existing);
                    }
                    save(tx, &webhook).await?;
                    let count =
                        sqlx::query_scalar("SELECT COUNT(*) FROM webhooks WHERE tenant = $1");
                    let count = count.bind(&*webhook.tenant).fetch_one(tx).await?;
                    at_most(count, MAX_WEBHOOKS, "webhooks")?;
                    Ok(webhook)
                })
            })
            .await
    }

    pub async fn get(&self, tenant: &Tenant, name: &str) -> Result<Option<StoredWebhook>> {
        Ok(self.select("tenant = $1 AND name = $2", tenant, name).await?.pop())
    }

    /// Lists all of the tenant's webhooks after a name.
    pub async fn list(&self, tenant: &Tenant, after: &str) -> Result<Vec<StoredWebhook>> {
        self.select("tenant = $1 AND name > $2 ORDER BY name", tenant, after).await
    }

    /// Applies `change` under the row's lock. Returns `None` if there is no such webhook.
    pub async fn update(
        &self,
        tenant: &Tenant,
        name: &str,
        change: impl FnOnce(&mut StoredWebhook) + Send + 'static,
    ) -> Result<Option<StoredWebhook>> {
        let (tenant, name) = (tenant.clone(), name.to_owned());
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    let Some(mut webhook) = lock(tx, &tenant, &name).await? else {
                        return Ok(None);
                    };
                    change(&mut webhook);
                    save(tx, &webhook).await?;
                    wake_after_commit(webhook.id.clone());
                    Ok(Some(webhook))
                })
            })
            .await
    }

    /// Deliveries that a crash leaves behind are never sent, and expire like any other.
    pub async fn delete(&self, id: &WebhookId) -> Result<()> {
        let webhook = id.clone();
        let deleted = self.db.delete_part(move |tx| {
            Box::pin(async move {
                sqlx::query("DELETE FROM webhooks WHERE id = $1")
                    .bind(&*webhook)
                    .execute(tx)
                    .await?;
                Ok(())
            })
        });
        deleted.await?;
        if let Err(error) = self.deliveries().delete_all(id).await {
            tracing::warn!(%error, "a deleted webhook's deliveries stay until they expire");
        }
        self.db.scrub().await;
        Ok(())
    }

    async fn select(&self, which: &str, tenant: &Tenant, name: &str) -> Result<Vec<StoredWebhook>> {
        let rows =
            sqlx::query_as(AssertSqlSafe(format!("SELECT {COLUMNS} FROM webhooks WHERE {which}")));
        let rows: Vec<Row> = rows.bind(&**tenant).bind(name).fetch_all(self.db.reader()).await?;
        Ok(rows.into_iter().map(StoredWebhook::from).collect())
    }
}

async fn lock(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    name: &str,
) -> Result<Option<StoredWebhook>> {
    let sql = format!(
        "UPDATE webhooks SET paused = paused WHERE tenant = $1 AND name = $2 RETURNING {COLUMNS}"
    );
    let row: Option<Row> =
        sqlx::query_as(AssertSqlSafe(sql)).bind(&**tenant).bind(name).fetch_optional(tx).await?;
    Ok(row.map(StoredWebhook::from))
}

async fn save(tx: &mut AnyConnection, webhook: &StoredWebhook) -> Result<()> {
    let sql = format!(
        "INSERT INTO webhooks ({COLUMNS}) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)
         ON CONFLICT (id) DO UPDATE SET url = $4, event_types = $5, description = $6, paused = $7, updated_at = $9,
             secret = $10, secret_request_id = $11, previous_secret = $12, previous_secret_until = $13"
    );
    sqlx::query(AssertSqlSafe(sql))
        .bind(&*webhook.id)
        .bind(&*webhook.tenant)
        .bind(&webhook.name)
        .bind(&webhook.url)
        .bind(webhook.event_types.join(" "))
        .bind(&webhook.description)
        .bind(i64::from(webhook.paused))
        .bind(webhook.create_time.0)
        .bind(webhook.update_time.0)
        .bind(webhook.secret.clone())
        .bind(&webhook.secret_request_id)
        .bind(webhook.previous_secret.clone())
        .bind(webhook.previous_secret_until.0)
        .execute(tx)
        .await?;
    Ok(())
}

impl From<Row> for StoredWebhook {
    fn from(row: Row) -> Self {
        Self {
            id: row.0.into(),
            tenant: row.1.into(),
            name: row.2,
            url: row.3,
            event_types: row.4.split(' ').map(String::from).collect(),
            description: row.5,
            paused: row.6 != 0,
            create_time: Time(row.7),
            update_time: Time(row.8),
            secret: row.9,
            secret_request_id: row.10,
            previous_secret: row.11,
            previous_secret_until: Time(row.12),
        }
    }
}
