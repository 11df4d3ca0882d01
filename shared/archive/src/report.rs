//! Collects the warnings and errors about individual files in a transfer, to show to the user. The
//! number of warnings kept is bounded.

use std::fmt::Display;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[derive(Debug, Default)]
pub struct Report {
    warnings: Vec<String>,
    /// How many warnings there were past the limit.
    unlisted: usize,
    unreadable: usize,
    first_unreadable: String,
}

impl Report {
    /// The maximum number of files that warnings name.
    pub const MAX_NAMED: usize = 100;

    /// One line for each file that changed or was left out, and then a count of any others.
    pub fn warnings(&self) -> Vec<String> {
        let mut lines = self.warnings.clone();
        if self.unlisted > 0 {
            lines.push(format!("{} more files changed or were left out", self.unlisted));
        }
        lines
    }

    /// Why the copy is incomplete, if a file that is still there could not be read.
    pub fn failure(&self) -> Option<String> {
        let others = match self.unreadable.checked_sub(1)? {
            0 => String::new(),
            more => format!(" and {more} more"),
        };
        Some(format!("cannot read {}{others}; everything else was copied", self.first_unreadable))
    }

    /// Adds a warning if the size or modification time of `file` has changed since `before`.
    pub fn check_unchanged(&mut self, path: &Path, file: &File, before: &Metadata) {
        let version = |it: &Metadata| (it.len(), it.mtime(), it.mtime_nsec());
        if !file.metadata().is_ok_and(|after| version(&after) == version(before)) {
            self.changed(path);
        }
    }

    pub(crate) fn changed(&mut self, path: &Path) {
        self.warn(path, "changed while it was read; copy it again once it is at rest");
    }

    pub(crate) fn left_out(&mut self, path: &Path, error: &io::Error) {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => {
                self.warn(path, "was left out: it vanished during the copy");
            }
            ErrorKind::Unsupported => self.warn(path, format_args!("was left out: {error}")),
            _ => {
                self.warn(path, format_args!("was left out: {error}"));
                if self.unreadable == 0 {
                    self.first_unreadable = path.display().to_string();
                }
                self.unreadable += 1;
            }
        }
    }

    fn warn(&mut self, path: &Path, what: impl Display) {
        if self.warnings.len() < Self::MAX_NAMED {
            self.warnings.push(format!("{} {what}", path.display()));
        } else {
            self.unlisted += 1;
        }
    }
}
