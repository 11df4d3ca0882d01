//! Reads files of `.gitignore` patterns, with git's meaning for each pattern.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use berth_shared::text::escape_braces;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::input;

const MAX_FILE_MIB: u64 = 16;

/// The patterns in those `files` that exist, relative to `folder`. Later ones win. An unreadable
/// file is an error, since continuing would upload the files that it excludes.
pub fn read(
    folder: &Path,
    files: &[PathBuf],
    ignores_case: bool,
    notes: &mut Vec<String>,
) -> io::Result<Gitignore> {
    let mut rules = GitignoreBuilder::new(folder);
    rules.case_insensitive(ignores_case).map_err(io::Error::other)?;
    for file in files.iter().filter(|file| file.is_file()) {
        let read = || input::bytes(File::open(file)?, MAX_FILE_MIB);
        let bytes = read().map_err(|error| {
            io::Error::other(format!("{}: {error}; fix that, or use --no-ignore", file.display()))
        })?;
        // The crate's own reader stops at the first line that is not UTF-8.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        for (number, line) in (1..).zip(text.lines()) {
            if let Err(error) = rules.add_line(None, &escape_braces(line)) {
                notes.push(format!("line {number} of {} is not applied: {error}", file.display()));
            }
        }
    }
    rules.build().map_err(io::Error::other)
}
