//! Limits and checks for the kinds of field that several requests have. Each check takes the path of
//! the field, which its error names.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use berth_api::v1::{ModelSettings, TimeRange};
use berth_machine::{MAX_LABELS, Time};
use berth_provider::Providers;
use berth_shared::id::ClientId;

use super::error::{Invalid, invalid};

pub const MAX_TEXT_BYTES: usize = 1 << 20;
/// For text that is sent to the model again after every summary.
pub const MAX_NOTE_BYTES: usize = 64 << 10;
pub const MAX_IDENTITY_BYTES: usize = 256;
pub const MAX_LABEL_BYTES: usize = 256;
/// At four bytes each, a label still fits in a row of a PostgreSQL index, which has 2,704.
const MAX_LABEL_VALUE_CHARACTERS: usize = 512;
const MAX_MODEL_SETTINGS_BYTES: usize = 64 << 10;

pub type Checked<T = ()> = Result<T, Invalid>;

pub fn id(field: &str, value: &str) -> Checked<ClientId> {
    ClientId::parse(field, value)
}

/// `None` if the field is empty.
pub fn optional_id(field: &str, value: &str) -> Checked<Option<ClientId>> {
    ClientId::optional(field, value)
}

/// One version of an agent, environment, pack or skill. Version 0 means the latest.
pub struct VersionedId<'a> {
    pub id: &'a str,
    pub version: i32,
}

impl<'a> VersionedId<'a> {
    pub fn parse(field: &str, value: &'a str, version: i32) -> Checked<Self> {
        id(field, value)?;
        not_negative("version", version)?;
        Ok(Self { id: value, version })
    }

    pub fn latest(id: &'a str) -> Self {
        Self { id, version: 0 }
    }
}

/// Text that tells the agent what to do.
pub fn message_text(field: &str, text: &str) -> Checked {
    if text.trim().is_empty() {
        return Err(blank_message(field));
    }
    size(field, text.len(), MAX_TEXT_BYTES)
}

pub fn blank_message(field: &str) -> Invalid {
    invalid(field, "is empty or blank; say what the agent is to do")
}

pub fn size(field: &str, bytes: usize, max: usize) -> Checked {
    if bytes > max {
        return Err(invalid(field, format!("has {bytes} bytes, and the limit is {max}")));
    }
    Ok(())
}

pub fn count(field: &str, entries: usize, max: usize) -> Checked {
    if entries > max {
        return Err(invalid(field, format!("has {entries} entries, and the limit is {max}")));
    }
    Ok(())
}

/// Text that is shown on one line.
pub fn line(field: &str, text: &str, max_bytes: usize) -> Checked {
    if text.chars().any(char::is_control) {
        return Err(invalid(field, "has a line break or another control character"));
    }
    size(field, text.len(), max_bytes)
}

/// An unset value passes.
pub fn within<T: PartialOrd + Display>(
    field: &str,
    value: Option<T>,
    range: RangeInclusive<T>,
) -> Checked {
    match value {
        Some(value) if !range.contains(&value) => {
            Err(invalid(field, format!("is {value}; use {} to {}", range.start(), range.end())))
        }
        _ => Ok(()),
    }
}

pub fn not_negative(field: &str, value: i32) -> Checked {
    within(field, Some(value), 0..=i32::MAX)
}

/// An unset or zero duration passes, and means the default.
pub fn duration(field: &str, value: Option<prost_types::Duration>, max: Duration) -> Checked {
    berth_shared::duration::positive(field, value, max).map(drop)
}

pub fn future_time(
    field: &str,
    value: prost_types::Timestamp,
    now: Time,
    max: Duration,
) -> Checked<Time> {
    match Time::from(value) {
        time if time <= now => Err(invalid(field, "is in the past; use a time in the future")),
        time if time > now + max => {
            Err(invalid(field, format!("is over {} days from now", max.as_secs() / 86_400)))
        }
        time => Ok(time),
    }
}

pub fn labels(labels: &BTreeMap<String, String>) -> Checked {
    count("labels", labels.len(), MAX_LABELS)?;
    for (name, value) in labels {
        if name.trim().is_empty() {
            return Err(invalid("labels", "has a blank name"));
        }
        line("labels", name, MAX_LABEL_BYTES)?;
        label_value(&format!("labels.{name}"), value)?;
    }
    Ok(())
}

fn label_value(field: &str, value: &str) -> Checked {
    if value.chars().any(|it| it.is_control() && !matches!(it, '\n' | '\r' | '\t')) {
        return Err(invalid(field, "has a control character other than a line break or a tab"));
    }
    let (count, max) = (value.chars().count(), MAX_LABEL_VALUE_CHARACTERS);
    if count > max {
        return Err(invalid(field, format!("has {count} characters, and the limit is {max}")));
    }
    Ok(())
}

/// Applies an update's `labels` and `remove_labels`, and checks the result.
pub fn patch_labels(
    current: &mut BTreeMap<String, String>,
    set: &BTreeMap<String, String>,
    removed: &[String],
) -> Checked {
    for name in removed {
        current.remove(name);
    }
    current.extend(set.clone());
    labels(current)
}

/// A list's filter, in the store's microseconds. An unset end is open.
pub fn time_range(range: Option<TimeRange>) -> Range<i64> {
    let micros = |time: prost_types::Timestamp| {
        time.seconds.saturating_mul(1_000_000).saturating_add((i64::from(time.nanos) + 999) / 1000)
    };
    let range = range.unwrap_or_default();
    range.start_time.map_or(i64::MIN, micros)..range.end_time.map_or(i64::MAX, micros)
}

pub fn model(providers: &Providers, field: &str, settings: Option<&ModelSettings>) -> Checked {
    let Some(settings) = settings else { return Ok(()) };
    size(field, prost::Message::encoded_len(settings), MAX_MODEL_SETTINGS_BYTES)?;
    providers
        .check(settings)
        .map_err(|fault| invalid(format!("{field}.{}", fault.field), fault.problem))
}

/// Parses an enum field, for which protobuf accepts any number.
pub fn known<E: TryFrom<i32>>(field: &str, value: i32) -> Checked<E> {
    E::try_from(value).map_err(|_| invalid(field, format!("{value} is not one of its values")))
}

/// Checks a list's length, and then each item under its own path.
pub fn each<T>(
    field: &str,
    items: &[T],
    max: usize,
    check: impl Fn(&str, &T) -> Checked,
) -> Checked {
    count(field, items.len(), max)?;
    items.iter().enumerate().try_for_each(|(index, item)| check(&format!("{field}[{index}]"), item))
}

/// Checks that no two items of a list have the same name.
pub fn unique_names<'a>(field: &str, names: impl Iterator<Item = &'a String>) -> Checked {
    let mut seen = BTreeSet::new();
    match names.enumerate().find(|(_, name)| !seen.insert(*name)) {
        Some((index, name)) => {
            Err(invalid(format!("{field}[{index}].name"), format!("{name:?} is listed twice")))
        }
        None => Ok(()),
    }
}

pub fn http_url(field: &str, text: &str) -> Checked {
    match url::Url::parse(text) {
        Ok(url) if url.password().is_some() => {
            Err(invalid(field, "has a password in it; keep that in a vault"))
        }
        Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(()),
        _ => Err(invalid(field, format!("is {text:?}; write http://HOST or https://HOST"))),
    }
}
