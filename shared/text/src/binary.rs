//! Tells a binary file from text, including text with a few NULs, such as a log after a crash.

use crate::lines;

/// How much of a file's start [`is_binary`] looks at.
pub const SAMPLE_BYTES: usize = 1 << 20;
/// How much is judged, after the NULs with which a log starts if it was truncated while open.
const JUDGED_BYTES: usize = 64 << 10;

/// `start` is the start of a file, decoded if it has a byte order mark. A file is binary if it has
/// a NUL, and what is around its NULs is not lines of text.
pub fn is_binary(start: &[u8]) -> bool {
    let sample = &start[..start.len().min(SAMPLE_BYTES)];
    let Some(first) = sample.iter().position(|byte| *byte != 0) else { return !sample.is_empty() };
    let judged = &sample[first..sample.len().min(first + JUDGED_BYTES)];
    if first == 0 && memchr::memchr(0, judged).is_none() {
        return false;
    }
    let line_ends = lines(judged).filter(|(_, end)| end.is_some()).count();
    let nul_runs = judged.windows(2).filter(|pair| pair[0] != 0 && pair[1] == 0).count();
    // Terminal output has BEL to CR, and ESC.
    let controls = judged.iter().filter(|byte| matches!(byte, 1..=6 | 14..=26 | 28..=31)).count();
    let length = judged.iter().filter(|byte| **byte != 0).count();
    line_ends == 0 || nul_runs > line_ends + 2 || controls * 50 > length
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_with_stray_nuls_is_text() {
        let hole = "\0".repeat(200_000);
        for text in [
            "",
            "no line end",
            "started\n\0\0restarted\n",
            "\x1b[1mbold\x1b[0m\0\r",
            &"each\0\n".repeat(100),
            &format!("{hole}rotated\n"),
            &format!("crashed\n{hole}restarted\n"),
        ] {
            assert!(!is_binary(text.as_bytes()), "{:?}", text.trim_matches('\0'));
        }
    }

    #[test]
    fn data_and_utf16_with_no_mark_are_binary() {
        let mut random = vec![0; 4096];
        fastrand::Rng::with_seed(1).fill(&mut random);
        let unmarked = Vec::from_iter("one\ntwo\n".encode_utf16().flat_map(u16::to_le_bytes));
        for data in [&random[..], &unmarked, &[0; 100], b"\x7fELF\x02\x01\x01\0\n", b"a\0b\0"] {
            assert!(is_binary(data), "{data:?}");
        }
    }
}
