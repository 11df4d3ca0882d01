//! Finds well-known key formats, each a prefix followed by a run of certain characters. Private
//! keys and passwords in URLs have their own modules.

pub mod pem;
mod url;

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;

use super::examples;
use super::mask::{Findings, Found, cut_off};

struct Format {
    /// The label in its placeholders.
    label: &'static str,
    prefixes: &'static [&'static str],
    body: fn(&u8) -> bool,
    length: RangeInclusive<usize>,
}

pub const MAX_TOKEN_BYTES: usize = 512;

const fn letters(label: &'static str, prefixes: &'static [&'static str], least: usize) -> Format {
    Format { label, prefixes, body: u8::is_ascii_alphanumeric, length: least..=MAX_TOKEN_BYTES }
}

const fn token(label: &'static str, prefixes: &'static [&'static str], least: usize) -> Format {
    Format { label, prefixes, body: is_token, length: least..=MAX_TOKEN_BYTES }
}

static FORMATS: [Format; 15] = [
    letters("github-token", &["ghp_", "gho_", "ghu_", "ghs_", "ghr_"], 32),
    token("github-token", &["github_pat_"], 32),
    letters("hugging-face-token", &["hf_"], 32),
    letters("npm-token", &["npm_"], 32),
    letters("openai-key", &["sk-"], 32),
    token("openai-key", &["sk-proj-", "sk-svcacct-", "sk-admin-"], 32),
    token("anthropic-key", &["sk-ant-"], 32),
    token("openrouter-key", &["sk-or-"], 32),
    token("pypi-token", &["pypi-AgE"], 32),
    token("gitlab-token", &["glpat-"], 20),
    token("slack-token", &["xoxb-", "xoxp-", "xapp-"], 20),
    letters("stripe-key", &["sk_live_", "rk_live_"], 20),
    Format {
        label: "berth-key",
        prefixes: &["berth_"],
        body: |byte| byte.is_ascii_hexdigit() || *byte == b'_',
        length: 66..=128,
    },
    Format {
        label: "aws-key-id",
        prefixes: &["AKIA", "ASIA"],
        body: |byte| byte.is_ascii_uppercase() || byte.is_ascii_digit(),
        length: 16..=16,
    },
    Format { label: "google-key", prefixes: &["AIza"], body: is_token, length: 35..=35 },
];

static PREFIXES: LazyLock<Vec<(&str, &Format)>> = LazyLock::new(|| {
    FORMATS.iter().flat_map(|format| format.prefixes.iter().map(move |it| (*it, format))).collect()
});

static SEARCHER: LazyLock<AhoCorasick> = LazyLock::new(|| {
    AhoCorasick::new(PREFIXES.iter().map(|(prefix, _)| prefix)).expect("the prefixes are few")
});

/// Finds the keys that start at or after `from`.
pub fn find(bytes: &[u8], from: usize, findings: &mut Findings) {
    let can_start = |at: &usize| *at >= from && starts_word(&bytes[..*at]);
    for prefix in SEARCHER.find_overlapping_iter(bytes).filter(|it| can_start(&it.start())) {
        let (name, Format { label, body, length, .. }) = PREFIXES[prefix.pattern().as_usize()];
        let rest = &bytes[prefix.end()..];
        let run = rest.iter().take(length.end() + 1).take_while(|byte| body(byte)).count();
        if run == rest.len() && run <= *length.end() {
            findings.undecided_from(prefix.start());
        }
        if !length.contains(&run) {
            continue;
        }
        let (start, end) = (prefix.start(), prefix.end() + run);
        if !examples::is_harmless(name, &rest[..run]) {
            findings.keys.push(Found { start, range: start..end, label });
        }
    }
    for (prefix, _) in PREFIXES.iter() {
        if let Some(at) = cut_off(bytes, prefix.as_bytes()).find(can_start) {
            findings.undecided_from(at);
        }
    }
    url::find(bytes, from, findings);
    pem::find(bytes, from, findings);
}

/// How many bytes before a key can affect whether it is recognised.
pub const CONTEXT_BYTES: usize = 256;

fn starts_word(before: &[u8]) -> bool {
    matches!(before, [.., b'\\', b'n' | b'r' | b't'])
        || !before.last().is_some_and(u8::is_ascii_alphanumeric)
}

pub fn is_token(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-".contains(byte)
}
