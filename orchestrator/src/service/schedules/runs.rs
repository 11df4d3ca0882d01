//! Operations on a schedule's runs: run now, get and list.

use berth_api::v1::*;

use super::{due, find, known_states, not_found, refuse_archived, start, template};
use crate::service::idempotency::RequestId;
use crate::service::page::Page;
use crate::service::{Caller, Error, Resource, Result, Role, Service, checks};
use crate::store::CreationCursor;
use crate::store::schedules::{Locked, NewRun, RunFilter};

pub async fn run_now(
    service: &Service,
    caller: Caller,
    request: RunScheduleRequest,
) -> Result<RunScheduleResponse> {
    let tenant = caller.authorize(Role::Run)?;
    let cause = RequestId::parse(&request.request_id)?.scoped("request");
    let (id, schedules) = (&request.schedule_id, service.store.schedules());
    let stored = find(service, &tenant, "schedule_id", id).await?;
    if schedules.run_for(&tenant, id, &cause).await?.is_none() {
        refuse_archived(&stored.schedule)?;
        template::check_rights(service, &caller, &stored.sealed_template).await?;
        let cause = cause.clone();
        let record = move |locked: &mut Locked| -> Result<()> {
            refuse_archived(&locked.schedule)?;
            // Another replica takes over only if this call fails.
            let run =
                NewRun { try_at: locked.now + start::CLAIM_TIME, ..due::new_run(locked, cause) };
            locked.new_runs.push(run);
            Ok(())
        };
        schedules.change(&tenant, id, record).await?.ok_or_else(|| not_found(id))??;
    }
    let read = async || schedules.run_for(&tenant, id, &cause).await?.ok_or_else(|| not_found(id));
    start::try_run(service, caller.access(), &tenant, &read().await?.run_id).await?;
    Ok(RunScheduleResponse { run: Some(read().await?) })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetScheduleRunRequest,
) -> Result<GetScheduleRunResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let id = checks::id("run_id", &request.run_id)?;
    let run = service.store.schedules().run(&tenant, &id).await?;
    let run = run.ok_or_else(|| Error::not_found(Resource::Run, "run_id", id))?;
    Ok(GetScheduleRunResponse { run: Some(run) })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListScheduleRunsRequest,
) -> Result<ListScheduleRunsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::<CreationCursor>::parse(request.page_size, &request.page_token)?;
    checks::optional_id("schedule_id", &request.schedule_id)?;
    let filter = RunFilter {
        schedule_id: request.schedule_id,
        states: known_states(&request.states)?,
        manual: request.manual,
        created: checks::time_range(request.create_time),
    };
    let after = page.after.as_ref();
    let found = service.store.schedules().runs(&tenant, &filter, after, page.fetch_count()).await?;
    let (runs, next_page_token) = page.fill(found);
    Ok(ListScheduleRunsResponse { runs, next_page_token })
}
