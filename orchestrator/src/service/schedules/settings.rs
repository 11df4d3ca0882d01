//! Checks a schedule's own fields, and applies an update to them.

use std::time::Duration;

use berth_api::v1::{
    CreateSessionRequest, Overlap, Schedule, ScheduleState, UpdateScheduleRequest,
};

use super::fields;
use super::timetable::Timetable;
use crate::clock;
use crate::service::checks::{self, Checked};
use crate::service::error::invalid;

const MAX_NAME_BYTES: usize = 256;
const MAX_DESCRIPTION_BYTES: usize = 8 << 10;
const MIN_CATCH_UP_WINDOW: Duration = Duration::from_secs(60);
const MAX_CATCH_UP_WINDOW: Duration = Duration::from_secs(7 * 24 * 60 * 60);
const MAX_MASK_PATHS: usize = 64;
/// The years 1970 to 9999.
const PERIOD_SECONDS: std::ops::RangeInclusive<i64> = 0..=253_402_300_799;

/// The fields that a client sets, apart from the id and the labels.
const SETTINGS: [&str; 7] =
    ["name", "description", "template", "cron", "period", "overlap", "catch_up_window"];

/// An active schedule with the settings of `given`. Its template is yet to be checked.
pub fn new(schedule_id: String, given: Schedule) -> Checked<Schedule> {
    let mut schedule = Schedule {
        schedule_id,
        state: ScheduleState::Active.into(),
        labels: given.labels.clone(),
        ..Default::default()
    };
    fields::copy(&given, &mut schedule, &SETTINGS);
    checks::labels(&schedule.labels)?;
    check(&schedule)?;
    Ok(schedule)
}

pub fn check_fires(schedule: &Schedule) -> Checked {
    Timetable::parse(schedule)?.map_or(Ok(()), |timetable| timetable.check_fires(clock::now()))
}

fn check(schedule: &Schedule) -> Checked {
    checks::line("schedule.name", &schedule.name, MAX_NAME_BYTES)?;
    checks::size("schedule.description", schedule.description.len(), MAX_DESCRIPTION_BYTES)?;
    checks::known::<Overlap>("schedule.overlap", schedule.overlap)?;
    let period = schedule.period.unwrap_or_default();
    for time in period.start_time.into_iter().chain(period.end_time) {
        if !PERIOD_SECONDS.contains(&time.seconds) || !(0..1_000_000_000).contains(&time.nanos) {
            return Err(invalid("schedule.period", "has a time outside the years 1970 to 9999"));
        }
    }
    let field = "schedule.catch_up_window";
    let window =
        berth_shared::duration::positive(field, schedule.catch_up_window, MAX_CATCH_UP_WINDOW)?;
    if window.is_some_and(|window| window < MIN_CATCH_UP_WINDOW) {
        return Err(invalid(field, "is too short; use at least 1m, or leave it unset"));
    }
    Ok(())
}

/// A checked `UpdateScheduleRequest`.
pub struct Update {
    values: Schedule,
    own_fields: Vec<String>,
    template_fields: Vec<String>,
    remove_labels: Vec<String>,
}

impl Update {
    pub fn parse(request: UpdateScheduleRequest) -> Checked<Self> {
        let values = request.schedule.ok_or_else(|| invalid("schedule", "is required"))?;
        let mut paths = request.update_mask.unwrap_or_default().paths;
        checks::count("update_mask", paths.len(), MAX_MASK_PATHS)?;
        if paths.is_empty() {
            let values = fields::reflect(&values);
            let set = SETTINGS.into_iter().filter(|name| values.has_field_by_name(name));
            paths = set.map(String::from).collect();
        }
        let (mut own_fields, mut template_fields) = (Vec::new(), Vec::new());
        for path in paths {
            match path.strip_prefix("template.") {
                None if SETTINGS.contains(&&*path) => own_fields.push(path),
                Some(name) if fields::exists::<CreateSessionRequest>(name) => {
                    template_fields.push(name.to_owned());
                }
                _ => {
                    let names = SETTINGS.join(", ");
                    let problem = format!("has {path:.100}; use {names} or template.FIELD");
                    return Err(invalid("update_mask", problem));
                }
            }
        }
        Ok(Self { values, own_fields, template_fields, remove_labels: request.remove_labels })
    }

    pub fn schedule_id(&self) -> &str {
        &self.values.schedule_id
    }

    pub fn changes_template(&self) -> bool {
        self.replaces_template() || !self.template_fields.is_empty()
    }

    pub fn keeps_part_of_template(&self) -> bool {
        self.changes_template() && !self.replaces_template()
    }

    fn replaces_template(&self) -> bool {
        self.own_fields.iter().any(|name| name == "template")
    }

    pub fn apply(&self, schedule: &mut Schedule) -> Checked {
        fields::copy(&self.values, schedule, &self.own_fields);
        if self.keeps_part_of_template() {
            let none = CreateSessionRequest::default();
            let values = self.values.template.as_ref().unwrap_or(&none);
            let template = schedule.template.get_or_insert_default();
            fields::copy(values, template, &self.template_fields);
        }
        checks::patch_labels(&mut schedule.labels, &self.values.labels, &self.remove_labels)?;
        check(schedule)
    }
}
