//! An execution's timeout. It counts the program's own time: not the time that it is held back for
//! its owner to read, nor the time that a cell waits for a tool.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{Execution, Stop};

/// A shorter wait is the pace of the connection and not of the reader. It counts, or a program that
/// prints without end would outlive its timeout many times over.
const MIN_HOLD: Duration = Duration::from_millis(50);

/// How long the program has been held back for its owner.
#[derive(Default)]
pub struct Holds {
    /// Both streams can be held at once.
    open: u32,
    since: Option<Instant>,
    earlier: Duration,
}

impl Holds {
    fn current(&self) -> Duration {
        let waited = self.since.map(|since| since.elapsed()).unwrap_or_default();
        if waited < MIN_HOLD { Duration::ZERO } else { waited }
    }

    fn total(&self) -> Duration {
        self.earlier + self.current()
    }
}

/// The program is held back until this is dropped.
pub struct Hold<'a>(&'a Execution);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.update(|state| {
            let holds = &mut state.holds;
            holds.open -= 1;
            if holds.open == 0 {
                holds.earlier = holds.total();
                holds.since = None;
            }
        });
    }
}

impl Execution {
    pub(super) fn hold(&self) -> Hold<'_> {
        self.update(|state| {
            state.holds.open += 1;
            state.holds.since.get_or_insert_with(Instant::now);
        });
        Hold(self)
    }

    /// Resolves once the program has been held back this long in all.
    pub async fn held_for(&self, limit: Duration) {
        while self.held() < limit {
            self.wait_for(|state| state.holds.since).await;
            tokio::time::sleep(limit.saturating_sub(self.held()).max(MIN_HOLD)).await;
        }
    }

    /// Starts the clock.
    pub async fn stopped_or_timed_out(&self) {
        let Some(mut left) = self.timeout else { return self.stopped().await };
        while !self.is_stopped() {
            let (start, held_before) = (Instant::now(), self.held());
            let asks = self.wait_for(|state| {
                (state.stop.is_some() || state.requests.open.is_some()).then_some(())
            });
            let _elapsed = timeout(left, asks).await;
            let held = self.held().saturating_sub(held_before);
            left = (left + held).saturating_sub(start.elapsed());
            if left.is_zero() {
                return self.stop(Stop::TimedOut);
            }
            let runs_again = self.wait_for(|state| {
                let runs = state.requests.open.is_none() && state.holds.current().is_zero();
                (runs || state.stop.is_some()).then_some(())
            });
            runs_again.await;
        }
    }

    fn held(&self) -> Duration {
        self.state.borrow().holds.total()
    }
}
