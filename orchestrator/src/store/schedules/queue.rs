//! The scheduler's work: schedules that are due, and runs that are pending.
//!
//! Both lists take turns between tenants, so that one tenant's backlog does not delay another's.

use std::time::Duration;

use berth_api::v1::{ScheduleRun, ScheduleRunState};
use berth_machine::Time;
use prost::Message;

use super::runs::run_of;
use super::{Locked, Schedules, changes};
use crate::ids::Tenant;
use crate::store::Result;
use crate::store::webhooks::{EventType, notify};

/// A schedule with this many pending runs records no more until one has ended.
pub const MAX_PENDING_RUNS: usize = 100;

const BATCH: i64 = 256;

pub struct PendingRun {
    pub run: ScheduleRun,
    pub sealed_template: Vec<u8>,
    pub is_past_deadline: bool,
}

impl Schedules {
    /// How long until a schedule is due or a run may be tried. `None` if neither will happen.
    pub async fn time_to_work(&self) -> Result<Option<Duration>> {
        let select = self.db.sql(
            "SELECT {now}, (SELECT MIN(next_due_at) FROM schedules WHERE state = 1), (SELECT MIN(try_at) FROM schedule_runs WHERE state = 1)",
        );
        let (now, due, retry): (i64, Option<i64>, Option<i64>) =
            sqlx::query_as(select).fetch_one(self.db.reader()).await?;
        Ok(due.into_iter().chain(retry).min().map(|at| Time(at).since(Time(now))))
    }

    /// The ids of schedules that are due, up to `per_tenant` for each tenant.
    pub async fn due(&self, per_tenant: usize) -> Result<Vec<(Tenant, String)>> {
        let select = self.db.sql(
            "SELECT tenant, id FROM (
                 SELECT tenant, id, next_due_at, ROW_NUMBER() OVER (PARTITION BY tenant ORDER BY next_due_at) AS place
                 FROM schedules s WHERE state = 1 AND next_due_at <= (SELECT {now})
                     AND (SELECT COUNT(*) FROM schedule_runs r WHERE r.tenant = s.tenant AND r.schedule_id = s.id AND r.state = 1) < $3
             ) AS due WHERE place <= $1 ORDER BY place, next_due_at LIMIT $2",
        );
        let rows = sqlx::query_as(select).bind(per_tenant as i64).bind(BATCH);
        Ok(with_tenants(rows.bind(MAX_PENDING_RUNS as i64).fetch_all(self.db.reader()).await?))
    }

    /// The ids of pending runs that may be tried, up to `per_tenant` for each tenant.
    pub async fn ready(&self, per_tenant: usize) -> Result<Vec<(Tenant, String)>> {
        let select = self.db.sql(
            "SELECT tenant, id FROM (
                 SELECT tenant, id, try_at, ROW_NUMBER() OVER (PARTITION BY tenant ORDER BY try_at, created_at) AS place
                 FROM schedule_runs WHERE state = 1 AND try_at <= (SELECT {now})
             ) AS ready WHERE place <= $1 ORDER BY place, try_at LIMIT $2",
        );
        let rows = sqlx::query_as(select).bind(per_tenant as i64).bind(BATCH);
        Ok(with_tenants(rows.fetch_all(self.db.reader()).await?))
    }

    /// Keeps other replicas from trying the run for a while. Returns false if one was first.
    pub async fn claim(&self, run_id: &str, time: Duration) -> Result<bool> {
        let run_id = run_id.to_owned();
        let update = self.db.sql(
            "UPDATE schedule_runs SET try_at = {now} + $2 WHERE id = $1 AND state = 1 AND try_at <= {now}",
        );
        let claim = self.db.write(move |tx| {
            Box::pin(async move {
                let update = sqlx::query(update).bind(run_id).bind(time.as_micros() as i64);
                Ok(update.execute(tx).await?.rows_affected() == 1)
            })
        });
        claim.await
    }

    /// `None` if the run has ended or is gone.
    pub async fn pending(&self, run_id: &str) -> Result<Option<PendingRun>> {
        let select = self.db.sql(
            "SELECT body, session_name, sealed_template, deadline - {now} FROM schedule_runs WHERE id = $1 AND state = 1",
        );
        let row: Option<(_, _, _, i64)> =
            sqlx::query_as(select).bind(run_id).fetch_optional(self.db.reader()).await?;
        let Some((body, session_name, sealed_template, time_left)) = row else { return Ok(None) };
        let run = run_of(body, session_name)?;
        Ok(Some(PendingRun { run, sealed_template, is_past_deadline: time_left <= 0 }))
    }

    /// Saves what became of a try, and then lets `change` act on the schedule. Does neither if the
    /// run is no longer pending.
    pub async fn settle(
        &self,
        tenant: &Tenant,
        run: ScheduleRun,
        change: impl FnOnce(&mut Locked) + Send + 'static,
    ) -> Result<()> {
        let (tenant, clock) = (tenant.clone(), self.clock());
        self.db.write(move |tx| Box::pin(async move {
            let Some(before) = changes::lock(tx, clock, &tenant, &run.schedule_id).await? else {
                return Ok(());
            };
            let updated = sqlx::query("UPDATE schedule_runs SET state = $2, body = $3 WHERE id = $1 AND state = 1")
                .bind(&run.run_id).bind(i64::from(run.state)).bind(run.encode_to_vec())
                .execute(&mut *tx).await?;
            if updated.rows_affected() == 0 || run.state() == ScheduleRunState::Pending {
                return Ok(());
            }
            sqlx::query("UPDATE schedule_runs SET sealed_template = $2 WHERE id = $1")
                .bind(&run.run_id).bind(Vec::<u8>::new()).execute(&mut *tx).await?;
            let has_started = run.state() == ScheduleRunState::Started;
            if has_started && run.due_time.is_some() {
                sqlx::query("UPDATE schedules SET last_run_at = $3 WHERE tenant = $1 AND id = $2")
                    .bind(&*tenant).bind(&run.schedule_id).bind(before.now.0).execute(&mut *tx).await?;
            }
            let kind = if has_started { EventType::DeploymentRunSucceeded } else { EventType::DeploymentRunFailed };
            notify(tx, &tenant, &[kind.of(&run.run_id)]).await?;
            let mut after = before.clone();
            change(&mut after);
            changes::save(tx, &tenant, &before, after).await
        })).await
    }
}

fn with_tenants(rows: Vec<(String, String)>) -> Vec<(Tenant, String)> {
    rows.into_iter().map(|(tenant, id)| (tenant.into(), id)).collect()
}
