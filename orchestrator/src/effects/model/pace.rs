//! How fast calls may start under a rate limit whose size is unknown.
//!
//! A refusal pauses all calls and widens the gap between them. Accepted calls narrow it again, by
//! about as much for every 13, so the gap settles where roughly one call in 14 is refused. That
//! holds for a limit on requests, tokens or concurrency, and when other replicas share it.

use std::time::Duration;

use tokio::time::Instant;

/// Refusals come quickly, so a call that has lasted this long was accepted.
pub const REFUSED_WITHIN: Duration = Duration::from_secs(1);
const FIRST_GAP: Duration = Duration::from_millis(50);
const MIN_GAP: Duration = Duration::from_millis(2);
const MAX_GAP: Duration = Duration::from_secs(2);
/// The pause when the provider names none. It doubles until a call is accepted.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A longer wait may be meant for one large request alone, so another call finds out.
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// After this long with no refusal, the limit no longer binds.
const FORGET_AFTER: Duration = Duration::from_secs(60);

pub struct Pace {
    gap: Duration,
    last_start: Instant,
    pause_start: Instant,
    pause_end: Instant,
    /// Pauses since a call was last accepted.
    pauses: u32,
    /// Calls accepted since the last refusal.
    accepted: u32,
}

impl Pace {
    /// After the first refusal.
    pub fn new(asked: Option<Duration>, now: Instant) -> Self {
        Self {
            gap: FIRST_GAP,
            last_start: now,
            pause_start: now,
            pause_end: now + asked.unwrap_or(FIRST_PAUSE).min(MAX_PAUSE),
            pauses: 1,
            accepted: 0,
        }
    }

    pub fn gap(&self) -> Duration {
        self.gap
    }

    pub fn next_start(&self) -> Instant {
        // While every call is refused, one at a time is enough to find out when that ends.
        let gap = if self.pauses > 1 { self.gap.max(REFUSED_WITHIN) } else { self.gap };
        self.pause_end.max(self.last_start + gap)
    }

    pub fn is_stale(&self, now: Instant) -> bool {
        now >= self.pause_end + FORGET_AFTER
    }

    pub fn started(&mut self, now: Instant) {
        self.last_start = now;
    }

    pub fn accepted(&mut self) {
        self.pauses = 0;
        self.accepted = self.accepted.saturating_add(1);
        let share = f64::from(self.accepted.min(20)) / 200.0;
        self.gap = self.gap.mul_f64(1.0 - share).max(MIN_GAP);
    }

    /// `paced_start` is when the refused call started, if it did so at this pace.
    pub fn refused(&mut self, paced_start: Option<Instant>, asked: Option<Duration>, now: Instant) {
        // Calls that were already on their way do not lengthen the pause.
        if paced_start.is_some_and(|start| start > self.pause_start) {
            self.pause_start = now;
            self.pauses = self.pauses.saturating_add(1);
        }
        // While every call is refused, refusals say nothing about the rate.
        if paced_start.is_some() && self.pauses <= 1 {
            self.gap = self.gap.mul_f64(1.5).min(MAX_GAP);
        }
        self.accepted = 0;
        let usual = FIRST_PAUSE * (1 << self.pauses.saturating_sub(1).min(6));
        self.pause_end = self.pause_end.max(now + asked.unwrap_or(usual).min(MAX_PAUSE));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const CALLS: u32 = 200;

    /// Sends calls until all are accepted. `limit` takes a call's time in seconds, and gives the
    /// wait if it refuses. Returns the refused calls and the seconds taken.
    fn burst(names_wait: bool, mut limit: impl FnMut(f64) -> Option<f64>) -> (u32, f64) {
        let start = Instant::now();
        let (mut now, mut pace) = (start, Pace::new(None, start));
        let (mut waiting, mut refused) = (CALLS, 0);
        // A refusal is known after 0.1 s, and an acceptance after 1 s.
        let (mut refusals, mut acceptances) = (VecDeque::new(), VecDeque::new());
        while waiting > 0 {
            now += Duration::from_millis(1);
            let is_known = |sent: Instant, millis| now >= sent + Duration::from_millis(millis);
            if let Some((sent, wait)) = refusals.pop_front_if(|(sent, _)| is_known(*sent, 100)) {
                pace.refused(Some(sent), names_wait.then(|| Duration::from_secs_f64(wait)), now);
            }
            if acceptances.pop_front_if(|sent| is_known(*sent, 1_000)).is_some() {
                pace.accepted();
            }
            if now < pace.next_start() {
                continue;
            }
            pace.started(now);
            if let Some(wait) = limit((now - start).as_secs_f64()) {
                refused += 1;
                refusals.push_back((now, wait));
            } else {
                waiting -= 1;
                acceptances.push_back(now);
            }
        }
        (refused, (now - start).as_secs_f64())
    }

    fn bucket(per_second: f64, size: f64) -> impl FnMut(f64) -> Option<f64> {
        let (mut tokens, mut last) = (0.0, 0.0);
        move |now| {
            tokens = size.min(tokens + (now - last) * per_second);
            last = now;
            if tokens < 1.0 {
                return Some((1.0 - tokens) / per_second);
            }
            tokens -= 1.0;
            None
        }
    }

    fn window(calls: u32, seconds: f64) -> impl FnMut(f64) -> Option<f64> {
        let (mut used, mut end) = (calls, seconds);
        move |now| {
            if now >= end {
                (used, end) = (0, now + seconds);
            }
            used += 1;
            (used > calls).then_some(end - now)
        }
    }

    fn concurrency(calls: usize, seconds: f64) -> impl FnMut(f64) -> Option<f64> {
        let mut ends = Vec::new();
        move |now| {
            ends.retain(|end| *end > now);
            if ends.len() == calls {
                return Some(1.0);
            }
            ends.push(now + seconds);
            None
        }
    }

    #[test]
    fn any_kind_of_limit_is_used_well_with_few_refusals() {
        for names_wait in [true, false] {
            // Each with the least time that the limit allows.
            let runs = [
                ("slow bucket", burst(names_wait, bucket(1.0, 5.0)), 200.0),
                ("fast bucket", burst(names_wait, bucket(20.0, 20.0)), 10.0),
                ("short window", burst(names_wait, window(10, 1.0)), 20.0),
                ("long window", burst(names_wait, window(50, 60.0)), 240.0),
                ("concurrency", burst(names_wait, concurrency(8, 2.0)), 50.0),
                ("outage", burst(names_wait, |now| (now < 300.0).then_some(10.0)), 300.0),
            ];
            for (name, (refused, seconds), least) in runs {
                assert!(refused <= CALLS / 3, "{name}: {refused} refused");
                assert!(seconds <= least * 2.0, "{name}: {seconds} s");
            }
        }
    }

    #[test]
    fn a_pause_is_as_long_as_asked_up_to_a_minute_and_is_never_shortened() {
        let (now, seconds) = (Instant::now(), Duration::from_secs);
        let mut pace = Pace::new(Some(seconds(7)), now);
        pace.refused(None, Some(seconds(1)), now);
        assert_eq!(pace.next_start(), now + seconds(7));
        pace.refused(None, Some(seconds(3_600)), now);
        assert_eq!(pace.next_start(), now + seconds(60));
        assert!(!pace.is_stale(now + seconds(119)) && pace.is_stale(now + seconds(120)));
    }
}
