//! Tells a real key from text that only has a key's format: a published example, a dummy value or
//! an ordinary name. A real key is random, and these are not.

use std::sync::LazyLock;

use regex::Regex;

/// What follows the prefix in the keys that GitHub, Google and Stripe print in their documentation.
/// AWS marks its own with `EXAMPLE`.
const PUBLISHED: [&str; 5] = [
    "16C7e42F292c6912E7710c838347Ae178B4a",
    "1B4a2e77838347a7E420ce178F2E7c6912E169246c34E1ccbF66C46812d16D5B1A9Dc86A1498",
    "SyDaGmWKa4JsXZ-HjGw7ISLn_3namBGewQe",
    "4eC39HqLyjWDarjtT1zdp7dc",
    "BQokikJOvBiI2HlWgH4olfQ2",
];
const MARKS: [&str; 4] = ["example", "placeholder", "redacted", "changeme"];

/// Fewer characters than this, apart from filler, are too few to be a secret.
const MIN_RANDOM: usize = 8;
const MIN_PASSWORD: usize = 4;
const MIN_FILLER_RUN: usize = 5;
const MAX_CONSONANTS_IN_A_ROW: usize = 4;

/// Matches a variable, a template field, an upper-case name, or the words common in examples.
static EXAMPLE_PASSWORD: LazyLock<Regex> = LazyLock::new(|| {
    let words = "my|your|the|some|db|user|admin|root|test|dev|api|access|app|pass|password|passwd|\
        pwd|pw|secret|token|key|here|postgres|mysql|guest|foo|bar|x-oauth-basic";
    let variable = r"\$[A-Za-z_]+[0-9]?|\$[0-9]|.*\$\(.*|.*\{.*\}.*|%s|%\(.*|%[A-Z_]+%";
    Regex::new(&format!(r"^({variable}|[A-Z_]+|[*.xX]*|(?i-u:({words})[-_]?)+(1234?)?)$"))
        .expect("the pattern is valid")
});

/// `user` and `password` are ASCII.
pub fn is_example_password(user: &[u8], password: &[u8]) -> bool {
    let text = String::from_utf8_lossy(password);
    let lower = text.to_ascii_lowercase();
    password == user
        || password.len() < MIN_PASSWORD
        || EXAMPLE_PASSWORD.is_match(&text)
        || MARKS.iter().any(|mark| lower.contains(mark))
}

/// Whether `text` could be random bytes in base64. A hex hash is not, since it has only one case.
pub fn is_random(text: &[u8]) -> bool {
    text.iter().any(u8::is_ascii_lowercase)
        && text.iter().any(u8::is_ascii_uppercase)
        && !is_filler(text)
        && !reads_as_words(text)
}

/// `body` is ASCII, and follows `prefix`.
pub fn is_harmless(prefix: &str, body: &[u8]) -> bool {
    let text = String::from_utf8_lossy(body);
    let lower = text.to_ascii_lowercase();
    let is_name = match prefix {
        // An AWS id is all upper case, so it looks like words by chance far more often.
        "AKIA" => text.starts_with("YOUR"),
        "ASIA" => words(body).len() <= 2 && reads_as_words(body),
        _ => reads_as_words(body),
    };
    is_name
        || PUBLISHED.contains(&&*text)
        || MARKS.iter().any(|mark| lower.contains(mark))
        || is_filler(body)
}

/// Whether nearly all of it is repeats or sequences, like `xxxxxxxx` or `1234567890abcdef`.
fn is_filler(body: &[u8]) -> bool {
    let follows = |one: &u8, next: &u8| {
        let (one, next) = (one.to_ascii_lowercase(), next.to_ascii_lowercase());
        next == one || next == one.wrapping_add(1) || (one, next) == (b'9', b'0')
    };
    let rest = body.chunk_by(follows).filter(|run| run.len() < MIN_FILLER_RUN).flatten();
    rest.filter(|byte| byte.is_ascii_alphanumeric()).count() < MIN_RANDOM
}

