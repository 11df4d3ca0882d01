//! Converts between `google.protobuf.Duration` and [`Duration`]. Any value that a client sends is
//! either accepted or rejected with its field's name, and none overflows.

use std::time::Duration;

use crate::invalid::{Invalid, invalid};

/// Checks a duration that a client sent. Unset and zero both mean "use the default".
pub fn positive(
    field: &str,
    value: Option<prost_types::Duration>,
    max: Duration,
) -> Result<Option<Duration>, Invalid> {
    let refuse = |problem: &str| {
        // humantime would write 3,650 days in years, months, days, hours, minutes and seconds.
        let max = match (max.as_secs() / 86_400, max.as_secs() % 86_400) {
            (days @ 1.., 0) => format!("{days}d"),
            _ => humantime::format_duration(max).to_string(),
        };
        invalid(field, format!("{problem}; use up to {max}, or leave it unset"))
    };
    // Not prost's conversion, which overflows on the most negative value.
    let prost_types::Duration { seconds, nanos } = value.unwrap_or_default();
    let (Ok(seconds), Ok(nanos)) = (u64::try_from(seconds), u32::try_from(nanos)) else {
        return Err(refuse("is negative"));
    };
    match Duration::new(seconds, nanos) {
        Duration::ZERO => Ok(None),
        duration if duration <= max => Ok(Some(duration)),
        _ => Err(refuse("is too long")),
    }
}

pub fn to_proto(duration: Duration) -> prost_types::Duration {
    duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(seconds: i64, nanos: i32) -> Result<Option<Duration>, String> {
        positive("timeout", Some(prost_types::Duration { seconds, nanos }), Duration::from_secs(60))
            .map_err(|invalid| invalid.to_string())
    }

    #[test]
    fn a_duration_is_absent_within_bounds_or_refused() {
        assert_eq!(check(0, 0), Ok(None));
        assert_eq!(check(60, 0), Ok(Some(Duration::from_secs(60))));
        for (seconds, nanos) in [(60, 1), (i64::MAX, i32::MAX)] {
            assert!(check(seconds, nanos).unwrap_err().starts_with("timeout: is too long"));
        }
        for (seconds, nanos) in [(0, -1), (i64::MIN, i32::MIN)] {
            assert!(check(seconds, nanos).unwrap_err().starts_with("timeout: is negative"));
        }
    }
}
