//! Tells the model the date.
//!
//! The system prompt has the day on which the session began. A later day comes as a notice, which
//! leaves the cached prefix alone.

#[cfg(test)]
mod tests;

use berth_api::v1::event::Kind;
use prost_types::Timestamp;

use crate::core::feature::Sections;
use crate::core::notice::notice_ahead;
use crate::core::slots::slot;
use crate::core::{Boundary, Entry, Feature, Ruling, State, Time, Turn};

const TOPIC: &str = "date";
const DAY_SECONDS: i64 = 24 * 60 * 60;
/// From the weekday of day 0.
const WEEKDAYS: [&str; 7] =
    ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];

pub(crate) struct Date;

/// Days since the Unix epoch, in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Day(i64);

#[derive(Clone, Debug, Default, PartialEq)]
struct Calendar {
    first: Day,
    today: Day,
}
slot!(Calendar, Lineage);

/// The day of the latest notice.
#[derive(Clone, Debug, Default, PartialEq)]
struct Told(Option<Day>);
slot!(Told, Conversation);

impl Feature for Date {
    fn apply(&self, state: &mut State, Entry { kind, time, .. }: Entry) {
        let day = Day::of(time);
        let calendar = state.get_mut::<Calendar>();
        // Replicas' clocks differ, and the date must not go back around midnight.
        calendar.today = calendar.today.max(day);
        let today = calendar.today;
        match kind {
            Kind::SessionCreated(_) => calendar.first = day,
            Kind::NoticeAdded(notice) if notice.topic == TOPIC => {
                *state.get_mut() = Told(Some(today))
            }
            _ => {}
        }
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        let Calendar { first, today } = state.get();
        let is_due = state.get::<Told>().0.unwrap_or(*first) != *today;
        if at == Boundary::BeforeModelCall && is_due && turn.catalog(state).offers_tools() {
            Ruling::Emit(vec![notice_ahead(TOPIC, today.announcement())])
        } else {
            Ruling::Pass
        }
    }

    fn system_prompt(&self, state: &State, turn: &Turn, sections: &mut Sections) {
        if turn.catalog(state).offers_tools() {
            let first = state.get::<Calendar>().first;
            sections.main.push(format!("The date is {first}, until you are told of a later one."));
        }
    }

    fn reminders(&self, state: &State, sections: &mut Sections) {
        sections.main.extend(state.get::<Told>().0.map(Day::announcement));
    }
}

impl Day {
    fn of(time: Time) -> Self {
        Self(Timestamp::from(time).seconds.div_euclid(DAY_SECONDS))
    }

    fn announcement(self) -> String {
        format!("The date is now {self}.")
    }
}

impl std::fmt::Display for Day {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let midnight = Timestamp { seconds: self.0 * DAY_SECONDS, nanos: 0 }.to_string();
        let date = midnight.split('T').next().unwrap_or_default();
        write!(out, "{} {date} (UTC)", WEEKDAYS[self.0.rem_euclid(7) as usize])
    }
}
