//! Makes the calls that share a rate limit back off together, and take turns.
//!
//! A queue exists only from a refusal until a minute has passed without one. It is in this replica's
//! memory, and losing it costs only a few more refusals. A call's place is the time since which it
//! has waited, which the log holds, so it can leave to report its wait and return to the same place.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use berth_machine::{OUTAGE_TIMEOUT, Time};
use berth_provider::{Failure, TenantKey};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::pace::{Pace, REFUSED_WITHIN};
use crate::clock;

/// Clients choose the names of models. Calls under any further limit back off on their own.
const MAX_QUEUES: usize = 1_024;

/// What a provider counts calls by.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RateLimit {
    /// `PROVIDER/MODEL`.
    pub model: String,
    /// The key that is used, if it is not the operator's.
    pub tenant_key: Option<TenantKey>,
}

#[derive(Default)]
pub struct Queues {
    queues: Mutex<HashMap<RateLimit, Queue>>,
    arrivals: AtomicU64,
}

struct Queue {
    pace: Pace,
    /// Only the first watches the clock. Each of the others is woken when it becomes the first.
    waiting: BTreeMap<Place, Arc<Notify>>,
    last_reply_time: Option<Time>,
}

/// Since when a call has waited, and a number that breaks ties.
type Place = (Time, u64);

/// Permission to make one call.
pub struct Permit<'a> {
    queues: &'a Queues,
    limit: &'a RateLimit,
    /// When the call left the queue, if there was one.
    paced_start: Option<Instant>,
}

/// A call whose turn has not come yet.
#[derive(Debug)]
pub struct StillQueued {
    pub ahead: usize,
    /// How long until any call may start.
    pub pause: Duration,
    /// How long until this one may, at the present pace.
    pub estimate: Duration,
    pub last_reply_time: Option<Time>,
}

impl Queues {
    /// Waits for the call's turn, for at most `timeout`. Dropping the future leaves the queue.
    pub async fn wait<'a>(
        &'a self,
        limit: &'a RateLimit,
        since: Time,
        timeout: Duration,
    ) -> Result<Permit<'a>, StillQueued> {
        let permit = |paced_start| Ok(Permit { queues: self, limit, paced_start });
        let Some(waiter) = self.join(limit, since) else { return permit(None) };
        let deadline = Instant::now() + timeout;
        loop {
            let wake_at = {
                let mut queues = self.queues.lock();
                let Some(queue) = queues.get_mut(limit) else { return permit(None) };
                let (now, next_start) = (Instant::now(), queue.pace.next_start());
                let is_first = queue.waiting.keys().next() == Some(&waiter.place);
                if is_first && now >= next_start {
                    queue.pace.started(now);
                    return permit(Some(now));
                }
                if now >= deadline || next_start > deadline {
                    return Err(queue.report(waiter.place, now));
                }
                if is_first { next_start } else { deadline }
            };
            timeout_at(wake_at, waiter.wake.notified()).await.ok();
        }
    }

    fn join<'a>(&'a self, limit: &'a RateLimit, since: Time) -> Option<Waiter<'a>> {
        let mut queues = self.queues.lock();
        let queue = queues.get_mut(limit)?;
        if queue.is_stale(Instant::now()) {
            queues.remove(limit);
            return None;
        }
        let place = (since, self.arrivals.fetch_add(1, Ordering::Relaxed));
        let wake = Arc::new(Notify::new());
        queue.waiting.insert(place, wake.clone());
        Some(Waiter { queues: self, limit, place, wake })
    }

    fn update(&self, limit: &RateLimit, change: impl FnOnce(&mut Queue)) {
        if let Some(queue) = self.queues.lock().get_mut(limit) {
            change(queue);
        }
    }
}

impl Queue {
    fn is_stale(&self, now: Instant) -> bool {
        self.waiting.is_empty() && self.pace.is_stale(now)
    }

    fn report(&self, place: Place, now: Instant) -> StillQueued {
        let ahead = self.waiting.range(..place).count();
        let pause = self.pace.next_start().saturating_duration_since(now);
        let estimate = pause + self.pace.gap().mul_f64(ahead as f64);
        StillQueued { ahead, pause, estimate, last_reply_time: self.last_reply_time }
    }
}

