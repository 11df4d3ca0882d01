use berth_api::v1::ScheduleRunState::{self, Missed, Overlapped, Paused, Pending};
use berth_api::v1::{Cron, Overlap, Schedule, ScheduleState, TimeRange};
use berth_machine::Time;
use jiff::Timestamp;

use super::due;
use super::timetable::Timetable;
use crate::store::schedules::{Locked, MAX_PENDING_RUNS};

fn time(text: &str) -> Time {
    Time(text.parse::<Timestamp>().unwrap().as_microsecond())
}

fn schedule(expression: &str, zone: &str) -> Schedule {
    Schedule {
        cron: Some(Cron { expression: expression.into(), time_zone: zone.into() }),
        state: ScheduleState::Active.into(),
        overlap: Overlap::Allow.into(),
        ..Default::default()
    }
}

/// Checks that the due times after the first of `times` are the rest of them.
#[track_caller]
fn assert_due(expression: &str, zone: &str, times: &[&str]) {
    let timetable = Timetable::of(&schedule(expression, zone)).unwrap();
    for pair in times.windows(2) {
        assert_eq!(timetable.after(time(pair[0])), Some(time(pair[1])), "after {}", pair[0]);
    }
}

#[test]
fn a_time_of_day_keeps_to_the_local_clock() {
    let times = ["2027-03-27T09:00+01:00", "2027-03-28T09:00+02:00", "2027-03-29T09:00+02:00"];
    assert_due("0 9 * * *", "Europe/Paris", &times);
}

#[test]
fn a_skipped_time_is_due_when_the_clocks_have_changed() {
    let times = ["2027-03-13T02:30-05:00", "2027-03-14T03:00-04:00", "2027-03-15T02:30-04:00"];
    assert_due("30 2 * * *", "America/New_York", &times);
    // Here the clocks move by half an hour.
    let times = ["2027-10-02T02:15+10:30", "2027-10-03T02:30+11:00", "2027-10-04T02:15+11:00"];
    assert_due("15 2 * * *", "Australia/Lord_Howe", &times);
}

#[test]
fn a_repeated_time_is_due_once() {
    let times = ["2027-11-06T13:30-04:00", "2027-11-07T01:30-04:00", "2027-11-07T13:30-05:00"];
    assert_due("30 1,13 * * *", "America/New_York", &times);
    let from_second_pass = ["2027-11-07T01:10-05:00", "2027-11-08T01:30-05:00"];
    assert_due("30 1 * * *", "America/New_York", &from_second_pass);
}

#[test]
fn an_interval_stays_even_through_both_changes() {
    let spring = ["2027-03-14T01:30-05:00", "2027-03-14T03:30-04:00"];
    assert_due("30 * * * *", "America/New_York", &spring);
    let autumn = ["2027-11-07T01:30-04:00", "2027-11-07T01:30-05:00", "2027-11-07T02:30-05:00"];
    assert_due("30 * * * *", "America/New_York", &autumn);
}

#[test]
fn a_fraction_of_a_second_neither_skips_nor_repeats_a_time() {
    assert_due("* * * * *", "", &["2027-01-01T00:00:59.9Z", "2027-01-01T00:01Z"]);
    assert_due("* * * * *", "", &["2027-01-01T00:01:00.1Z", "2027-01-01T00:02Z"]);
}

#[test]
fn bad_timetables_are_refused() {
    for (expression, zone, problem) in [
        ("0 0 30 2 *", "", "never matches"),
        ("0 9 * *", "", "MINUTE HOUR"),
        ("61 * * * *", "", "MINUTE HOUR"),
        ("@reboot", "", "MINUTE HOUR"),
        ("*/9 * * * * *", "", "less than 10 apart"),
        ("2,55 * * * * *", "", "less than 10 apart"),
        ("0 9 * * *", "Mars/Olympus", "IANA"),
        ("0 9 * * *", "Etc/Unknown", "IANA"),
    ] {
        let refusal = super::settings::check_fires(&schedule(expression, zone)).unwrap_err();
        assert!(refusal.problem.contains(problem), "{expression}: {refusal}");
    }
    assert!(super::settings::check_fires(&schedule("0 0 29 2 *", "")).is_ok());
}

/// A time on one day, written `HH:MM`.
fn at(clock: &str) -> Time {
    time(&format!("2027-01-01T{clock}Z"))
}

/// A schedule that is due every 20 minutes.
fn locked(next_due: &str, now: &str) -> Locked {
    let schedule = schedule("*/20 * * * *", "UTC");
    Locked { schedule, next_due: Some(at(next_due)), now: at(now), ..Default::default() }
}

/// Each run's state, and its first and last due time.
#[track_caller]
fn assert_runs(locked: &Locked, expected: &[(ScheduleRunState, &str, &str)], next_due: &str) {
    let runs = locked.new_runs.iter().map(|new| {
        let first = new.run.due_time.unwrap();
        (new.run.state(), Time::from(first), Time::from(new.run.last_due_time.unwrap_or(first)))
    });
    let expected = expected.iter().map(|(state, first, last)| (*state, at(first), at(last)));
    assert_eq!(Vec::from_iter(runs), Vec::from_iter(expected));
    assert_eq!(locked.next_due, (!next_due.is_empty()).then(|| at(next_due)));
}

#[test]
fn after_an_outage_each_time_within_the_window_runs_and_older_ones_are_missed() {
    let mut late = locked("01:00", "05:10");
    due::record(&mut late);
    let [a, b, c] = ["04:20", "04:40", "05:00"].map(|due| (Pending, due, due));
    assert_runs(&late, &[(Missed, "01:00", "04:00"), a, b, c], "05:20");
}

#[test]
fn by_default_nothing_starts_beside_a_working_session_or_a_pending_run() {
    let mut late = locked("04:20", "05:10");
    late.schedule.set_overlap(Overlap::Unspecified);
    let mut working = Locked { is_working: true, ..late.clone() };
    due::record(&mut late);
    assert_runs(&late, &[(Pending, "04:20", "04:20"), (Overlapped, "04:40", "05:00")], "05:20");
    due::record(&mut working);
    assert_runs(&working, &[(Overlapped, "04:20", "05:00")], "05:20");
}

#[test]
fn the_times_of_a_pause_are_recorded_and_never_run() {
    let mut paused = locked("04:20", "05:10");
    paused.schedule.set_state(ScheduleState::Paused);
    due::change(&mut paused, |schedule| schedule.set_state(ScheduleState::Active));
    assert_runs(&paused, &[(Paused, "04:20", "05:00")], "05:20");
}

#[test]
fn a_backlog_waits_for_pending_runs_and_is_missed_if_the_expression_changes() {
    let mut full = Locked { pending_runs: MAX_PENDING_RUNS - 1, ..locked("04:20", "05:10") };
    due::record(&mut full);
    assert_runs(&full, &[(Pending, "04:20", "04:20")], "04:40");
    due::change(&mut full, |it| *it = schedule("0 * * * *", "UTC"));
    assert_runs(&full, &[(Pending, "04:20", "04:20"), (Missed, "04:40", "05:00")], "06:00");
}

#[test]
fn a_period_includes_its_start_and_not_its_end() {
    let mut bounded = locked("01:00", "09:00");
    let [start_time, end_time] = ["01:00", "02:00"].map(|clock| Some(at(clock).into()));
    bounded.schedule.period = Some(TimeRange { start_time, end_time });
    assert_eq!(Timetable::of(&bounded.schedule).unwrap().after(at("00:00")), Some(at("01:00")));
    due::record(&mut bounded);
    assert_runs(&bounded, &[(Missed, "01:00", "01:40")], "");
}
