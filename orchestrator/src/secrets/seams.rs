//! Finds the remains of a secret in a line that a program partly overwrote or erased.

use std::collections::HashSet;
use std::ops::Range;

use berth_terminal::Rendered;

use super::formats;
use super::mask::{Findings, Found, Mask};

const LABEL: &str = "cut-off";
/// A shorter fragment reveals nothing, and is common in ordinary text.
const MIN_BYTES: usize = 4;
/// This many mixed letters and digits in a row are taken for the end of a key.
const MIN_RANDOM_BYTES: usize = 12;

impl Mask {
    /// Masks rendered output, including what is left of a secret on either side of each seam.
    pub fn rendered(&self, Rendered { text, seams }: Rendered) -> String {
        if seams.is_empty() {
            return text;
        }
        let bytes = text.as_bytes();
        let values = self.values.iter().map(|(value, _)| value.as_bytes());
        let parts: HashSet<&[u8]> = values.flat_map(|value| value.windows(MIN_BYTES)).collect();
        let is_part = |window: &&[u8]| parts.contains(window);
        let length = |windows| if windows == 0 { 0 } else { windows + MIN_BYTES - 1 };

        // Each search stops at the neighbouring seam, so that the time is linear.
        let mut fragments = Vec::new();
        for (index, &seam) in seams.iter().enumerate() {
            let previous = index.checked_sub(1).map_or(0, |index| seams[index]);
            let next = seams.get(index + 1).copied().unwrap_or(bytes.len());
            let before = bytes[previous.saturating_sub(MIN_BYTES - 1)..seam].windows(MIN_BYTES);
            let after = bytes[seam..bytes.len().min(next + MIN_BYTES - 1)].windows(MIN_BYTES);
            fragments.push(seam - length(before.rev().take_while(is_part).count())..seam);
            fragments.push(seam..seam + length(after.take_while(is_part).count()));
            fragments.extend(key_before(bytes, previous..seam));
            fragments.push(seam..seam + key_end(&bytes[seam..next]));
        }
        let found = fragments.into_iter().filter(|range| range.len() >= MIN_BYTES).map(|range| {
            let range = text.floor_char_boundary(range.start)..text.ceil_char_boundary(range.end);
            Found { start: range.start, range, label: LABEL }
        });
        let hidden = self.hidden(&text, found.collect());
        String::from_utf8_lossy(&self.replace(bytes, 0..bytes.len(), &hidden)).into()
    }
}

/// The start of a key in a well-known format, at the end of `part`.
fn key_before(bytes: &[u8], part: Range<usize>) -> Option<Range<usize>> {
    let line = bytes[part.clone()].rsplit(|byte| *byte == b'\n').next()?;
    if line.len() < MIN_BYTES {
        return None;
    }
    let end = line.len();
    let mut findings = Findings { values: Vec::new(), keys: Vec::new(), undecided: end, held: end };
    formats::find(line, 0, &mut findings);
    Some(part.end - (end - findings.undecided)..part.end)
}

/// The length of what looks like the end of a key, or of a password in a URL.
fn key_end(rest: &[u8]) -> usize {
    let is_in_key = |byte: &&u8| formats::is_token(byte) || b"+/=%".contains(byte);
    let word = &rest[..rest.iter().take_while(is_in_key).count()];
    let is_random = |run: &[u8]| {
        let is_mixed = run.iter().any(u8::is_ascii_digit)
            || run[1..].iter().any(u8::is_ascii_uppercase)
                && run.iter().any(u8::is_ascii_lowercase);
        is_mixed && run.iter().any(u8::is_ascii_alphabetic)
    };
    let runs = word.split(|byte| !byte.is_ascii_alphanumeric());
    let is_key = runs.filter(|run| run.len() >= MIN_RANDOM_BYTES).any(is_random);
    if is_key || rest.get(word.len()) == Some(&b'@') { word.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use berth_terminal::Screen;

    use super::super::mask::tests::{made_up, mask, outline};

    const VALUE: &str = "correct horse, battery";

    fn shown(output: &str) -> String {
        let (mask, mut screen) = (mask(&[VALUE]), Screen::new(1 << 20));
        screen.feed(output.as_bytes());
        let mut text = mask.rendered(screen.finish());
        mask.text(&mut text);
        outline(&text)
    }

    #[test]
    fn a_secret_that_is_coloured_or_partly_overwritten_is_hidden() {
        for secret in [VALUE, &format!("ghp_{}", made_up(36, 1))] {
            let (start, end) = secret.split_at(7);
            let bold: String = secret.chars().map(|it| format!("{it}\x08{it}")).collect();
            for (output, expected) in [
                (format!("<{start}\x1b[31m{end}\x1b[m>"), "<#>"),
                (format!("<{bold}>"), "<#>"),
                (format!("{secret}>\r....."), ".....#>"),
                (format!("<{secret}\x1b[9D........."), "<#........."),
                (format!("<{secret}\x1b[9D\x1b[K\n"), "<#\n"),
                (format!("{secret}\x08\x08..\r....."), ".....#.."),
            ] {
                assert_eq!(shown(&output), expected, "{output:?}");
            }
        }
        assert_eq!(shown("http://u:hunter2@host\r........."), ".........#@host");
    }

    #[test]
    fn ordinary_redrawn_text_is_not_masked() {
        assert_eq!(shown("Downloading model-00001\rDone"), "Doneloading model-00001");
        assert_eq!(shown("wait\r\x1b[Khttp://localhost:8080\n"), "http://localhost:8080\n");
        assert_eq!(shown("step 1\x082\x083"), "step 3");
    }
}
