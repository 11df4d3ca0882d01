//! Instants as the log records them, and a turn's clock. Arithmetic saturates and never panics.

use std::ops::Add;
use std::time::Duration;

use prost_types::Timestamp;

/// Microseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub i64);

impl Time {
    /// Zero if `earlier` is later, as it can be when replicas' clocks differ.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }

    pub fn before(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(micros(span)))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(micros(span)))
    }
}

impl From<Timestamp> for Time {
    fn from(time: Timestamp) -> Self {
        Self(time.seconds.saturating_mul(1_000_000).saturating_add(i64::from(time.nanos / 1_000)))
    }
}

impl From<Time> for Timestamp {
    fn from(time: Time) -> Self {
        Self {
            seconds: time.0.div_euclid(1_000_000),
            nanos: time.0.rem_euclid(1_000_000) as i32 * 1_000,
        }
    }
}

fn micros(span: Duration) -> i64 {
    span.as_micros().try_into().unwrap_or(i64::MAX)
}

/// The duration, if it is set and positive.
pub(crate) fn span(duration: Option<prost_types::Duration>) -> Option<Duration> {
    let positive = duration.filter(|span| span.seconds >= 0 && span.nanos >= 0)?;
    Duration::try_from(positive).ok().filter(|span| !span.is_zero())
}

/// A turn's clock, which stops while the turn waits for a client.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Stopwatch {
    worked: Duration,
    running_since: Option<Time>,
}

impl Stopwatch {
    pub fn mark(&mut self, now: Time, is_running: bool) {
        self.worked += self.running_since.map(|since| now.since(since)).unwrap_or_default();
        self.running_since = is_running.then_some(now);
    }

    /// As of the last mark.
    pub fn worked(&self) -> Duration {
        self.worked
    }

    pub fn deadline(&self, limit: Duration) -> Option<Time> {
        Some(self.running_since? + limit.saturating_sub(self.worked))
    }
}
