//! Limits and checks on the fields that several requests share.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use berth_api::v1::ModelSettings;
use berth_provider::Providers;
use berth_shared::status::invalid;

use super::Result;

pub const MAX_TEXT_BYTES: usize = 1 << 20;
/// For text that is told again after every summary.
pub const MAX_NOTE_BYTES: usize = 64 << 10;
pub const MAX_IDENTITY_BYTES: usize = 256;
const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 256;
const MAX_MODEL_SETTINGS_BYTES: usize = 64 << 10;

pub fn message_text(field: &str, text: &str) -> Result<()> {
    if text.trim().is_empty() {
        return Err(invalid(field, "is empty or blank; say what the agent is to do"));
    }
    size(field, text.len(), MAX_TEXT_BYTES)
}

pub fn size(field: &str, bytes: usize, max: usize) -> Result<()> {
    if bytes > max {
        Err(invalid(field, format!("has {bytes} bytes, and the limit is {max}")))
    } else {
        Ok(())
    }
}

/// Text that is shown on one line.
pub fn line(field: &str, text: &str, max_bytes: usize) -> Result<()> {
    if text.chars().any(char::is_control) {
        return Err(invalid(field, "has a line break or another control character"));
    }
    size(field, text.len(), max_bytes)
}

pub fn within<T: PartialOrd + Display>(
    field: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Result<()> {
    match value.filter(|value| !range.contains(value)) {
        Some(value) => {
            Err(invalid(field, format!("is {value}; use {} to {}", range.start(), range.end())))
        }
        None => Ok(()),
    }
}

pub fn labels(labels: &BTreeMap<String, String>) -> Result<()> {
    if labels.len() > MAX_LABELS {
        return Err(invalid(
            "labels",
            format!("has {} entries, and the limit is {MAX_LABELS}", labels.len()),
        ));
    }
    for (name, value) in labels {
        if name.trim().is_empty() {
            return Err(invalid("labels", "has a blank name"));
        }
        line("labels", name, MAX_LABEL_BYTES)?;
        line(&format!("labels.{name}"), value, MAX_LABEL_BYTES)?;
    }
    Ok(())
}

pub fn model(providers: &Providers, field: &str, settings: Option<&ModelSettings>) -> Result<()> {
    let Some(settings) = settings else { return Ok(()) };
    size(field, prost::Message::encoded_len(settings), MAX_MODEL_SETTINGS_BYTES)?;
    if let Some(prices) = settings.prices {
        for price in
            [Some(prices.input), Some(prices.output), prices.cache_read, prices.cache_write]
        {
            within(&format!("{field}.prices"), price, 0.0..=1e12)?;
        }
    }
    providers
        .check(settings)
        .map_err(|fault| invalid(format!("{field}.{}", fault.field), fault.problem))
}

/// Protobuf lets any number through as an enum.
pub fn known<E: TryFrom<i32>>(field: &str, value: i32) -> Result<E> {
    E::try_from(value).map_err(|_| invalid(field, format!("{value} is not one of its values")))
}

/// Checks a list's length, then each item under its own field name.
pub fn each<T>(
    field: &str,
    items: &[T],
    max: usize,
    check: impl Fn(&str, &T) -> Result<()>,
) -> Result<()> {
    if items.len() > max {
        return Err(invalid(field, format!("has {} entries, and the limit is {max}", items.len())));
    }
    items.iter().enumerate().try_for_each(|(index, item)| check(&format!("{field}[{index}]"), item))
}

pub fn http_url(field: &str, text: &str) -> Result<()> {
    match url::Url::parse(text) {
        Ok(url) if url.password().is_some() => {
            Err(invalid(field, "has a password in it; keep that in a vault"))
        }
        Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(()),
        _ => Err(invalid(field, format!("is {text:?}; write http://HOST or https://HOST"))),
    }
}
