//! Keeps credentials, and fetches new ones before they expire.
//!
//! One caller fetches at a time. The others go on with the old credentials while those are valid,
//! and otherwise share that caller's result, so a burst of calls makes one request.

use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::{FetchError, with_timeout};

/// How long before they expire credentials are replaced, or half of their life if that is less.
const REFRESH_MARGIN: Duration = Duration::from_secs(300);
/// How long credentials that are still valid are used after a failed refresh, before the next.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Cache<T> {
    held: Mutex<Option<Held<T>>>,
    /// Locked during a fetch. Holds the last failure and its time.
    fetching: tokio::sync::Mutex<Option<(Instant, FetchError)>>,
}

#[derive(Clone)]
struct Held<T> {
    value: T,
    fetched_at: Instant,
    /// By the wall clock, which unlike `Instant` goes on while the machine sleeps.
    expires_at: Option<SystemTime>,
    refresh_at: Option<SystemTime>,
    /// Callers wait for its replacement. It is kept, since the refusal may have been of one model.
    is_refused: bool,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { held: Mutex::default(), fetching: tokio::sync::Mutex::default() }
    }
}

impl<T: Clone> Cache<T> {
    /// `fetch` gives new credentials, and when they expire. It is awaited only if they are needed.
    pub async fn get(
        &self,
        fetch: impl Future<Output = Result<(T, Option<SystemTime>), FetchError>>,
    ) -> Result<T, FetchError> {
        let start = Instant::now();
        let mut last_failure = match (self.fetching.try_lock(), self.valid()) {
            (Ok(guard), _) => guard,
            (Err(_), Some(held)) if !held.is_refused => return Ok(held.value),
            (Err(_), _) => self.fetching.lock().await,
        };
        if let Some(held) = self.valid()
            && !held.is_refused
            && is_future(held.refresh_at)
        {
            return Ok(held.value);
        }
        if let Some((time, failure)) = &*last_failure
            && *time > start
        {
            return Err(failure.clone());
        }

        match (with_timeout(fetch).await, self.valid()) {
            (Ok((value, expires_at)), _) => {
                let refresh_at = expires_at.map(|expiry| refresh_time(SystemTime::now(), expiry));
                let fetched_at = Instant::now();
                *self.held.lock() = Some(Held {
                    value: value.clone(),
                    fetched_at,
                    expires_at,
                    refresh_at,
                    is_refused: false,
                });
                Ok(value)
            }
            (Err(_), Some(held)) => {
                let refresh_at = Some(SystemTime::now() + RETRY_INTERVAL);
                *self.held.lock() = Some(Held { refresh_at, is_refused: false, ..held.clone() });
                Ok(held.value)
            }
            (Err(failure), None) => {
                *last_failure = Some((Instant::now(), failure.clone()));
                Err(failure)
            }
        }
    }

    pub fn refused(&self, time: Instant) {
        if let Some(held) = &mut *self.held.lock() {
            held.is_refused |= held.fetched_at <= time;
        }
    }

    fn valid(&self) -> Option<Held<T>> {
        self.held.lock().clone().filter(|held| is_future(held.expires_at))
    }
}

/// `None` is never.
fn is_future(time: Option<SystemTime>) -> bool {
    time.is_none_or(|time| SystemTime::now() < time)
}

fn refresh_time(now: SystemTime, expiry: SystemTime) -> SystemTime {
    let life = expiry.duration_since(now).unwrap_or_default();
    expiry - REFRESH_MARGIN.min(life / 2)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);
    type Fetched = Result<(u32, Option<SystemTime>), FetchError>;

    async fn issue(token: u32) -> Fetched {
        tokio::task::yield_now().await;
        Ok((token, Some(SystemTime::now() + HOUR)))
    }

    async fn fail(count: &Cell<u32>) -> Fetched {
        count.set(count.get() + 1);
        tokio::time::sleep(Duration::from_millis(1)).await;
        Err(FetchError::refused("no"))
    }

    async fn due_for_refresh() -> Cache<u32> {
        let cache = Cache::default();
        cache.get(issue(1)).await.unwrap();
        cache.held.lock().as_mut().unwrap().refresh_at = Some(SystemTime::UNIX_EPOCH);
        cache
    }

    #[test]
    fn credentials_are_replaced_five_minutes_early_or_half_way() {
        let now = SystemTime::UNIX_EPOCH + HOUR;
        let after = |seconds| now + Duration::from_secs(seconds);
        assert_eq!(refresh_time(now, after(3600)), after(3300));
        assert_eq!(refresh_time(now, after(60)), after(30));
        assert_eq!(refresh_time(after(1), now), now);
    }

    #[tokio::test]
    async fn a_burst_shares_one_fetch_and_its_failure() {
        let (cache, count) = (Cache::default(), Cell::new(0));
        let (first, second) = tokio::join!(cache.get(fail(&count)), cache.get(fail(&count)));
        assert!(first.is_err() && second.is_err() && count.get() == 1);
        let (first, second) = tokio::join!(cache.get(issue(1)), cache.get(issue(2)));
        assert_eq!(first.unwrap(), second.unwrap());
    }

    #[tokio::test]
    async fn calls_do_not_wait_for_an_early_refresh() {
        let cache = due_for_refresh().await;
        let (first, second) = tokio::join!(cache.get(issue(2)), cache.get(issue(3)));
        assert_eq!([first.unwrap(), second.unwrap()], [2, 1]);
        assert_eq!(cache.get(issue(4)).await.unwrap(), 2);
    }

    #[tokio::test]
    async fn a_failed_refresh_keeps_the_old_credentials_until_they_expire() {
        let (cache, count) = (due_for_refresh().await, Cell::new(0));
        assert_eq!(cache.get(fail(&count)).await.unwrap(), 1);
        assert_eq!((cache.get(fail(&count)).await.unwrap(), count.get()), (1, 1));
        cache.held.lock().as_mut().unwrap().expires_at = Some(SystemTime::UNIX_EPOCH);
        assert!(cache.get(fail(&count)).await.is_err());
    }

    #[tokio::test]
    async fn a_late_refusal_does_not_drop_newer_credentials() {
        let (cache, before) = (Cache::default(), Instant::now() - Duration::from_millis(1));
        cache.get(issue(1)).await.unwrap();
        cache.refused(before);
        assert_eq!(cache.get(issue(2)).await.unwrap(), 1);
        cache.refused(Instant::now());
        assert_eq!(cache.get(issue(3)).await.unwrap(), 3);
    }

    #[tokio::test]
    async fn refused_credentials_are_still_used_if_no_others_can_be_had() {
        let (cache, count) = (Cache::default(), Cell::new(0));
        cache.get(issue(1)).await.unwrap();
        cache.refused(Instant::now());
        assert_eq!((cache.get(fail(&count)).await.unwrap(), count.get()), (1, 1));
    }
}
