//! Text files as the file tools see them. The guest and the orchestrator share these rules, so that
//! what `read` shows is what `edit` and `grep` match.
//!
//! A file is UTF-8 unless a byte order mark says that it is UTF-16. No other encoding is guessed.
//! A line ends with LF, CRLF or a lone CR.

mod binary;
mod edit;
mod file;
mod lines;

pub use binary::{SAMPLE_BYTES, is_binary};
pub use edit::{EditError, MAX_EDITED_BYTES, Replacement};
pub use file::TextFile;
pub use lines::{LineEnd, lines, lines_with_ends};
