//! Each tenant's rate limit on this replica: a bucket that holds one second's worth of calls.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::Mutex;

use crate::ids::Tenant;

#[derive(Default)]
pub struct Buckets(Mutex<HashMap<Tenant, (f64, Instant)>>);

impl Buckets {
    /// A rate of zero means no limit.
    pub fn admit(&self, tenant: &Tenant, per_second: i64, now: Instant) -> bool {
        if per_second <= 0 {
            return true;
        }
        let (rate, mut buckets) = (per_second as f64, self.0.lock());
        let (tokens, filled) = buckets.entry(tenant.clone()).or_insert((rate, now));
        *tokens = rate.min(*tokens + rate * now.saturating_duration_since(*filled).as_secs_f64());
        *filled = now.max(*filled);
        let admitted = *tokens >= 1.0;
        *tokens -= f64::from(admitted);
        admitted
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_tenant_gets_a_burst_then_its_rate_and_saves_up_no_more() {
        let (buckets, start) = (Buckets::default(), Instant::now());
        let admitted = |tenant: &str, millis| {
            (0..50)
                .filter(|_| {
                    buckets.admit(&tenant.into(), 10, start + Duration::from_millis(millis))
                })
                .count()
        };
        assert_eq!(
            [admitted("a", 0), admitted("b", 0), admitted("a", 500), admitted("a", 60_000)],
            [10, 10, 5, 10]
        );
    }
}
