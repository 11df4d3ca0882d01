//! Schedules and their runs. `service/schedules` has the rules.
//!
//! A run is recorded under its schedule's row lock, in the transaction that moves the schedule's next
//! due time. All times come from the database's clock.

mod changes;
mod queue;
mod runs;

use std::ops::Range;
use std::sync::Arc;

use berth_api::v1::{Schedule, ScheduleState};
use berth_machine::Time;
use prost::Message;
use sqlx::{AnyConnection, AssertSqlSafe, SqlStr};
use tokio::sync::Notify;

pub use self::changes::{Locked, NewRun};
pub use self::queue::{MAX_PENDING_RUNS, PendingRun};
pub use self::runs::RunFilter;
pub(super) use self::runs::attach_session;
use super::webhooks::{EventType, notify};
use super::{CreationCursor, Database, Error, Result, decode, tenants};
use crate::ids::Tenant;

/// Archived schedules do not count.
const MAX_SCHEDULES: i64 = 1_000;

#[derive(Clone, PartialEq)]
pub struct StoredSchedule {
    pub schedule: Schedule,
    pub sealed_template: Vec<u8>,
    pub create_request_id: String,
}

pub struct ScheduleFilter {
    pub states: Vec<ScheduleState>,
    /// Empty for any.
    pub agent_id: String,
    pub created: Range<i64>,
}

#[derive(Clone)]
pub struct Schedules {
    db: Database,
    changed: Arc<Notify>,
}

impl Schedules {
    pub(super) fn new(db: Database) -> Self {
        Self { db, changed: Arc::default() }
    }

    /// Waits until this replica has saved a schedule.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Does nothing if the id is taken. `first_due` is given the time of creation.
    pub async fn create(
        &self,
        tenant: &Tenant,
        stored: StoredSchedule,
        first_due: impl FnOnce(Time) -> Option<Time> + Send + 'static,
    ) -> Result<()> {
        let (tenant, clock) = (tenant.clone(), self.clock());
        let StoredSchedule { mut schedule, sealed_template, create_request_id } = stored;
        self.db.write(move |tx| Box::pin(async move {
            tenants::lock(tx, &tenant).await?;
            let now = now(tx, clock).await?;
            schedule.create_time = Some(now.into());
            schedule.update_time = Some(now.into());
            let inserted = sqlx::query(
                "INSERT INTO schedules (tenant, id, create_request_id, state, agent_id, created_at, next_due_at, body, sealed_template)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT DO NOTHING",
            )
            .bind(&*tenant).bind(&schedule.schedule_id).bind(create_request_id).bind(i64::from(schedule.state))
            .bind(agent_id(&schedule)).bind(now.0).bind(first_due(now).map(|due| due.0))
            .bind(schedule.encode_to_vec()).bind(sealed_template)
            .execute(&mut *tx).await?;
            if inserted.rows_affected() == 0 {
                return Ok(());
            }
            let count = sqlx::query_scalar("SELECT COUNT(*) FROM schedules WHERE tenant = $1 AND state <> 3");
            let count: i64 = count.bind(&*tenant).fetch_one(&mut *tx).await?;
            if count > MAX_SCHEDULES {
                return Err(Error::Quota { limit: MAX_SCHEDULES, what: "schedules" });
            }
            notify(tx, &tenant, &[EventType::DeploymentCreated.of(&schedule.schedule_id)]).await
        })).await?;
        self.changed.notify_one();
        Ok(())
    }

    pub async fn find(&self, tenant: &Tenant, id: &str) -> Result<Option<StoredSchedule>> {
        let row = sqlx::query_as(
            "SELECT body, last_run_at, sealed_template, create_request_id FROM schedules WHERE tenant = $1 AND id = $2",
        );
        let row = row.bind(&**tenant).bind(id).fetch_optional(self.db.reader()).await?;
        let Some((body, last_run_at, sealed_template, create_request_id)) = row else {
            return Ok(None);
        };
        let schedule = schedule_of(body, last_run_at)?;
        Ok(Some(StoredSchedule { schedule, sealed_template, create_request_id }))
    }

