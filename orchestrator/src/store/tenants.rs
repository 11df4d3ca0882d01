//! Tenants and their quotas.
//!
//! A tenant's row is created by the first write that needs it. Quotas are checked under that row's
//! lock, so concurrent requests cannot exceed them.

use sqlx::AnyConnection;

use super::{Database, Error, Result};
use crate::ids::Tenant;

/// Zero means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Quota {
    pub max_sessions: i64,
    pub max_running_sessions: i64,
    pub requests_per_second: i64,
}

#[derive(Clone)]
pub struct Tenants {
    pub(super) db: Database,
}

impl Tenants {
    pub async fn set_quota(&self, tenant: &Tenant, quota: Quota) -> Result<()> {
        let tenant = tenant.clone();
        self.db.write(move |tx| Box::pin(async move {
            lock(tx, &tenant).await?;
            sqlx::query("UPDATE tenants SET max_sessions = $2, max_running_sessions = $3, requests_per_second = $4 WHERE name = $1")
                .bind(&*tenant).bind(quota.max_sessions).bind(quota.max_running_sessions).bind(quota.requests_per_second)
                .execute(tx).await?;
            Ok(())
        })).await
    }

    pub async fn list(&self) -> Result<Vec<(Tenant, Quota)>> {
        let rows: Vec<(String, i64, i64, i64)> =
            sqlx::query_as("SELECT name, max_sessions, max_running_sessions, requests_per_second FROM tenants ORDER BY name")
                .fetch_all(self.db.reader()).await?;
        let tenant =
            |(name, max_sessions, max_running_sessions, requests_per_second): (String, _, _, _)| {
                (name.into(), Quota { max_sessions, max_running_sessions, requests_per_second })
            };
        Ok(rows.into_iter().map(tenant).collect())
    }

    /// The tenant's rate limit, or 0 for none.
    pub async fn requests_per_second(&self, tenant: &Tenant) -> Result<i64> {
        let rate = sqlx::query_scalar("SELECT requests_per_second FROM tenants WHERE name = $1")
            .bind(&**tenant);
        Ok(rate.fetch_optional(self.db.reader()).await?.unwrap_or(0))
    }
}

/// Locks the tenant's row until the transaction ends, creating it if it is missing.
pub(super) async fn lock(tx: &mut AnyConnection, tenant: &Tenant) -> Result<()> {
    sqlx::query("INSERT INTO tenants (name) VALUES ($1) ON CONFLICT (name) DO UPDATE SET max_sessions = tenants.max_sessions")
        .bind(&**tenant).execute(tx).await?;
    Ok(())
}

/// Fails if the session that this transaction added exceeds the tenant's quota.
pub(super) async fn check_sessions(tx: &mut AnyConnection, tenant: &Tenant) -> Result<()> {
    let limit = "UPDATE tenants SET max_sessions = max_sessions WHERE name = $1 AND max_sessions > 0 RETURNING max_sessions";
    check(tx, tenant, limit, "SELECT COUNT(*) FROM sessions WHERE tenant = $1", "sessions").await
}

/// Fails if the session that this transaction gave work to exceeds the quota of running sessions.
pub(super) async fn check_running(tx: &mut AnyConnection, tenant: &Tenant) -> Result<()> {
    let limit = "UPDATE tenants SET max_sessions = max_sessions WHERE name = $1 AND max_running_sessions > 0 RETURNING max_running_sessions";
    let count = "SELECT COUNT(*) FROM sessions WHERE tenant = $1 AND (busy = 1 OR inbox_head > inbox_done)
                 AND (state = 2 OR EXISTS (SELECT 1 FROM inbox WHERE session_id = sessions.id AND message_state = 1))";
    check(tx, tenant, limit, count, "running sessions").await
}

/// `limit` is a no-op UPDATE that returns the quota, so it locks the row only if a quota is set.
async fn check(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    limit: &'static str,
    count: &'static str,
    what: &'static str,
) -> Result<()> {
    let Some(limit) = sqlx::query_scalar(limit).bind(&**tenant).fetch_optional(&mut *tx).await?
    else {
        return Ok(());
    };
    let count: i64 = sqlx::query_scalar(count).bind(&**tenant).fetch_one(tx).await?;
    if count > limit { Err(Error::Quota { limit, what }) } else { Ok(()) }
}
