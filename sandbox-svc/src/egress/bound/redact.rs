//! Replaces secrets with their stand-ins in a stream of bytes.
//!
//! The end of a chunk may be the start of a secret, so it is held back. How much is held must not
//! depend on whether it is: a client that chooses what the host sends could then learn the secret a
//! byte at a time, from where the chunks end. So the last word is held, whatever it is.

use std::sync::Arc;

use aho_corasick::{AhoCorasick, AhoCorasickKind, BuildError, MatchKind};
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED_IN_URLS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A form in which a host may send a secret back, and what to put in its place.
#[derive(PartialEq)]
pub struct Echo {
    pub value: String,
    pub stand_in: String,
}

impl Echo {
    /// The value as it is, in lower case, quoted for JSON or a URL, and inside base64.
    pub fn forms(value: &str, stand_in: &str) -> impl Iterator<Item = Self> {
        let json = serde_json::Value::from(value).to_string();
        let json = &json[1..json.len() - 1];
        let url = utf8_percent_encode(value, ESCAPED_IN_URLS).to_string();
        let mut forms = vec![value.into(), json.into(), json.replace('/', "\\/"), url];
        forms.push(value.to_ascii_lowercase());
        // Base64 encodes groups of three bytes, and the value may start at any place in one.
        for skipped in 0..3 {
            let rest = value.as_bytes().get(skipped..).unwrap_or_default();
            let whole_groups = &rest[..rest.len() / 3 * 3];
            let engines = [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD];
            forms.extend(engines.map(|engine| engine.encode(whole_groups)));
        }
        // A shorter form would occur by chance.
        forms.retain(|form| form.len() >= value.len().clamp(1, 8));
        forms.sort();
        forms.dedup();
        forms.into_iter().map(move |value| Self { value, stand_in: stand_in.into() })
    }
}

pub struct Redactor {
    echoes: Vec<Echo>,
    finder: AhoCorasick,
    /// The white space that is in no secret.
    separators: Vec<u8>,
    max_word_bytes: usize,
}

/// A redactor's place in one stream.
pub struct Redacting {
    redactor: Arc<Redactor>,
    /// The end of the input so far, which could be the start of a secret.
    held: Vec<u8>,
}

impl Redactor {
    pub fn new(echoes: Vec<Echo>) -> Result<Self, BuildError> {
        let values = echoes.iter().map(|echo| &echo.value);
        let mut builder = AhoCorasick::builder();
        // The default kind can take hundreds of times the size of its patterns.
        builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::ContiguousNFA));
        let finder = builder.build(values.clone())?;
        let is_unused = |byte: &u8| values.clone().all(|value| !value.as_bytes().contains(byte));
        let separators = b" \t\r\n".iter().copied().filter(is_unused).collect();
        let max_word_bytes = finder.max_pattern_len().next_power_of_two();
        Ok(Self { echoes, finder, separators, max_word_bytes })
    }

    pub fn is_for(&self, echoes: &[Echo]) -> bool {
        self.echoes == echoes
    }

    pub fn is_empty(&self) -> bool {
        self.echoes.is_empty()
    }

    pub fn whole(&self, input: &[u8]) -> Vec<u8> {
        self.up_to(input, |_| input.len()).0
    }

    /// Redacts the input as far as `end` allows, given a position to search from. Returns the
    /// output, and how much of the input that is.
    fn up_to(&self, input: &[u8], end: impl Fn(usize) -> usize) -> (Vec<u8>, usize) {
        let mut output = Vec::with_capacity(input.len());
        let (mut done, mut limit) = (0, end(0));
        for found in self.finder.find_iter(input) {
            if found.start() >= limit {
                break;
            }
            output.extend(&input[done..found.start()]);
            output.extend(self.echoes[found.pattern()].stand_in.as_bytes());
            done = found.end();
            if done > limit {
                limit = end(done);
            }
        }
        output.extend(&input[done..limit]);
        (output, limit)
    }

    /// Where the input's last word starts, from `from` on.
    fn last_word(&self, input: &[u8], from: usize) -> usize {
        let earliest = input.len().saturating_sub(self.max_word_bytes).max(from);
        let separator = input[earliest..].iter().rposition(|byte| self.separators.contains(byte));
        separator.map_or(earliest, |at| earliest + at + 1)
    }

    /// The first position from `from` on at which the rest of the input is the start of a secret.
    fn unfinished(&self, input: &[u8], from: usize) -> usize {
        let start_in = |echo: &Echo| {
            let value = echo.value.as_bytes();
            let earliest = (input.len() + 1).saturating_sub(value.len()).max(from);
            (earliest..input.len()).find(|&start| value.starts_with(&input[start..]))
        };
        self.echoes.iter().filter_map(start_in).min().unwrap_or(input.len())
    }
}

