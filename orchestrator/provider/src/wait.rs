//! Reads how long a provider asks its caller to wait, from the headers or the body of an error.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;
use serde_json::Value;

/// Far above any wait that is obeyed, and low enough to add to a time.
pub(crate) const MAX_WAIT: Duration = Duration::from_secs(24 * 60 * 60);

/// What comes before the wait, in a message or as the name of a field.
const LEADS: [&str; 7] = [
    "try again in ",
    "try again after ",
    "retry in ",
    "retry after ",
    "please wait ",
    "retrydelay",
    "retry_delay",
];
/// The longest text that is read as one duration.
const MAX_DURATION_BYTES: usize = 64;

pub(crate) fn in_headers(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let header = |name| headers.get(name)?.to_str().ok();
    let number = |name| header(name)?.parse::<f64>().ok();
    let date = || httpdate::parse_http_date(header("retry-after")?).ok();
    (number("retry-after-ms").and_then(|millis| seconds(millis / 1000.0)))
        .or_else(|| seconds(number("retry-after")?))
        .or_else(|| Some(date()?.duration_since(now).ok()?.min(MAX_WAIT)))
}

/// The longest wait that the error names. All of it is searched as text, because gateways quote
/// their upstream's error inside their own.
pub(crate) fn in_body(error: &Value) -> Option<Duration> {
    let text = error.to_string().to_ascii_lowercase();
    let written = LEADS.iter().flat_map(|lead| text.split(lead).skip(1)).filter_map(duration);
    let fields = [&error["retry_after"], &error["metadata"]["retry_after_seconds"]];
    written.chain(fields.into_iter().filter_map(|field| seconds(field.as_f64()?))).max()
}

/// The duration that `text` starts with, such as `11.054s`, `1m2s` or `20 seconds`.
fn duration(text: &str) -> Option<Duration> {
    let text = &text[..text.floor_char_boundary(MAX_DURATION_BYTES)];
    let mut rest = text.trim_start_matches(['"', '\\', ':', ' ']);
    let mut total = None;
    while let Some((part, after)) = amount(rest) {
        total = Some(total.unwrap_or(0.0) + part);
        rest = after.trim_start();
    }
    seconds(total?)
}

/// One number and its unit, in seconds, and the text after them.
fn amount(text: &str) -> Option<(f64, &str)> {
    let after_number = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number: f64 = text[..text.len() - after_number.len()].parse().ok()?;
    let unit = after_number.trim_start();
    let rest = unit.trim_start_matches(|c: char| c.is_ascii_alphabetic());
    let scale = match &unit[..unit.len() - rest.len()] {
        "ms" | "millisecond" | "milliseconds" => 0.001,
        "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
        "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
        "h" | "hour" | "hours" => 3_600.0,
        "d" | "day" | "days" => 86_400.0,
        _ => return None,
    };
    Some((number * scale, rest))
}

fn seconds(count: f64) -> Option<Duration> {
    (count >= 0.0).then(|| Duration::from_secs_f64(count.min(MAX_WAIT.as_secs_f64())))
}
