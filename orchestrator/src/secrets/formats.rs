//! Well-known kinds of key, each a prefix and then a run of certain characters.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;

use super::mask::{Findings, cut_off};

struct Format {
    prefixes: &'static [&'static str],
    body: fn(&u8) -> bool,
    length: RangeInclusive<usize>,
}

static FORMATS: [Format; 8] = [
    // GitHub, Hugging Face, npm, and OpenAI's older keys.
    Format {
        prefixes: &["ghp_", "gho_", "ghu_", "ghs_", "ghr_", "hf_", "npm_", "sk-"],
        body: u8::is_ascii_alphanumeric,
        length: 32..=512,
    },
    // Anthropic, OpenAI, OpenRouter, GitHub and PyPI.
    Format {
        prefixes: &[
            "sk-ant-",
            "sk-proj-",
            "sk-svcacct-",
            "sk-admin-",
            "sk-or-",
            "github_pat_",
            "pypi-AgE",
        ],
        body: is_token,
        length: 32..=512,
    },
    // GitLab and Slack.
    Format { prefixes: &["glpat-", "xoxb-", "xoxp-", "xapp-"], body: is_token, length: 20..=512 },
    // Stripe.
    Format {
        prefixes: &["sk_live_", "rk_live_"],
        body: u8::is_ascii_alphanumeric,
        length: 20..=512,
    },
    // Berth.
    Format {
        prefixes: &["berth_"],
        body: |byte| byte.is_ascii_hexdigit() || *byte == b'_',
        length: 66..=128,
    },
    // AWS.
    Format {
        prefixes: &["AKIA", "ASIA"],
        body: |byte| byte.is_ascii_uppercase() || byte.is_ascii_digit(),
        length: 16..=16,
    },
    // Google.
    Format { prefixes: &["AIza"], body: is_token, length: 35..=35 },
    // PEM, whether plain, with its lines numbered, or in a JSON string.
    Format {
        prefixes: &[
            "BEGIN PRIVATE KEY-----",
            "BEGIN RSA PRIVATE KEY-----",
            "BEGIN EC PRIVATE KEY-----",
            "BEGIN OPENSSH PRIVATE KEY-----",
        ],
        body: |byte| byte.is_ascii_alphanumeric() || b"+/=\\ \t\r\n".contains(byte),
        length: 60..=16 << 10,
    },
];

static PREFIXES: LazyLock<Vec<(&str, &Format)>> = LazyLock::new(|| {
    FORMATS.iter().flat_map(|format| format.prefixes.iter().map(move |it| (*it, format))).collect()
});

static SEARCHER: LazyLock<AhoCorasick> = LazyLock::new(|| {
    AhoCorasick::new(PREFIXES.iter().map(|(prefix, _)| prefix)).expect("the prefixes are few")
});

/// Finds the keys that start at or after `from`. Their prefixes stay visible.
pub fn find(bytes: &[u8], from: usize, findings: &mut Findings) {
    let can_start = |at: &usize| *at >= from && starts_word(&bytes[..*at]);
    for prefix in SEARCHER.find_overlapping_iter(bytes).filter(|it| can_start(&it.start())) {
        let Format { body, length, .. } = PREFIXES[prefix.pattern().as_usize()].1;
        let rest = &bytes[prefix.end()..];
        let run = rest.iter().take(length.end() + 1).take_while(|byte| body(byte)).count();
        if run == rest.len() && run <= *length.end() {
            findings.undecided_from(prefix.start());
        }
        if length.contains(&run) {
            // A last backslash escapes what follows the key.
            let escapes = rest[..run].iter().rev().take_while(|byte| **byte == b'\\').count();
            findings.keys.push((prefix.start(), prefix.end()..prefix.end() + run - escapes));
        }
    }
    for (prefix, _) in PREFIXES.iter() {
        if let Some(at) = cut_off(bytes, prefix.as_bytes()).find(can_start) {
            findings.undecided_from(at);
        }
    }
}

/// How much of what comes before a key decides whether it is one.
pub const CONTEXT_BYTES: usize = 2;

fn starts_word(before: &[u8]) -> bool {
    matches!(before, [.., b'\\', b'n' | b'r' | b't'])
        || !before.last().is_some_and(u8::is_ascii_alphanumeric)
}

fn is_token(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-".contains(byte)
}
