//! Splits a text into search terms.
//!
//! Terms are made here rather than in SQL, so that both databases agree. They hold only letters and
//! digits, so none is ever query syntax.
//!
//! Memories are stored with their terms: after a change here, older ones may no longer be found.

use std::collections::HashSet;
use std::sync::LazyLock;

use rust_stemmers::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;

const MAX_WORD_CHARACTERS: usize = 64;

static STOP_WORDS: LazyLock<HashSet<&str>> =
    LazyLock::new(|| include_str!("stop_words.txt").split_whitespace().collect());

/// Each term once, in the order of the text.
pub fn of(text: &str) -> Vec<String> {
    let is_accent = |c: &char| ('\u{300}'..='\u{36f}').contains(c);
    let plain: String =
        text.nfkd().flat_map(char::to_lowercase).filter(|c| !is_accent(c)).nfc().collect();
    let stemmer = Stemmer::create(Algorithm::English);
    let mut terms = Vec::new();
    for word in plain.split(|c: char| !c.is_alphanumeric()) {
        let word = Vec::from_iter(word.chars());
        for run in word.chunk_by(|a, b| is_unspaced(*a) == is_unspaced(*b)) {
            if is_unspaced(run[0]) {
                terms.extend(run.windows(run.len().min(2)).map(String::from_iter));
                continue;
            }
            let word = String::from_iter(run.iter().take(MAX_WORD_CHARACTERS));
            if !STOP_WORDS.contains(&*word) {
                terms.push(stemmer.stem(&word).into());
            }
        }
    }
    let mut seen = HashSet::new();
    terms.retain(|term| seen.insert(term.clone()));
    terms
}

/// Whether `c` is in a script that has no spaces between words. Those are indexed by character
/// pairs.
fn is_unspaced(c: char) -> bool {
    matches!(c,
        '\u{e00}'..='\u{eff}' // Thai and Lao
        | '\u{1000}'..='\u{109f}' // Myanmar
        | '\u{1780}'..='\u{17ff}' // Khmer
        | '\u{3040}'..='\u{9fff}' // Kana and Han
        | '\u{ac00}'..='\u{d7af}' // Hangul
        | '\u{20000}'..='\u{3ffff}' // More Han
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forms_of_a_word_give_one_term() {
        assert_eq!(of("Deploying the deployments she DEPLOYED"), ["deploy"]);
        assert_eq!(of("\u{feff}Zürich\r\nZu\u{308}rich ＺＵＲＩＣＨ"), ["zurich"]);
        assert_eq!(of("東京都のAPI 猫"), ["東京", "京都", "都の", "api", "猫"]);
        assert_eq!(of("What's it to you?"), [""; 0]);
    }

    #[test]
    fn any_text_gives_short_terms_of_letters_and_digits() {
        let mut random = fastrand::Rng::with_seed(7);
        let mut text = "x".repeat(5_000);
        for _ in 0..20_000 {
            let last = random.choice(['\x7f', '\u{7ff}', '\u{ffff}', char::MAX]).unwrap();
            text.push(random.char('\0'..=last));
        }
        let terms = of(&text);
        assert!(terms.len() > 1_000);
        for term in terms {
            assert!((1..=MAX_WORD_CHARACTERS).contains(&term.chars().count()), "{term:?}");
            assert!(
                term.chars().all(|c| c.is_alphanumeric() && !c.is_ascii_uppercase()),
                "{term:?}"
            );
        }
    }
}
