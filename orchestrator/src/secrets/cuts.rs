//! Finds the remains of a secret where a sandbox has truncated long output in the middle of it.

use std::sync::LazyLock;

use regex::Regex;

use super::formats::{self, MAX_TOKEN_BYTES};
use super::mask::{Found, Mask};

const LABEL: &str = "cut-off";
/// A shorter fragment of a value reveals nothing, and is common in ordinary text.
const MIN_VALUE_BYTES: usize = 4;
const MIN_KEY_BYTES: usize = 8;
/// No secret is longer, even with escapes.
const MAX_SECRET_BYTES: usize = 32 << 10;
/// A result has five parts that may be truncated. The limit bounds the cost of forged markers.
const MAX_GAPS: usize = 16;

/// The marker that the sandbox service puts in place of the middle of a stream or a cell's value.
static GAP: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\n\[(the middle of these [0-9]+ bytes is|[0-9]+ bytes) left out\]\n")
        .expect("the pattern is valid")
});

pub fn at_gaps(mask: &Mask, text: &str) -> Vec<Found<'static>> {
    let gaps = GAP.find_iter(text).take(MAX_GAPS);
    let fragments = gaps.flat_map(|gap| {
        before(mask, text, gap.start()).into_iter().chain(after(mask, text, gap.end()))
    });
    fragments.collect()
}

/// The start of a secret that ends at `cut`.
pub fn before(mask: &Mask, text: &str, cut: usize) -> Option<Found<'static>> {
    let first = cut.saturating_sub(MAX_SECRET_BYTES);
    let start = first + mask.find(&text.as_bytes()[first..cut], 0).undecided;
    (cut - start >= MIN_VALUE_BYTES).then_some(Found { start, range: start..cut, label: LABEL })
}

/// The end of a secret that starts at `cut`.
pub fn after(mask: &Mask, text: &str, cut: usize) -> Option<Found<'static>> {
    let rest = &text.as_bytes()[cut..text.len().min(cut + MAX_SECRET_BYTES)];
    let of_values = mask.values.iter().filter_map(|(value, _)| {
        let ends = (MIN_VALUE_BYTES..value.len()).map(|n| &value.as_bytes()[value.len() - n..]);
        ends.rev().find(|end| rest.starts_with(end)).map(<[u8]>::len)
    });
    let length = of_values.chain(key_end(rest)).max()?;
    Some(Found { start: cut, range: cut..cut + length, label: LABEL })
}

/// The length of a key's tail. With no prefix, it is recognised by its characters or a PEM footer.
fn key_end(rest: &[u8]) -> Option<usize> {
    let is_body = |byte: &&u8| formats::pem::is_base64(byte) || b"=\\ \t\r\n".contains(byte);
    let base64 = rest.iter().take_while(is_body).count();
    let footer = rest[base64..].strip_prefix(b"-----END ").unwrap_or_default();
    let name = footer.split(|byte| *byte == b'-').next().unwrap_or_default();
    if name.ends_with(b"PRIVATE KEY") {
        return Some(base64);
    }
    let word = &rest[..rest.iter().take_while(|byte| formats::is_token(byte)).count()];
    let is_mixed = word.iter().any(u8::is_ascii_alphabetic)
        && word.iter().any(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase());
    (is_mixed && (MIN_KEY_BYTES..=MAX_TOKEN_BYTES).contains(&word.len())).then_some(word.len())
}

#[cfg(test)]
mod tests {
    use super::super::mask::tests::{made_up, mask, masked, outline, pem};

    const GAP: &str = "\n[the middle of these 9999999 bytes is left out]\n";

    #[test]
    fn both_parts_of_a_secret_that_is_cut_are_hidden() {
        let (value, key) = ("correct horse, battery", format!("ghp_{}", made_up(36, 1)));
        for (secret, cut) in [(value, 11), (&key, 20)] {
            let text = format!("a {}{GAP}{} z", &secret[..cut], &secret[cut..]);
            assert_eq!(outline(&masked(&[value], &text)), format!("a #{GAP}# z"));
            let lines = [format!("a {}…", &secret[..cut]), format!("…{} z", &secret[cut..])];
            let shown = mask(&[value]).lines(&[&lines[0], &lines[1]], '…');
            assert_eq!(outline(&shown.join("|")), "a #…|…# z");
        }
        let end = outline(&masked(&[], &format!("{GAP}{}", &pem()[40..])));
        assert_eq!(end, format!("{GAP}#\n#\n#\n-----END EC PRIVATE KEY-----\n"));
    }

    #[test]
    fn ordinary_text_at_a_cut_is_not_masked() {
        let text = format!("1234\n12{GAP}56789012\nand so on");
        assert_eq!(masked(&["correct horse"], &text), text);
    }
}
