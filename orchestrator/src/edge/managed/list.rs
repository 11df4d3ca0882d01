//! Pages, and the filters that several lists take.

use berth_api::v1::TimeRange;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::values;

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Asc,
    Desc,
}

pub fn page(data: impl IntoIterator<Item = Value>, next_page_token: String) -> axum::Json<Value> {
    let next_page = values::non_empty(&next_page_token);
    axum::Json(json!({ "data": Vec::from_iter(data), "next_page": next_page }))
}

/// The query's `created_at[gt]`, `[gte]`, `[lt]` and `[lte]`.
#[derive(Default)]
pub struct Created {
    pub gt: Option<Timestamp>,
    pub gte: Option<Timestamp>,
    pub lt: Option<Timestamp>,
    pub lte: Option<Timestamp>,
}

impl Created {
    pub fn range(self) -> Option<TimeRange> {
        // Stored times are whole microseconds.
        let next = |time: Timestamp| {
            Timestamp::from_microsecond(time.as_microsecond() + 1).unwrap_or(Timestamp::MAX)
        };
        let start = self.gt.map(next).into_iter().chain(self.gte).max();
        let end = self.lte.map(next).into_iter().chain(self.lt).min();
        Some(TimeRange {
            start_time: start.map(values::timestamp),
            end_time: end.map(values::timestamp),
        })
    }
}
