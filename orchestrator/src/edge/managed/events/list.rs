//! Lists events, oldest or newest first. A page reads the log only from the last point of rest
//! before it.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use berth_shared::page;
use futures::TryStreamExt;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::content;
use super::log::{Log, Target};
use super::translate::Translated;
use crate::edge::managed::extract::{Call, Path, Query};
use crate::edge::managed::list::{self, Created, Order};
use crate::edge::managed::{Reply, Result};

/// A page ends early at about this size.
const MAX_PAGE_BYTES: usize = 16 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Params {
    #[serde(default)]
    limit: i32,
    #[serde(default)]
    page: String,
    order: Option<Order>,
    #[serde(default)]
    types: Vec<String>,
    #[serde(rename = "created_at[gt]")]
    gt: Option<Timestamp>,
    #[serde(rename = "created_at[gte]")]
    gte: Option<Timestamp>,
    #[serde(rename = "created_at[lt]")]
    lt: Option<Timestamp>,
    #[serde(rename = "created_at[lte]")]
    lte: Option<Timestamp>,
}

/// An event's place: the entry of the log that gave it, and its index among that entry's events.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position(i64, usize);

struct Filter {
    types: Vec<String>,
    /// Seconds and nanoseconds.
    times: Range<(i64, i32)>,
}

/// The events that a page may hold, and whether there are others after them.
struct Found {
    events: Vec<(Position, Value)>,
    has_more: bool,
}

pub async fn list(call: Call, Path(target): Path<Target>, Query(params): Query<Params>) -> Reply {
    let Params { limit, page, order, types, gt, gte, lt, lte } = params;
    let (size, cursor) = (page::size(limit)?, page::cursor::<Position>(&page)?);
    let range = Created { gt, gte, lt, lte }.range().unwrap_or_default();
    let bound = |time: Option<prost_types::Timestamp>, open| {
        time.map_or((open, 0), |it| (it.seconds, it.nanos))
    };
    let filter =
        Filter { types, times: bound(range.start_time, i64::MIN)..bound(range.end_time, i64::MAX) };
    let log = Log::open(call, target).await?;

    let found = match order {
        Some(Order::Desc) => newest(&log, &filter, cursor, size).await?,
        Some(Order::Asc) | None => oldest(&log, &filter, cursor, size).await?,
    };
    let mut has_more = found.has_more;
    let (mut events, mut bytes, mut last) = (Vec::new(), 0, None);
    for (position, mut event) in found.events {
        if bytes > MAX_PAGE_BYTES {
            has_more = true;
            break;
        }
        content::fill_in_blobs(&log, &mut event).await?;
        bytes += event.to_string().len();
        events.push(event);
        last = Some(position);
    }
    let next_page = if has_more { last.map(page::token) } else { None };
    Ok(list::page(events, next_page.unwrap_or_default()))
}

async fn oldest(
    log: &Log,
    filter: &Filter,
    after: Option<Position>,
    count: usize,
) -> Result<Found> {
    let after = after.unwrap_or(Position(0, 0));
    let mut events = Box::pin(translated(log, log.rest_before(after.0).await?, log.head));
    let (mut found, mut bytes) = (Vec::new(), 0);
    while let Some((position, event)) = events.try_next().await? {
        if position > after && filter.matches(&event) {
            if found.len() == count || bytes > MAX_PAGE_BYTES {
                return Ok(Found { events: found, has_more: true });
            }
            bytes += event.body.to_string().len();
            found.push((position, event.body));
        }
    }
    Ok(Found { events: found, has_more: false })
}

/// Goes back from one point of rest to the one before, and translates each stretch forwards.
async fn newest(
    log: &Log,
    filter: &Filter,
    before: Option<Position>,
    count: usize,
) -> Result<Found> {
    let before = before.unwrap_or(Position(i64::MAX, 0));
    let (mut found, mut end) = (Vec::new(), before.0.min(log.head));
    let (mut bytes, mut has_more) = (0, false);
    let fits =
        |events: usize, bytes: usize| events <= 1 || (events <= count && bytes <= MAX_PAGE_BYTES);
    while end > 0 && !has_more {
        let start = log.rest_before(end).await?;
        let mut events = Box::pin(translated(log, start, end));
        let mut latest = VecDeque::<(Position, Value)>::new();
        while let Some((position, event)) = events.try_next().await? {
            if position < before && filter.matches(&event) {
                bytes += event.body.to_string().len();
                latest.push_front((position, event.body));
            }
            while !fits(found.len() + latest.len(), bytes)
                && let Some((_, dropped)) = latest.pop_back()
            {
                bytes -= dropped.to_string().len();
                has_more = true;
            }
        }
        found.extend(latest);
        end = start;
    }
    Ok(Found { events: found, has_more })
}

/// The events of a stretch of the log. A message is listed where it was delivered, or else last.
fn translated(
    log: &Log,
    start: i64,
    end: i64,
) -> impl futures::Stream<Item = Result<(Position, Translated)>> {
    async_stream::try_stream! {
        let mut translator = log.translator();
        let mut entries = Box::pin(log.between(start, end));
        let mut next = Position(start, 0);
        while let Some(entry) = entries.try_next().await? {
            next = Position(entry.sequence, 0);
            for event in translator.take(entry).into_iter().filter(|event| event.time.is_some()) {
                yield (next, event);
                next.1 += 1;
            }
        }
        if end == log.head {
            for event in translator.queued() {
                yield (next, event);
                next.1 += 1;
            }
        }
    }
}

impl Filter {
    fn matches(&self, event: &Translated) -> bool {
        // A queued message will be processed at some later time.
        let time = event.time.map_or((i64::MAX - 1, 0), |time| (time.seconds, time.nanos));
        self.times.contains(&time)
            && (self.types.is_empty() || self.types.iter().any(|kind| event.body["type"] == **kind))
    }
}

impl fmt::Display for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

impl FromStr for Position {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (sequence, index) = text.split_once('.').unwrap_or_default();
        Ok(Self(sequence.parse()?, index.parse()?))
    }
}
