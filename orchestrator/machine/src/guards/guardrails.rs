//! Patterns that block or rewrite a message or an answer.

use berth_api::v1::Guardrail;
use regex::NoExpand;

use crate::patterns;

/// Rewrites may not grow a text past this.
const MAX_BYTES: usize = 2 << 20;

/// The text with every rewrite applied, or the reason that it is blocked.
pub fn apply(guardrails: &[Guardrail], mut text: String) -> Result<String, String> {
    for guardrail in guardrails {
        let pattern = patterns::regex(&guardrail.pattern)
            .map_err(|error| format!("a guardrail cannot be read: {error}"))?;
        let (matches, matched) = pattern
            .find_iter(&text)
            .fold((0, 0), |(count, bytes), found| (count + 1, bytes + found.len()));
        match &guardrail.replacement {
            _ if matches == 0 => {}
            Some(new) if text.len() - matched + matches * new.len() > MAX_BYTES => {
                return Err(format!(
                    "a guardrail would grow the text past {} MiB",
                    MAX_BYTES >> 20
                ));
            }
            Some(new) => text = pattern.replace_all(&text, NoExpand(new)).into_owned(),
            None if guardrail.reason.is_empty() => {
                return Err("a guardrail blocked the text".into());
            }
            None => return Err(guardrail.reason.clone()),
        }
    }
    Ok(text)
}