struct Waiter<'a> {
    queues: &'a Queues,
    limit: &'a RateLimit,
    place: Place,
    wake: Arc<Notify>,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.queues.update(self.limit, |queue| {
            queue.waiting.remove(&self.place);
            if let Some(first) = queue.waiting.values().next() {
                first.notify_one();
            }
        });
    }
}

impl Permit<'_> {
    pub fn limit(&self) -> &RateLimit {
        self.limit
    }

    /// Makes the call, and sets the pace by how it goes.
    pub async fn call<T>(
        self,
        call: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let accept = || self.queues.update(self.limit, |queue| queue.pace.accepted());
        let mut call = std::pin::pin!(call);
        let result = match self.paced_start {
            None => call.await,
            Some(start) => match timeout_at(start + REFUSED_WITHIN, &mut call).await {
                Ok(result) => result.inspect(|_| accept()),
                Err(_elapsed) => {
                    accept();
                    call.await
                }
            },
        };
        match &result {
            Ok(_) => {
                self.queues.update(self.limit, |queue| queue.last_reply_time = Some(clock::now()))
            }
            // Calls that would be told to wait this long should fail at once, not queue for that.
            Err(failure) if failure.retry_after > Some(OUTAGE_TIMEOUT) => {}
            Err(failure) if failure.is_rate_limit => self.refused(failure.retry_after),
            Err(_) => {}
        }
        result
    }

    fn refused(&self, asked: Option<Duration>) {
        let (mut queues, now) = (self.queues.queues.lock(), Instant::now());
        if let Some(queue) = queues.get_mut(self.limit) {
            return queue.pace.refused(self.paced_start, asked, now);
        }
        queues.retain(|_, queue| !queue.is_stale(now));
        if queues.len() < MAX_QUEUES {
            let pace = Pace::new(asked, now);
            let queue = Queue { pace, waiting: BTreeMap::new(), last_reply_time: None };
            queues.insert(self.limit.clone(), queue);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::join_all;

    use super::*;

    const LONG: Duration = Duration::from_secs(30);

    fn limit(model: &str, key: Option<&str>) -> RateLimit {
        RateLimit { model: model.into(), tenant_key: key.map(|key| TenantKey(key.into())) }
    }

    fn refuse(queues: &Queues, limit: &RateLimit, asked: Duration) {
        Permit { queues, limit, paced_start: None }.refused(Some(asked));
    }

    #[tokio::test]
    async fn a_refusal_holds_back_only_the_same_model_and_key() {
        let (queues, limited) = (Queues::default(), limit("a/m", None));
        refuse(&queues, &limited, LONG * 2);
        let queued = queues.wait(&limited, Time(0), LONG).now_or_never().unwrap().err().unwrap();
        assert!(queued.pause > LONG, "{queued:?}");
        for other in [limit("a/n", None), limit("b/m", None), limit("a/m", Some("own"))] {
            assert!(queues.wait(&other, Time(0), LONG).now_or_never().unwrap().is_ok());
        }
        assert_eq!(queues.queues.lock().len(), 1);
    }

    #[tokio::test]
    async fn the_longest_wait_goes_first_and_a_call_that_leaves_blocks_none() {
        let (queues, limit) = (Queues::default(), limit("a/m", None));
        refuse(&queues, &limit, Duration::ZERO);
        let first = queues.join(&limit, Time(0));
        let order = Mutex::new(Vec::new());
        let calls = join_all([3, 1, 2].map(async |since| {
            queues.wait(&limit, Time(since), LONG).await.unwrap();
            order.lock().push(since);
        }));
        tokio::join!(biased; calls, async { drop(first) });
        assert_eq!(*order.lock(), [1, 2, 3]);
    }

    #[tokio::test]
    async fn the_number_of_queues_is_bounded() {
        let queues = Queues::default();
        for number in 0..=MAX_QUEUES {
            refuse(&queues, &limit(&number.to_string(), None), LONG);
        }
        assert_eq!(queues.queues.lock().len(), MAX_QUEUES);
    }
}
