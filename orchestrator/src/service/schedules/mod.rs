//! Schedules, which start sessions at set times. This file has the operations on a schedule itself.
//!
//! Each due time starts at most one session, and exactly one unless a rule in `due` says otherwise.
//! Its run is recorded in the transaction that advances the schedule. Any replica then starts the
//! run (`start`), in steps that are safe to repeat.

mod due;
mod fields;
pub mod runs;
mod scheduler;
mod settings;
mod start;
mod template;
#[cfg(test)]
mod tests;
mod timetable;

use berth_api::v1::*;

pub use self::scheduler::run_scheduler;
use self::timetable::Timetable;
use super::error::invalid;
use super::idempotency::RequestId;
use super::page::{self, Page};
use super::sessions::session_name;
use super::{Caller, Error, Resource, Result, Role, Service, checks};
use crate::clock;
use crate::ids::Tenant;
use crate::store::CreationCursor;
use crate::store::schedules::{Locked, ScheduleFilter, StoredSchedule};

const UPCOMING_TIMES: usize = 5;

pub async fn create(
    service: &Service,
    caller: Caller,
    request: CreateScheduleRequest,
) -> Result<CreateScheduleResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let request_id = RequestId::parse(&request.request_id)?;
    let given = request.schedule.ok_or_else(|| invalid("schedule", "is required"))?;
    let chosen = checks::optional_id("schedule.schedule_id", &given.schedule_id)?;
    let id = session_name(chosen, &format!("{tenant}/schedules"), &request_id);
    let create_request_id = request_id.or_new();

    let schedules = service.store.schedules();
    if schedules.find(&tenant, &id).await?.is_none() {
        let mut schedule = settings::new(id.clone(), given)?;
        settings::check_fires(&schedule)?;
        let sealed_template = template::prepare(service, &caller, &mut schedule).await?;
        let timetable = Timetable::of(&schedule);
        let create_request_id = create_request_id.clone();
        let stored = StoredSchedule { schedule, sealed_template, create_request_id };
        schedules.create(&tenant, stored, |now| timetable?.after(now)).await?;
    }
    let stored = find(service, &tenant, "schedule.schedule_id", &id).await?;
    if stored.create_request_id != create_request_id {
        return Err(Error::ScheduleExists(id));
    }
    Ok(CreateScheduleResponse { schedule: Some(view(stored.schedule)) })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetScheduleRequest,
) -> Result<GetScheduleResponse> {
    let tenant = caller.authorize(Role::Read)?;
    Ok(GetScheduleResponse { schedule: current(service, &tenant, &request.schedule_id).await? })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListSchedulesRequest,
) -> Result<ListSchedulesResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::<CreationCursor>::parse(request.page_size, &request.page_token)?;
    checks::optional_id("agent_id", &request.agent_id)?;
    let mut states = known_states(&request.states)?;
    if states.is_empty() {
        states = vec![ScheduleState::Active, ScheduleState::Paused];
    }
    let created = checks::time_range(request.create_time);
    let filter = ScheduleFilter { states, agent_id: request.agent_id, created };
    let (after, count) = (page.after.as_ref(), page.fetch_count());
    let found = service.store.schedules().list(&tenant, &filter, after, count, page::MAX_BYTES);
    let (schedules, next_page_token) = page.fill(found.await?);
    Ok(ListSchedulesResponse {
        schedules: schedules.into_iter().map(view).collect(),
        next_page_token,
    })
}

pub async fn update(
    service: &Service,
    caller: Caller,
    request: UpdateScheduleRequest,
) -> Result<UpdateScheduleResponse> {
    const FIELD: &str = "schedule.schedule_id";
    let tenant = caller.authorize(Role::Admin)?;
    let update = settings::Update::parse(request)?;
    let id = update.schedule_id();
    // A template is checked outside the transaction, so start again if another change came first.
    loop {
        let old = find(service, &tenant, FIELD, id).await?;
        refuse_archived(&old.schedule)?;
        let mut new = old.schedule.clone();
        if update.keeps_part_of_template() {
            new.template = Some(template::open(service, &old.sealed_template)?);
        }
        update.apply(&mut new)?;
        if new.cron != old.schedule.cron || new.period != old.schedule.period {
            settings::check_fires(&new)?;
        }
        let mut sealed_template = old.sealed_template.clone();
        if update.changes_template() {
            sealed_template = template::prepare(service, &caller, &mut new).await?;
        }
        let replaces_template = sealed_template != old.sealed_template;
        let save = move |locked: &mut Locked| {
            let is_current = locked.schedule.update_time == old.schedule.update_time;
            if is_current {
                due::change(locked, |it| *it = Schedule { last_run_time: it.last_run_time, ..new });
                locked.sealed_template = sealed_template;
            }
            is_current
        };
        if service.store.schedules().change(&tenant, id, save).await? == Some(true) {
            if replaces_template {
                service.store.schedules().scrub().await?;
            }
            return Ok(UpdateScheduleResponse { schedule: current(service, &tenant, id).await? });
        }
    }
}

