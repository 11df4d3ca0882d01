//! Fuzzes the rendering of a program's output. The input's first byte says where to split the rest.
//! It checks that:
//!
//! - The text has no escape code, and does not depend on where the output is split.
//! - Seams are in order and between characters.
//! - Condensed output can be continued, and memory stays bounded.

#![no_main]

use berth_terminal::{Screen, is_plain, printable};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| {
    let Some((&split, output)) = input.split_first() else { return };
    let (first, rest) = output.split_at(output.len().min(split.into()));
    let screen = |pieces: &[&[u8]]| {
        let mut screen = Screen::new(1 << 20);
        pieces.iter().for_each(|piece| screen.feed(piece));
        assert!(screen.size() < 8 << 20);
        screen
    };
    let whole = screen(&[output]).finish();
    assert!(is_plain(whole.text.as_bytes()));
    assert!(whole.seams.is_sorted());
    assert!(whole.seams.iter().all(|seam| whole.text.is_char_boundary(*seam)));
    assert_eq!(screen(&[first, rest]).finish(), whole);

    let condensed = screen(&[first]).condense(u64::from(split / 2));
    assert!(is_plain(screen(&[&condensed, rest]).finish().text.as_bytes()));

    let found = printable(output);
    assert!(found.offsets.is_sorted() && found.offsets.len() == found.text.len() + 1);
});
