//! Fuzzes the rules for text files. The input's first two bytes choose the lines to replace, and the
//! rest is the file. It checks that:
//!
//! - Splitting into lines loses no byte.
//! - Lines that are copied from what `read` shows always match.
//! - An edit changes what is shown just as it would change plain text.

#![no_main]

use berth_text::{EditError, Replacement, TextFile, lines_with_ends};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| {
    let [first, count, bytes @ ..] = input else { return };
    assert_eq!(Vec::from_iter(lines_with_ends(bytes)).concat(), bytes);

    let mut file = TextFile::decode(bytes);
    let shown = file.shown();
    if file.is_malformed() || file.is_binary() || shown.contains('\u{feff}') {
        return;
    }
    assert_eq!(file.encode(), bytes);
    let lines = shown.split_inclusive('\n').skip(usize::from(first % 8));
    let old = String::from_iter(lines.take(usize::from(count % 8)));
    if old.is_empty() {
        return;
    }
    let new = format!("é\n{}", old.to_ascii_uppercase());
    match file.replace(Replacement { old: &old, new: &new, all: true }) {
        Ok(_) => assert_eq!(TextFile::decode(&file.encode()).shown(), shown.replace(&old, &new)),
        Err(error) => assert_ne!(error, EditError::Absent),
    }
});