    /// Stops early once the schedules before the last two take more than `max_bytes`.
    pub async fn list(
        &self,
        tenant: &Tenant,
        filter: &ScheduleFilter,
        after: Option<&CreationCursor>,
        limit: usize,
        max_bytes: usize,
    ) -> Result<Vec<(CreationCursor, Schedule)>> {
        let sql = format!(
            "SELECT created_at, body, last_run_at FROM schedules WHERE tenant = $1 AND id IN (
                 SELECT id FROM (
                     SELECT id, SUM(size) OVER (ORDER BY created_at DESC, id DESC ROWS BETWEEN UNBOUNDED PRECEDING AND 2 PRECEDING) AS earlier
                     FROM (
                         SELECT id, created_at, LENGTH(body) AS size FROM schedules
                         WHERE tenant = $1 AND state IN ({}) AND $2 IN ('', agent_id) AND created_at >= $3 AND created_at < $4
                             AND (created_at, id) < ($5, $6)
                         ORDER BY created_at DESC, id DESC LIMIT $7
                     ) AS page
                 ) AS sized WHERE COALESCE(earlier, 0) <= $8
             ) ORDER BY created_at DESC, id DESC",
            numbers(&filter.states)
        );
        let (time, id) = CreationCursor::bound(after);
        let rows: Vec<(i64, Vec<u8>, Option<i64>)> = sqlx::query_as(AssertSqlSafe(sql))
            .bind(&**tenant)
            .bind(&filter.agent_id)
            .bind(filter.created.start)
            .bind(filter.created.end)
            .bind(time)
            .bind(id)
            .bind(limit as i64)
            .bind(max_bytes as i64)
            .fetch_all(self.db.reader())
            .await?;
        let entry = |(created_at, body, last_run_at)| {
            let schedule = schedule_of(body, last_run_at)?;
            Ok((
                CreationCursor { time: Time(created_at), id: schedule.schedule_id.clone() },
                schedule,
            ))
        };
        rows.into_iter().map(entry).collect()
    }

    /// Deletes its runs too. Returns false if there is no such schedule.
    pub async fn delete(&self, tenant: &Tenant, id: &str) -> Result<bool> {
        let (tenant, id) = (tenant.clone(), id.to_owned());
        let delete = self.db.delete(move |tx| {
            Box::pin(async move {
                let schedule = sqlx::query("DELETE FROM schedules WHERE tenant = $1 AND id = $2");
                if schedule.bind(&*tenant).bind(&id).execute(&mut *tx).await?.rows_affected() == 0 {
                    return Ok(false);
                }
                sqlx::query("DELETE FROM schedule_runs WHERE tenant = $1 AND schedule_id = $2")
                    .bind(&*tenant)
                    .bind(&id)
                    .execute(&mut *tx)
                    .await?;
                notify(tx, &tenant, &[EventType::DeploymentDeleted.of(&id)]).await?;
                Ok(true)
            })
        });
        delete.await
    }

    fn clock(&self) -> SqlStr {
        self.db.sql("SELECT {now}")
    }
}

async fn now(tx: &mut AnyConnection, clock: SqlStr) -> Result<Time> {
    Ok(Time(sqlx::query_scalar(clock).fetch_one(tx).await?))
}

fn schedule_of(body: Vec<u8>, last_run_at: Option<i64>) -> Result<Schedule> {
    Ok(Schedule { last_run_time: last_run_at.map(|at| Time(at).into()), ..decode(body)? })
}

fn agent_id(schedule: &Schedule) -> &str {
    schedule.template.as_ref().map_or("", |template| &template.agent_id)
}

/// The values of an SQL `IN`.
fn numbers<E: Copy + Into<i32>>(states: &[E]) -> String {
    Vec::from_iter(states.iter().map(|state| (*state).into().to_string())).join(", ")
}
