//! A schedule's due times: those of its cron expression, in its time zone and within its period.
//!
//! Daylight saving follows Vixie cron. An expression that names its times of day is due once for each:
//! a skipped time as soon as the clocks have changed, and a repeated one the first time. One with `*`
//! or `/` in its seconds, minutes or hours follows the clock, through a repeated hour too.

use std::ops::Range;

use berth_api::v1::Schedule;
use berth_machine::Time;
use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

use crate::service::checks::{self, Checked};
use crate::service::error::invalid;

const EXPRESSION: &str = "schedule.cron.expression";
const TIME_ZONE: &str = "schedule.cron.time_zone";
const MAX_TEXT_BYTES: usize = 256;
const MIN_INTERVAL_SECONDS: u32 = 10;
const SECOND: i64 = 1_000_000;

pub struct Timetable {
    cron: Cron,
    zone: TimeZone,
    period: Range<i64>,
}

impl Timetable {
    /// `None` if the schedule has no cron expression.
    pub fn parse(schedule: &Schedule) -> Checked<Option<Self>> {
        let Some(written) = &schedule.cron else { return Ok(None) };
        checks::line(EXPRESSION, &written.expression, MAX_TEXT_BYTES)?;
        checks::line(TIME_ZONE, &written.time_zone, MAX_TEXT_BYTES)?;
        let parser = CronParser::builder()
            .seconds(Seconds::Optional)
            .year(Year::Disallowed)
            .fixed_time_rule(FixedTimeRule::NoWildcard);
        let cron = parser.build().parse(&written.expression).map_err(|fault| {
            let example = "write MINUTE HOUR DAY MONTH WEEKDAY, such as \"0 9 * * 1-5\"";
            invalid(EXPRESSION, format!("is {:?}; {example} ({fault})", written.expression))
        })?;
        check_interval(&cron)?;
        let name = if written.time_zone.is_empty() { "UTC" } else { &written.time_zone };
        let Some(zone) = TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()) else {
            let problem = format!("is {name:?}; use an IANA name, such as Europe/Paris");
            return Err(invalid(TIME_ZONE, problem));
        };
        Ok(Some(Self { cron, zone, period: checks::time_range(schedule.period) }))
    }

    /// For a schedule that was checked when it was saved.
    pub fn of(schedule: &Schedule) -> Option<Self> {
        Self::parse(schedule).ok().flatten()
    }

    /// Fails if it will never be due.
    pub fn check_fires(&self, now: Time) -> Checked {
        if self.next_match(now).is_none() {
            return Err(invalid(EXPRESSION, "never matches; check its day and month"));
        }
        if self.after(now).is_none() {
            return Err(invalid("schedule.period", "holds no future due time"));
        }
        Ok(())
    }

    /// The first due time that is later than `time`.
    pub fn after(&self, time: Time) -> Option<Time> {
        let start = Time(time.0.max(self.period.start.saturating_sub(1)));
        self.next_match(start).filter(|due| due.0 < self.period.end)
    }

    /// The last due time from `first`, which is one, up to and including `end`.
    pub fn last(&self, first: Time, end: Time) -> Time {
        let end = self.zoned(Time(end.0.min(self.period.end.saturating_sub(1))));
        let found = end.and_then(|end| self.cron.find_previous_occurrence(&end, true).ok());
        found.map_or(first, |found| first.max(time_of(&found)))
    }

    fn next_match(&self, time: Time) -> Option<Time> {
        Some(time_of(&self.cron.find_next_occurrence(&self.zoned(time)?, false).ok()?))
    }

    /// Rounds down to a whole second, as every due time is.
    fn zoned(&self, time: Time) -> Option<ZonedDateTime> {
        Some(
            Timestamp::from_second(time.0.div_euclid(SECOND))
                .ok()?
                .to_zoned_datetime(self.zone.clone()),
        )
    }
}

fn time_of(zoned: &ZonedDateTime) -> Time {
    Time(zoned.timestamp().as_second() * SECOND)
}

fn check_interval(cron: &Cron) -> Checked {
    let matches = |second: &u32| cron.pattern.second_match(second % 60).unwrap_or(false);
    let seconds = Vec::from_iter((0..120).filter(matches));
    if seconds.windows(2).any(|pair| pair[1] - pair[0] < MIN_INTERVAL_SECONDS) {
        let problem = format!("has seconds that are less than {MIN_INTERVAL_SECONDS} apart");
        return Err(invalid(EXPRESSION, problem));
    }
    Ok(())
}
