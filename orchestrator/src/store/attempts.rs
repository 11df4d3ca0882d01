//! Recent requests from clients that retry with no request id, so that a retry can be given the id
//! of its first attempt. `service/retries.rs` has the rules.

use std::time::Duration;

use super::{Database, Result};
use crate::ids::Tenant;

/// Longer than the 10 minutes for which the SDKs wait before they retry.
const KEPT_FOR: Duration = Duration::from_secs(15 * 60);

pub struct Attempt {
    pub request_id: String,
    pub fingerprint: String,
    /// The last request whose answer the client had received, or empty.
    pub previous_id: String,
}

/// An earlier attempt with the same fingerprint.
pub struct Match {
    pub request_id: String,
    pub has_same_previous: bool,
    pub is_answered: bool,
    pub age: Duration,
    started_at: i64,
}

#[derive(Clone)]
pub struct Attempts {
    pub(super) db: Database,
}

impl Attempts {
    /// Also forgets the attempt whose answer the client has received, since that is never retried.
    pub async fn add(&self, tenant: &Tenant, attempt: Attempt) -> Result<()> {
        let tenant = tenant.clone();
        let insert = self.db.sql(
            "INSERT INTO attempts (tenant, request_id, fingerprint, previous_id, started_at) VALUES ($1, $2, $3, $4, {now})",
        );
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    sqlx::query("DELETE FROM attempts WHERE tenant = $1 AND request_id = $2")
                        .bind(&*tenant)
                        .bind(&attempt.previous_id)
                        .execute(&mut *tx)
                        .await?;
                    sqlx::query(insert)
                        .bind(&*tenant)
                        .bind(attempt.request_id)
                        .bind(attempt.fingerprint)
                        .bind(attempt.previous_id)
                        .execute(tx)
                        .await?;
                    Ok(())
                })
            })
            .await
    }

    /// The attempt that `retry` most likely repeats.
    pub async fn closest(&self, tenant: &Tenant, retry: &Attempt) -> Result<Option<Match>> {
        let select = self.db.sql(
            "SELECT request_id, CAST(CASE WHEN previous_id = $3 THEN 1 ELSE 0 END AS BIGINT) AS same,
                 answered, started_at, {now} - started_at
             FROM attempts WHERE tenant = $1 AND fingerprint = $2 AND started_at > {now} - $4
             ORDER BY same DESC, answered, started_at LIMIT 1",
        );
        let row: Option<(String, i64, i64, i64, i64)> = sqlx::query_as(select)
            .bind(&**tenant)
            .bind(&retry.fingerprint)
            .bind(&retry.previous_id)
            .bind(KEPT_FOR.as_micros() as i64)
            .fetch_optional(self.db.reader())
            .await?;
        Ok(row.map(|(request_id, same, answered, started_at, age)| Match {
            request_id,
            has_same_previous: same == 1,
            is_answered: answered == 1,
            age: Duration::from_micros(age.max(0).unsigned_abs()),
            started_at,
        }))
    }

    /// Whether an attempt just like `retry` started after `earlier`, and was answered.
    pub async fn has_later_answer(
        &self,
        tenant: &Tenant,
        retry: &Attempt,
        earlier: &Match,
    ) -> Result<bool> {
        let found = sqlx::query(
            "SELECT 1 FROM attempts
             WHERE tenant = $1 AND fingerprint = $2 AND previous_id = $3 AND started_at > $4 AND answered = 1 LIMIT 1",
        );
        let found = found.bind(&**tenant).bind(&retry.fingerprint).bind(&retry.previous_id);
        Ok(found.bind(earlier.started_at).fetch_optional(self.db.reader()).await?.is_some())
    }

    /// Starts an attempt again. Returns false if it has changed since it was read.
    pub async fn resume(&self, tenant: &Tenant, earlier: &Match) -> Result<bool> {
        let (tenant, request_id) = (tenant.clone(), earlier.request_id.clone());
        let (started_at, answered) = (earlier.started_at, i64::from(earlier.is_answered));
        let update = self.db.sql(
            "UPDATE attempts SET started_at = {now} WHERE tenant = $1 AND request_id = $2 AND started_at = $3 AND answered = $4",
        );
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    let updated = sqlx::query(update)
                        .bind(&*tenant)
                        .bind(request_id)
                        .bind(started_at)
                        .bind(answered)
                        .execute(tx)
                        .await?;
                    Ok(updated.rows_affected() == 1)
                })
            })
            .await
    }

    pub async fn mark_answered(&self, tenant: &Tenant, request_id: &str) -> Result<()> {
        let (tenant, request_id) = (tenant.clone(), request_id.to_owned());
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    sqlx::query(
                        "UPDATE attempts SET answered = 1 WHERE tenant = $1 AND request_id = $2",
                    )
                    .bind(&*tenant)
                    .bind(request_id)
                    .execute(tx)
                    .await?;
                    Ok(())
                })
            })
            .await
    }

    pub async fn forget_old(&self) -> Result<()> {
        let delete = self.db.sql("DELETE FROM attempts WHERE started_at < {now} - $1");
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    sqlx::query(delete).bind(KEPT_FOR.as_micros() as i64).execute(tx).await?;
                    Ok(())
                })
            })
            .await
    }
}
