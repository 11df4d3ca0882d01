//! Reads the history of runs, and ties each run to its one session.

use std::ops::Range;

use berth_api::v1::{ScheduleRun, ScheduleRunState, Session};
use berth_machine::Time;
use sqlx::{AnyConnection, AssertSqlSafe};

use super::{Schedules, numbers};
use crate::ids::{SessionKey, Tenant};
use crate::store::{CreationCursor, Error, Result, decode};

pub struct RunFilter {
    /// Empty for any.
    pub schedule_id: String,
    /// Empty for any.
    pub states: Vec<ScheduleRunState>,
    pub manual: Option<bool>,
    pub created: Range<i64>,
}

impl Schedules {
    pub async fn run(&self, tenant: &Tenant, id: &str) -> Result<Option<ScheduleRun>> {
        let row = sqlx::query_as(
            "SELECT body, session_name FROM schedule_runs WHERE tenant = $1 AND id = $2",
        );
        let row = row.bind(&**tenant).bind(id).fetch_optional(self.db.reader()).await?;
        row.map(|(body, session_name)| run_of(body, session_name)).transpose()
    }

    pub async fn run_for(
        &self,
        tenant: &Tenant,
        schedule_id: &str,
        cause: &str,
    ) -> Result<Option<ScheduleRun>> {
        let row = sqlx::query_as(
            "SELECT body, session_name FROM schedule_runs WHERE tenant = $1 AND schedule_id = $2 AND cause = $3",
        );
        let row = row.bind(&**tenant).bind(schedule_id).bind(cause);
        let row = row.fetch_optional(self.db.reader()).await?;
        row.map(|(body, session_name)| run_of(body, session_name)).transpose()
    }

    pub async fn runs(
        &self,
        tenant: &Tenant,
        filter: &RunFilter,
        after: Option<&CreationCursor>,
        limit: usize,
    ) -> Result<Vec<(CreationCursor, ScheduleRun)>> {
        let mut conditions = String::from(if filter.schedule_id.is_empty() {
            "$2 = ''"
        } else {
            "schedule_id = $2"
        });
        if !filter.states.is_empty() {
            conditions += &format!(" AND state IN ({})", numbers(&filter.states));
        }
        if let Some(manual) = filter.manual {
            conditions += &format!(" AND manual = {}", i64::from(manual));
        }
        let sql = format!(
            "SELECT created_at, body, session_name FROM schedule_runs
             WHERE tenant = $1 AND {conditions} AND created_at >= $3 AND created_at < $4 AND (created_at, id) < ($5, $6)
             ORDER BY created_at DESC, id DESC LIMIT $7"
        );
        let (time, id) = CreationCursor::bound(after);
        let rows: Vec<(i64, Vec<u8>, String)> = sqlx::query_as(AssertSqlSafe(sql))
            .bind(&**tenant)
            .bind(&filter.schedule_id)
            .bind(filter.created.start)
            .bind(filter.created.end)
            .bind(time)
            .bind(id)
            .bind(limit as i64)
            .fetch_all(self.db.reader())
            .await?;
        let entry = |(created_at, body, session_name)| {
            let run = run_of(body, session_name)?;
            Ok((CreationCursor { time: Time(created_at), id: run.run_id.clone() }, run))
        };
        rows.into_iter().map(entry).collect()
    }
}

pub(super) fn run_of(body: Vec<u8>, session_name: String) -> Result<ScheduleRun> {
    Ok(ScheduleRun { session_id: session_name, ..decode(body)? })
}

/// For the transaction that creates a session. If the session is a run's, this fails unless the run
/// is pending and has never had one, so a session that was deleted does not come back.
pub(in crate::store) async fn attach_session(
    tx: &mut AnyConnection,
    key: &SessionKey,
    session: &Session,
) -> Result<()> {
    if session.schedule_run_id.is_empty() {
        return Ok(());
    }
    let attach = sqlx::query(
        "UPDATE schedule_runs SET session_name = $2 WHERE id = $1 AND state = 1 AND session_name = ''",
    );
    let attached = attach.bind(&session.schedule_run_id).bind(&*key.name).execute(&mut *tx).await?;
    if attached.rows_affected() == 0 {
        return Err(Error::NoSession);
    }
    let mark = sqlx::query("UPDATE sessions SET schedule_id = $2 WHERE id = $1");
    mark.bind(&*key.id).bind(&session.schedule_id).execute(tx).await?;
    Ok(())
}
