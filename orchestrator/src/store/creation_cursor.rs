//! The cursor of a list that is in order of creation.

use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;

use berth_machine::Time;

/// The id orders the items that were created at the same time.
pub struct CreationCursor {
    pub time: Time,
    pub id: String,
}

impl CreationCursor {
    pub fn new(create_time: Option<prost_types::Timestamp>, id: &str) -> Self {
        Self { time: create_time.unwrap_or_default().into(), id: id.into() }
    }

    /// The time and id that every item of a page is below, in a list that is newest first.
    pub(super) fn bound(after: Option<&Self>) -> (i64, &str) {
        after.map_or((i64::MAX, ""), |it| (it.time.0, it.id.as_str()))
    }
}

impl fmt::Display for CreationCursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.time.0, self.id)
    }
}

impl FromStr for CreationCursor {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        let (time, id) = text.split_once('/').unwrap_or_default();
        Ok(Self { time: Time(time.parse()?), id: id.into() })
    }
}
