//! Compares texts as a reader would, and says how two that look the same differ.

use std::ops::Range;

use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::{decompose_compatible, is_combining_mark};

/// The text without what a reader cannot see: white space, invisible characters, normal form, and
/// the difference between look-alike characters.
pub fn fold(text: &str) -> String {
    let mut folded = String::with_capacity(text.len());
    text.chars().for_each(|character| fold_into(&mut folded, character));
    folded
}

fn fold_into(folded: &mut String, character: char) {
    decompose_compatible(character, |part| match part {
        _ if part.is_whitespace() => {}
        _ if part.is_ascii() => folded.push(part),
        // Unicode's table of confusables does not take all of these for their ASCII forms.
        '\u{2010}'..='\u{2015}' => folded.push('-'),
        '\u{201c}'..='\u{201f}' => folded.push('"'),
        _ => folded.extend(unicode_security::skeleton(part.encode_utf8(&mut [0; 4]))),
    });
}

/// The first part of `text` that looks like `wanted`, without the white space around it.
pub fn find(text: &str, wanted: &str) -> Option<Range<usize>> {
    let wanted = fold(wanted);
    let folded_start = fold(text).find(&wanted)?;
    let (mut start, mut length, mut folded) = (None, 0, String::new());
    for (at, character) in text.char_indices() {
        folded.clear();
        fold_into(&mut folded, character);
        length += folded.len();
        if length > folded_start {
            let start = *start.get_or_insert(at);
            if length >= folded_start + wanted.len() {
                return (!wanted.is_empty()).then_some(start..at + character.len_utf8());
            }
        }
    }
    None
}

/// The kind of the first difference, and what each text has there. It follows "differs in".
pub fn difference(given: &str, actual: &str) -> String {
    let same = given.chars().zip(actual.chars()).take_while(|(one, other)| one == other);
    let same: usize = same.map(|(character, _)| character.len_utf8()).sum();
    let (yours, its) = (letter(&given[same..]), letter(&actual[same..]));
    let either = |test: fn(&str) -> bool| test(yours) || test(its);
    let kind = if either(|it| !it.is_ascii() && it.trim().is_empty()) {
        "a look-alike white space character"
    } else if either(|it| !it.is_ascii() && fold(it).is_empty()) {
        "an invisible character"
    } else if either(|it| it.starts_with(char::is_whitespace)) {
        let start = given[..same].trim_end_matches([' ', '\t']).len();
        let (yours, its) = (spacing(&given[start..]), spacing(&actual[start..]));
        return format!("white space: it has {its} where you have {yours}");
    } else if given[same..].nfd().take(2).eq(actual[same..].nfd().take(2)) {
        "Unicode normal form"
    } else if yours.to_lowercase() == its.to_lowercase() {
        "letter case"
    } else {
        "a look-alike character"
    };
    format!("{kind}: it has {} where you have {}", spelled(its), spelled(yours))
}

/// The first character, with any accents that follow it.
fn letter(text: &str) -> &str {
    let end = text.char_indices().skip(1).take(8).find(|(_, it)| !is_combining_mark(*it));
    &text[..end.map_or(text.floor_char_boundary(20), |(at, _)| at)]
}

fn spelled(letter: &str) -> String {
    if letter.is_empty() {
        return "nothing".into();
    }
    let points = Vec::from_iter(letter.chars().map(|it| format!("U+{:04X}", u32::from(it))));
    format!("\"{letter}\" ({})", points.join(" "))
}

/// Counts the white space at the start of `text`.
fn spacing(text: &str) -> String {
    let run = &text[..text.len() - text.trim_ascii_start().len()];
    let kinds = [('\r', "carriage return"), ('\n', "line break"), ('\t', "tab"), (' ', "space")];
    let mut counts = Vec::from_iter(kinds.into_iter().filter_map(|(kind, name)| {
        let count = run.matches(kind).count();
        Some((run.find(kind)?, format!("{count} {name}{}", if count == 1 { "" } else { "s" })))
    }));
    counts.sort();
    let counts = Vec::from_iter(counts.into_iter().map(|(_, count)| count));
    if counts.is_empty() { "none".into() } else { counts.join(" and ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_that_look_alike_are_found_and_their_difference_is_named() {
        for (given, actual, words) in [
            ("9 AM", "9\u{202f}AM", "white space character: it has \"\u{202f}\" (U+202F)"),
            ("a b", "a\u{a0}b", "(U+00A0) where you have \" \" (U+0020)"),
            ("ab", "a\u{200b}b", "an invisible character"),
            ("it's", "it’s", "a look-alike character: it has \"’\" (U+2019)"),
            ("\"a\"", "“a”", "U+201C"),
            ("a-b", "a—b", "U+2014"),
            ("a...", "a…", "U+2026"),
            ("pay", "p\u{430}y", "U+0430"),
            ("café", "cafe\u{301}", "normal form: it has \"e\u{301}\" (U+0065 U+0301)"),
            ("한", "\u{1112}\u{1161}\u{11ab}", "normal form"),
            ("a\n    b", "a\n\tb", "white space: it has 1 tab where you have 4 spaces"),
            ("a\nb", "a  \nb", "it has 2 spaces and 1 line break where you have 1 line break"),
            ("a = b", "a=b", "it has none where you have 1 space"),
        ] {
            let text = format!("x\n{actual} y");
            assert_eq!(find(&text, given).map(|found| &text[found]), Some(actual));
            let difference = difference(given, actual);
            assert!(difference.contains(words), "{difference}");
        }
        assert_eq!((find("abc", "abd"), find("a b", " ")), (None, None));
    }
}