impl Redacting {
    pub fn new(redactor: Arc<Redactor>) -> Self {
        Self { redactor, held: Vec::new() }
    }

    /// The output up to the last word. A stream of lines or events is not delayed.
    pub fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        self.held.extend(chunk);
        self.release(Redactor::last_word)
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Gives up all that is not the start of a secret. Call this only once the host has paused,
    /// which a client can rarely arrange at a place of its choice.
    pub fn flush(&mut self) -> Vec<u8> {
        self.release(Redactor::unfinished)
    }

    fn release(&mut self, end: fn(&Redactor, &[u8], usize) -> usize) -> Vec<u8> {
        let Self { redactor, held } = self;
        let (output, used) = redactor.up_to(held, |from| end(redactor, held, from));
        held.drain(..used);
        output
    }

    /// The rest of the output. Another stream may follow.
    pub fn finish(&mut self) -> Vec<u8> {
        self.redactor.whole(&std::mem::take(&mut self.held))
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;

    use super::*;

    fn redactor(values: &[&str]) -> Arc<Redactor> {
        let echoes = values.iter().flat_map(|value| Echo::forms(value, "#"));
        Arc::new(Redactor::new(echoes.collect()).unwrap())
    }

    #[test]
    fn a_quoted_or_encoded_value_is_found() {
        let value = "a/b+c\"d-secret?>";
        let redactor = redactor(&[value]);
        for quoted in
            [value, r#"a/b+c\"d-secret?>"#, r#"a\/b+c\"d-secret?>"#, "a%2Fb%2Bc%22d-secret%3F%3E"]
        {
            assert_eq!(redactor.whole(format!("<{quoted}>").as_bytes()), b"<#>");
        }
        for user in ["a", "ab", "abc"] {
            let encoded = BASE64_STANDARD.encode(format!("{user}:{value}"));
            let left = redactor.whole(encoded.as_bytes());
            assert!(left.contains(&b'#') && left.len() <= 13, "{user}");
        }
    }

    #[test]
    fn a_right_and_a_wrong_guess_are_held_back_alike() {
        for guess in ["the-sec", "the-sex", "unlike!"] {
            let mut stream = Redacting::new(redactor(&["the-secret"]));
            assert_eq!(stream.push(b"data: the\n\n"), b"data: the\n\n");
            assert_eq!(stream.push(format!("and {guess}").as_bytes()), b"and ");
            assert_eq!(stream.finish(), guess.as_bytes());
        }
    }

    #[test]
    fn a_pause_releases_all_but_the_start_of_a_secret() {
        let mut stream = Redacting::new(redactor(&["the-secret"]));
        assert_eq!([stream.push(b"ready"), stream.flush()].concat(), b"ready");
        assert_eq!([stream.push(b"[the-sec"), stream.flush()].concat(), b"[");
        assert_eq!(stream.push(b"ret]\n"), b"#]\n");
    }

    #[test]
    fn the_output_does_not_depend_on_how_the_input_is_split() {
        let redactor = redactor(&["abababab", "ababababaa", "bbbbbbbba"]);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let pieces = std::iter::repeat_with(|| ["ab", "abab", "bbbb", "a"][random.usize(..4)]);
            let input: String = pieces.take(20).collect();
            let mut stream = Redacting::new(redactor.clone());
            let chunks = input.as_bytes().chunks(random.usize(1..12));
            let mut output = Vec::from_iter(chunks.flat_map(|chunk| {
                let pushed = stream.push(chunk);
                if random.bool() { pushed } else { [pushed, stream.flush()].concat() }
            }));
            output.extend(stream.finish());
            assert_eq!(output, redactor.whole(input.as_bytes()), "{input}");
        }
    }
}
