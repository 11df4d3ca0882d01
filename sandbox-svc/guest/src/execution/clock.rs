//! An execution's timeout. It counts only the time that the program can run. The clock stops while
//! the program is blocked because its owner is slow to read its output, and while a cell waits for
//! a tool call.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{Execution, Stop};

/// A shorter stall is due to the connection's speed rather than the reader's, and still counts
/// against the timeout. Otherwise a program that prints endlessly would run far past its timeout.
const MIN_STALL: Duration = Duration::from_millis(50);

/// How long the program has been stalled, waiting for its owner to read.
#[derive(Default)]
pub struct Stalls {
    /// The number of stalls in progress. Both streams can stall at once.
    open: u32,
    since: Option<Instant>,
    earlier: Duration,
}

impl Stalls {
    fn current(&self) -> Duration {
        let waited = self.since.map(|since| since.elapsed()).unwrap_or_default();
        if waited < MIN_STALL { Duration::ZERO } else { waited }
    }

    fn total(&self) -> Duration {
        self.earlier + self.current()
    }
}

/// The program counts as stalled until this is dropped.
pub struct StallGuard<'a>(&'a Execution);

impl Drop for StallGuard<'_> {
    fn drop(&mut self) {
        self.0.update(|state| {
            let stalls = &mut state.stalls;
            stalls.open -= 1;
            if stalls.open == 0 {
                stalls.earlier = stalls.total();
                stalls.since = None;
            }
        });
    }
}

impl Execution {
    pub(super) fn begin_stall(&self) -> StallGuard<'_> {
        self.update(|state| {
            state.stalls.open += 1;
            state.stalls.since.get_or_insert_with(Instant::now);
        });
        StallGuard(self)
    }

    /// Resolves once the program has been stalled for this long in total.
    pub async fn stalled_for(&self, limit: Duration) {
        while self.stalled() < limit {
            self.wait_for(|state| state.stalls.since).await;
            tokio::time::sleep(limit.saturating_sub(self.stalled()).max(MIN_STALL)).await;
        }
    }

    /// Starts the timeout, and resolves when it expires or the execution is stopped.
    pub async fn stopped_or_timed_out(&self) {
        let Some(mut left) = self.timeout else { return self.stopped().await };
        while !self.is_stopped() {
            let start = Instant::now();
            let stalled_before = self.stalled();
            let stops_or_calls_tool = self.wait_for(|state| {
                (state.stop.is_some() || state.requests.open.is_some()).then_some(())
            });
            let _elapsed = timeout(left, stops_or_calls_tool).await;
            let stalled = self.stalled().saturating_sub(stalled_before);
            left = (left + stalled).saturating_sub(start.elapsed());
            if left.is_zero() {
                return self.stop(Stop::TimedOut);
            }
            let runs_again = self.wait_for(|state| {
                let runs = state.requests.open.is_none() && state.stalls.current().is_zero();
                (runs || state.stop.is_some()).then_some(())
            });
            runs_again.await;
        }
    }

    fn stalled(&self) -> Duration {
        self.state.borrow().stalls.total()
    }
}
