//! A list of guardrails, compiled.

use berth_api::v1::Guardrail;
use regex::{NoExpand, Regex};

use crate::core::feature::Blocked;
use crate::core::patterns;

/// Rewrites may not grow a text past this.
const MAX_BYTES: usize = 2 << 20;

pub struct Patterns(Result<Vec<(Regex, Guardrail)>, regex::Error>);

impl Patterns {
    pub fn new(guardrails: &[Guardrail]) -> Self {
        let compile =
            |guardrail: &Guardrail| Ok((patterns::regex(&guardrail.pattern)?, guardrail.clone()));
        Self(guardrails.iter().map(compile).collect())
    }

    /// Fails if any pattern did not compile.
    pub fn compiled(&self) -> Result<&[(Regex, Guardrail)], Blocked> {
        self.0.as_deref().map_err(|error| Blocked(format!("a guardrail cannot be read: {error}")))
    }

    /// The text with every rewrite applied, in order.
    pub fn apply(&self, mut text: String) -> Result<String, Blocked> {
        for (pattern, guardrail) in self.compiled()? {
            let (matches, matched) = pattern
                .find_iter(&text)
                .fold((0, 0), |(count, bytes), found| (count + 1, bytes + found.len()));
            match &guardrail.replacement {
                _ if matches == 0 => {}
                Some(new) if text.len() - matched + matches * new.len() > MAX_BYTES => {
                    let max = MAX_BYTES >> 20;
                    return Err(Blocked(format!("a guardrail would grow the text past {max} MiB")));
                }
                Some(new) => text = pattern.replace_all(&text, NoExpand(new)).into_owned(),
                None if guardrail.reason.is_empty() => {
                    return Err(Blocked("a guardrail blocked the text".into()));
                }
                None => return Err(Blocked(guardrail.reason.clone())),
            }
        }
        Ok(text)
    }
}
