//! Parses the flags that take a length of time.

use std::time::Duration;

const MIN: Duration = Duration::from_millis(10);
const MAX: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Debug, thiserror::Error)]
pub enum InvalidTime {
    #[error("{0}; write a time such as 30s, 5m or 7d")]
    Malformed(humantime::DurationError),
    #[error("use a time from 10ms to 100 years")]
    OutOfRange,
}

pub fn parse(text: &str) -> Result<Duration, InvalidTime> {
    let time = humantime::parse_duration(text).map_err(InvalidTime::Malformed)?;
    if !(MIN..=MAX).contains(&time) {
        return Err(InvalidTime::OutOfRange);
    }
    Ok(time)
}
