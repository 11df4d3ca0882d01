//! Each tenant's rate limit on this replica. A tenant may make one second's worth of calls in a
//! burst, and unused calls do not accumulate beyond that.

use std::collections::HashMap;
use std::num::NonZeroU32;

use governor::clock::{Clock, DefaultClock};
use governor::middleware::NoOpMiddleware;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};
use parking_lot::Mutex;

use crate::ids::Tenant;

/// The rate that a stored limit stands for. Zero means no limit.
pub fn per_second(stored: i64) -> Option<NonZeroU32> {
    NonZeroU32::new(u32::try_from(stored.max(0)).unwrap_or(u32::MAX))
}

/// One limiter for each tenant, since governor's keyed limiter gives every key the same rate.
#[derive(Default)]
pub struct RateLimits<C: Clock = DefaultClock> {
    clock: C,
    by_tenant: Mutex<HashMap<Tenant, TenantLimit<C>>>,
}

struct TenantLimit<C: Clock> {
    per_second: NonZeroU32,
    limiter: RateLimiter<NotKeyed, InMemoryState, C, NoOpMiddleware<C::Instant>>,
}

impl<C: Clock + Clone> RateLimits<C> {
    /// Counts one call, unless it is over the limit. A changed limit starts with a full burst.
    pub fn admit(&self, tenant: &Tenant, per_second: NonZeroU32) -> bool {
        let new_limit = || {
            let quota = Quota::per_second(per_second);
            let limiter = RateLimiter::direct_with_clock(quota, self.clock.clone());
            TenantLimit { per_second, limiter }
        };
        let mut by_tenant = self.by_tenant.lock();
        let limit = by_tenant.entry(tenant.clone()).or_insert_with(new_limit);
        if limit.per_second != per_second {
            *limit = new_limit();
        }
        limit.limiter.check().is_ok()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use governor::clock::FakeRelativeClock;

    use super::*;

    /// How many of 50 simultaneous calls are admitted.
    fn admitted(limits: &RateLimits<FakeRelativeClock>, tenant: &str, rate: i64) -> usize {
        (0..50).filter(|_| limits.admit(&tenant.into(), per_second(rate).unwrap())).count()
    }

    #[test]
    fn a_tenant_gets_one_burst_and_then_its_rate() {
        let limits = RateLimits::default();
        assert_eq!(admitted(&limits, "a", 10), 10);
        assert_eq!(admitted(&limits, "b", 10), 10);
        limits.clock.advance(Duration::from_millis(500));
        assert_eq!(admitted(&limits, "a", 10), 5);
        limits.clock.advance(Duration::from_secs(60));
        assert_eq!(admitted(&limits, "a", 10), 10);
    }

    #[test]
    fn a_changed_limit_applies_at_once() {
        let limits = RateLimits::default();
        assert!(limits.admit(&"a".into(), per_second(40).unwrap()));
        assert_eq!(admitted(&limits, "a", 2), 2);
    }

    #[test]
    fn zero_is_no_limit() {
        assert_eq!(per_second(0), None);
    }
}
