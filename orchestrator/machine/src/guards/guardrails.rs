//! Patterns that block or rewrite a text.

use berth_api::v1::Guardrail;
use regex::{NoExpand, Regex};

use crate::patterns;

/// Rewrites may not grow a text past this.
const MAX_BYTES: usize = 2 << 20;

/// Compiled once, for several texts.
pub struct Guardrails<'a>(Vec<(Regex, &'a Guardrail)>);

impl<'a> Guardrails<'a> {
    pub fn new(guardrails: &'a [Guardrail]) -> Result<Self, String> {
        let compile = |guardrail: &'a Guardrail| match patterns::regex(&guardrail.pattern) {
            Ok(pattern) => Ok((pattern, guardrail)),
            Err(error) => Err(format!("a guardrail cannot be read: {error}")),
        };
        guardrails.iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    /// The text with every rewrite applied, or the reason that it is blocked.
    pub fn apply(&self, mut text: String) -> Result<String, String> {
        for (pattern, guardrail) in &self.0 {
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
}

/// [`Guardrails::apply`], for one text.
pub fn apply(guardrails: &[Guardrail], text: String) -> Result<String, String> {
    Guardrails::new(guardrails)?.apply(text)
}