pub async fn pause(
    service: &Service,
    caller: Caller,
    request: PauseScheduleRequest,
) -> Result<PauseScheduleResponse> {
    let schedule = set_state(service, caller, &request.schedule_id, ScheduleState::Paused).await?;
    Ok(PauseScheduleResponse { schedule })
}

pub async fn resume(
    service: &Service,
    caller: Caller,
    request: ResumeScheduleRequest,
) -> Result<ResumeScheduleResponse> {
    let schedule = set_state(service, caller, &request.schedule_id, ScheduleState::Active).await?;
    Ok(ResumeScheduleResponse { schedule })
}

pub async fn archive(
    service: &Service,
    caller: Caller,
    request: ArchiveScheduleRequest,
) -> Result<ArchiveScheduleResponse> {
    let schedule =
        set_state(service, caller, &request.schedule_id, ScheduleState::Archived).await?;
    Ok(ArchiveScheduleResponse { schedule })
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteScheduleRequest,
) -> Result<DeleteScheduleResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let id = checks::id("schedule_id", &request.schedule_id)?;
    if !service.store.schedules().delete(&tenant, &id).await? {
        return Err(not_found(&id));
    }
    Ok(DeleteScheduleResponse {})
}

async fn set_state(
    service: &Service,
    caller: Caller,
    id: &str,
    state: ScheduleState,
) -> Result<Option<Schedule>> {
    let tenant = caller.authorize(Role::Admin)?;
    checks::id("schedule_id", id)?;
    let change = move |locked: &mut Locked| -> Result<()> {
        if locked.schedule.state() == state {
            return Ok(());
        }
        refuse_archived(&locked.schedule)?;
        let now = locked.now;
        due::change(locked, |schedule| {
            schedule.set_state(state);
            schedule.pause_error = None;
            schedule.archive_time = (state == ScheduleState::Archived).then(|| now.into());
        });
        if state == ScheduleState::Archived {
            // It has the repositories' tokens. A pending run has a copy of its own.
            locked.sealed_template.clear();
        }
        Ok(())
    };
    service.store.schedules().change(&tenant, id, change).await?.ok_or_else(|| not_found(id))??;
    if state == ScheduleState::Archived {
        service.store.schedules().scrub().await?;
    }
    current(service, &tenant, id).await
}

async fn find(service: &Service, tenant: &Tenant, field: &str, id: &str) -> Result<StoredSchedule> {
    checks::id(field, id)?;
    let stored = service.store.schedules().find(tenant, id).await?;
    stored.ok_or_else(|| Error::not_found(Resource::Schedule, field, id))
}

async fn current(service: &Service, tenant: &Tenant, id: &str) -> Result<Option<Schedule>> {
    Ok(Some(view(find(service, tenant, "schedule_id", id).await?.schedule)))
}

fn view(mut schedule: Schedule) -> Schedule {
    if schedule.state() != ScheduleState::Archived
        && let Some(timetable) = Timetable::of(&schedule)
    {
        let times = std::iter::successors(timetable.after(clock::now()), |it| timetable.after(*it));
        schedule.upcoming_times = times.take(UPCOMING_TIMES).map(Into::into).collect();
    }
    schedule
}

fn not_found(id: &str) -> Error {
    Error::not_found(Resource::Schedule, "schedule_id", id)
}

fn refuse_archived(schedule: &Schedule) -> Result<()> {
    match schedule.state() {
        ScheduleState::Archived => Err(Error::ScheduleArchived),
        _ => Ok(()),
    }
}

fn known_states<E: TryFrom<i32>>(states: &[i32]) -> checks::Checked<Vec<E>> {
    checks::count("states", states.len(), 16)?;
    states.iter().map(|state| checks::known("states", *state)).collect()
}