/// Random text changes between cases and digits every other character, and has few vowels.
fn reads_as_words(body: &[u8]) -> bool {
    let is_vowel = |byte: &u8| b"aeiouy".contains(&byte.to_ascii_lowercase());
    let words = words(body);
    let length: usize = words.iter().map(|word| word.len()).sum();
    let letters = body.iter().filter(|byte| byte.is_ascii_alphabetic()).count();
    let vowels = body.iter().filter(|byte| is_vowel(byte)).count();
    let is_pronounceable = |word: &&[u8]| {
        word.iter().all(u8::is_ascii_digit)
            || word.split(is_vowel).all(|run| run.len() <= MAX_CONSONANTS_IN_A_ROW)
    };
    let is_hex = words.iter().all(|word| word.iter().all(u8::is_ascii_hexdigit));
    !is_hex
        && 2 * length >= 7 * words.len()
        && 5 * letters >= 3 * length
        && 25 * vowels >= 7 * letters
        && words.iter().all(is_pronounceable)
}

/// Splits at separators, around numbers, and in mixed case before each capital.
fn words(body: &[u8]) -> Vec<&[u8]> {
    let mut words = Vec::new();
    for part in body.split(|byte| !byte.is_ascii_alphanumeric()) {
        let is_upper_case = !part.iter().any(u8::is_ascii_lowercase);
        words.extend(part.chunk_by(|one, next| {
            one.is_ascii_digit() == next.is_ascii_digit()
                && (is_upper_case || !next.is_ascii_uppercase())
        }));
    }
    words
}

#[cfg(test)]
mod tests {
    use super::super::mask::tests::{masked, outline};

    #[test]
    fn examples_dummy_values_and_names_are_not_masked() {
        let hash = "9f86d081884c7d659a2feaa0c55ad015";
        for text in [
            "AKIAIOSFODNN7EXAMPLE",
            "AKIAI44QH8DHBEXAMPLE",
            "AKIAXXXXXXXXXXXXXXXX",
            "ASIAPACIFICREGION001",
            "ASIANDEVELOPMENTBANK",
            "ASIANDEVELOPMENTBANKREPORT",
            concat!("ghp", "_16C7e42F292c6912E7710c838347Ae178B4a"),
            concat!("ghp", "_1234567890abcdefghijklmnopqrstuvwxyz"),
            &format!("ghp_{}", "x".repeat(36)),
            &format!("sk-ant-api03-{}", "X".repeat(40)),
            concat!("xoxb", "-your-slack-bot-token-goes-here"),
            "sk-learn",
            "sk-proj-management-dashboard-redesign-2024-notes",
            "sk-admin-panel-user-permissions-overview-page",
            "hf_hub_download",
            "hf_AutoModelForSequenceClassificationWrapper",
            "npm_packageDependenciesResolutionStrategy",
            &format!("task-{hash}"),
            "-----BEGIN PRIVATE KEY----- is the line that starts such a file and it comes before the key",
        ] {
            assert_eq!(masked(&[], text), text);
        }
    }

    #[test]
    fn random_keys_are_hidden() {
        let hex = "0123456789abcdef";
        let base62 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
        let base32 = "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567";
        let mut random = fastrand::Rng::with_seed(1);
        // The last column is how many of 2,000 may be mistaken for words, which is likelier for
        // short keys.
        for (prefix, alphabet, length, most_missed) in [
            ("ghp_", base62, 36, 0),
            ("ghp_", hex, 36, 0),
            ("sk-ant-api03-", base62, 95, 0),
            ("xoxb-1234567890-", base62, 24, 0),
            ("AIza", base62, 35, 0),
            ("glpat-", base62, 20, 1),
            ("AKIA", base32, 16, 0),
            ("ASIA", "0123456789ABCDEF", 16, 0),
            ("ASIA", base32, 16, 30),
        ] {
            let missed = (0..2_000).filter(|_| {
                let body = (0..length).map(|_| alphabet.as_bytes()[random.usize(..alphabet.len())]);
                let key = format!("={prefix}{}.", String::from_iter(body.map(char::from)));
                outline(&masked(&[], &key)) != "=#."
            });
            let missed = missed.count();
            assert!(missed <= most_missed, "{missed} of {prefix}");
        }
    }
}
