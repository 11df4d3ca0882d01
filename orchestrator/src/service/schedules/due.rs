//! Decides what becomes of each due time. Every one gets a run, or is in the range of one.
//!
//! 1. While the schedule is paused, it starts nothing.
//! 2. If it is older than the catch-up window, it is missed.
//! 3. If an earlier session is still working, it starts nothing unless overlap is allowed.
//! 4. Otherwise its run is pending, and some replica starts its session.

use std::time::Duration;

use berth_api::v1::{Overlap, Schedule, ScheduleRun, ScheduleRunState, ScheduleState};
use berth_machine::Time;

use super::timetable::Timetable;
use crate::ids;
use crate::store::schedules::{Locked, MAX_PENDING_RUNS, NewRun};

const DEFAULT_CATCH_UP_WINDOW: Duration = Duration::from_secs(60 * 60);

/// Records the due times up to now, or as many of them as the limit on pending runs allows.
pub fn record(locked: &mut Locked) {
    let Some(timetable) = Timetable::of(&locked.schedule) else {
        locked.next_due = None;
        return;
    };
    let now = locked.now;
    if locked.schedule.state() == ScheduleState::Paused {
        return pass_over(locked, &timetable, now, ScheduleRunState::Paused);
    }
    let window = catch_up_window(&locked.schedule);
    pass_over(locked, &timetable, now.before(window), ScheduleRunState::Missed);

    while let Some(due) = locked.next_due.filter(|due| *due <= now) {
        let is_overlap = locked.is_working || locked.pending_runs > 0;
        if is_overlap && locked.schedule.overlap() != Overlap::Allow {
            return pass_over(locked, &timetable, now, ScheduleRunState::Overlapped);
        }
        if locked.pending_runs >= MAX_PENDING_RUNS {
            return;
        }
        let run = scheduled_run(locked, due, ScheduleRunState::Pending);
        locked.new_runs.push(NewRun { deadline: due + window, ..run });
        locked.pending_runs += 1;
        locked.next_due = timetable.after(due);
    }
}

/// Changes a schedule. The times that were due before the change are recorded by its old settings.
pub fn change(locked: &mut Locked, edit: impl FnOnce(&mut Schedule)) {
    record(locked);
    let (cron, period) = (locked.schedule.cron.clone(), locked.schedule.period);
    let old = Timetable::of(&locked.schedule);
    edit(&mut locked.schedule);

    let is_archived = locked.schedule.state() == ScheduleState::Archived;
    if !is_archived && locked.schedule.cron == cron && locked.schedule.period == period {
        return;
    }
    let now = locked.now;
    if let Some(old) = old {
        pass_over(locked, &old, now, ScheduleRunState::Missed);
    }
    locked.next_due = match Timetable::of(&locked.schedule) {
        Some(timetable) if !is_archived => timetable.after(now),
        _ => None,
    };
}

/// A pending run that has no due time.
pub fn new_run(locked: &Locked, cause: String) -> NewRun {
    let template = locked.schedule.template.as_ref();
    let run = ScheduleRun {
        run_id: format!("drun_{}", ids::generate()),
        schedule_id: locked.schedule.schedule_id.clone(),
        state: ScheduleRunState::Pending.into(),
        agent_id: template.map(|it| it.agent_id.clone()).unwrap_or_default(),
        agent_version: template.map_or(0, |it| it.agent_version),
        ..Default::default()
    };
    NewRun { run, cause, try_at: locked.now, deadline: locked.now }
}

fn scheduled_run(locked: &Locked, due: Time, state: ScheduleRunState) -> NewRun {
    let mut new = new_run(locked, format!("time/{}", due.0));
    new.run.due_time = Some(due.into());
    new.run.set_state(state);
    new
}

/// Records the due times up to `end` as one run that starts nothing.
fn pass_over(locked: &mut Locked, timetable: &Timetable, end: Time, state: ScheduleRunState) {
    let Some(first) = locked.next_due.filter(|due| *due <= end) else { return };
    let mut new = scheduled_run(locked, first, state);
    let last = timetable.last(first, end);
    if last > first {
        new.run.last_due_time = Some(last.into());
    }
    locked.new_runs.push(new);
    locked.next_due = timetable.after(end);
}

fn catch_up_window(schedule: &Schedule) -> Duration {
    let window = schedule.catch_up_window.and_then(|window| Duration::try_from(window).ok());
    window.filter(|window| !window.is_zero()).unwrap_or(DEFAULT_CATCH_UP_WINDOW)
}
