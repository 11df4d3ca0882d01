//! Changes a schedule and records its runs, in one transaction.

use berth_api::v1::{Schedule, ScheduleRun, ScheduleRunState, ScheduleState};
use berth_machine::Time;
use prost::Message;
use sqlx::{AnyConnection, SqlStr};

use super::{Schedules, agent_id, now, schedule_of};
use crate::ids::Tenant;
use crate::store::Result;
use crate::store::webhooks::{EventType, notify};

/// How many runs each schedule keeps, besides any older ones that are still pending.
const RUNS_KEPT: i64 = 1_000;

/// A schedule whose row is locked. What is changed here is written back.
#[derive(Clone, Default)]
pub struct Locked {
    pub schedule: Schedule,
    pub sealed_template: Vec<u8>,
    /// The first due time that has no run yet.
    pub next_due: Option<Time>,
    /// These get the template as it was before this change.
    pub new_runs: Vec<NewRun>,
    pub now: Time,
    pub pending_runs: usize,
    /// Whether one of its sessions has a turn to finish.
    pub is_working: bool,
}

#[derive(Clone)]
pub struct NewRun {
    pub run: ScheduleRun,
    /// A schedule has at most one run for each cause. A second is not recorded.
    pub cause: String,
    pub try_at: Time,
    pub deadline: Time,
}

impl Schedules {
    /// Returns what `change` returns, or `None` if there is no such schedule.
    pub async fn change<T: Send + 'static>(
        &self,
        tenant: &Tenant,
        id: &str,
        change: impl FnOnce(&mut Locked) -> T + Send + 'static,
    ) -> Result<Option<T>> {
        let (tenant, id, clock) = (tenant.clone(), id.to_owned(), self.clock());
        let changed = self.db.write(move |tx| {
            Box::pin(async move {
                let Some(before) = lock(tx, clock, &tenant, &id).await? else { return Ok(None) };
                let mut after = before.clone();
                let value = change(&mut after);
                save(tx, &tenant, &before, after).await?;
                Ok(Some(value))
            })
        });
        let value = changed.await?;
        self.changed.notify_one();
        Ok(value)
    }

    /// Erases replaced templates from the database's files.
    pub async fn scrub(&self) -> Result<()> {
        self.db.replace(|_| Box::pin(async { Ok(()) })).await
    }
}

pub(super) async fn lock(
    tx: &mut AnyConnection,
    clock: SqlStr,
    tenant: &Tenant,
    id: &str,
) -> Result<Option<Locked>> {
    let row = sqlx::query_as(
        "UPDATE schedules SET created_at = created_at WHERE tenant = $1 AND id = $2 RETURNING body, last_run_at, sealed_template, next_due_at",
    );
    let row: Option<(_, _, _, Option<i64>)> =
        row.bind(&**tenant).bind(id).fetch_optional(&mut *tx).await?;
    let Some((body, last_run_at, sealed_template, next_due_at)) = row else { return Ok(None) };
    let counts = sqlx::query_as(
        "SELECT (SELECT COUNT(*) FROM schedule_runs WHERE tenant = $1 AND schedule_id = $2 AND state = 1),
             (SELECT COUNT(*) FROM sessions WHERE tenant = $1 AND schedule_id = $2
                  AND schedule_id <> '' AND (state IN (2, 5) OR inbox_head > inbox_done)
                  AND (state IN (2, 5) OR EXISTS (SELECT 1 FROM inbox WHERE session_id = sessions.id AND message_state = 1)))",
    );
    let (pending, working): (i64, i64) =
        counts.bind(&**tenant).bind(id).fetch_one(&mut *tx).await?;
    Ok(Some(Locked {
        schedule: schedule_of(body, last_run_at)?,
        sealed_template,
        next_due: next_due_at.map(Time),
        new_runs: Vec::new(),
        now: now(tx, clock).await?,
        pending_runs: pending as usize,
        is_working: working > 0,
    }))
}

pub(super) async fn save(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    before: &Locked,
    mut after: Locked,
) -> Result<()> {
    let id = before.schedule.schedule_id.as_str();
    if !after.new_runs.is_empty() {
        insert_runs(tx, tenant, before, after.new_runs).await?;
    }
    if after.next_due != before.next_due {
        sqlx::query("UPDATE schedules SET next_due_at = $3 WHERE tenant = $1 AND id = $2")
            .bind(&**tenant)
            .bind(id)
            .bind(after.next_due.map(|due| due.0))
            .execute(&mut *tx)
            .await?;
    }
    if after.schedule == before.schedule && after.sealed_template == before.sealed_template {
        return Ok(());
    }
    // Always later than the last, since an update tells by this time that another has come first.
    let last = Time::from(before.schedule.update_time.unwrap_or_default());
    after.schedule.update_time = Some(Time(after.now.0.max(last.0 + 1)).into());
    let schedule = &after.schedule;
    sqlx::query("UPDATE schedules SET state = $3, agent_id = $4, body = $5, sealed_template = $6 WHERE tenant = $1 AND id = $2")
        .bind(&**tenant).bind(id).bind(i64::from(schedule.state)).bind(agent_id(schedule))
        .bind(schedule.encode_to_vec()).bind(after.sealed_template)
        .execute(&mut *tx).await?;
    let kind = match schedule.state() {
        _ if schedule.state == before.schedule.state => EventType::DeploymentUpdated,
        ScheduleState::Paused => EventType::DeploymentPaused,
        ScheduleState::Archived => EventType::DeploymentArchived,
        ScheduleState::Active | ScheduleState::Unspecified => EventType::DeploymentUnpaused,
    };
    notify(tx, tenant, &[kind.of(id)]).await
}

async fn insert_runs(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    locked: &Locked,
    runs: Vec<NewRun>,
) -> Result<()> {
    let id = &locked.schedule.schedule_id;
    // A microsecond each keeps them in order.
    for (NewRun { mut run, cause, try_at, deadline }, at) in runs.into_iter().zip(locked.now.0..) {
        run.create_time = Some(Time(at).into());
        let is_pending = run.state() == ScheduleRunState::Pending;
        let template = if is_pending { locked.sealed_template.clone() } else { Vec::new() };
        let inserted = sqlx::query(
            "INSERT INTO schedule_runs (id, tenant, schedule_id, cause, manual, state, created_at, try_at, deadline, body, sealed_template)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) ON CONFLICT DO NOTHING",
        )
        .bind(&run.run_id).bind(&**tenant).bind(id).bind(cause).bind(i64::from(run.due_time.is_none()))
        .bind(i64::from(run.state)).bind(at).bind(try_at.0).bind(deadline.0).bind(run.encode_to_vec()).bind(template)
        .execute(&mut *tx).await?;
        let kind = match run.state() {
            _ if inserted.rows_affected() == 0 => continue,
            ScheduleRunState::Pending => EventType::DeploymentRunStarted,
            ScheduleRunState::Missed => EventType::DeploymentRunFailed,
            _ => continue,
        };
        notify(tx, tenant, &[kind.of(&run.run_id)]).await?;
    }
    sqlx::query(
        "DELETE FROM schedule_runs WHERE tenant = $1 AND schedule_id = $2 AND state <> 1 AND created_at <= (
             SELECT created_at FROM schedule_runs WHERE tenant = $1 AND schedule_id = $2 ORDER BY created_at DESC LIMIT 1 OFFSET $3
         )",
    )
    .bind(&**tenant).bind(id).bind(RUNS_KEPT).execute(tx).await?;
    Ok(())
}
