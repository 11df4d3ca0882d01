//! Writes text, JSON and tables to standard output and standard error, with control characters made
//! harmless.

use std::{
    fmt::Display,
    fs::File,
    io::{self, IsTerminal, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
};

use anyhow::{Context, Result};
use serde_json::Value;

use super::one_line;
use crate::schema::{self, Unset};

const CELL_CHARACTERS: usize = 100;

/// The reader closed the pipe, as `| head` does. No message is printed for this.
#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
pub struct OutputClosed;

/// Replaces control characters with visible ones. Each is handled on its own, so an escape sequence
/// that is split between two chunks of a stream is also harmless.
pub fn sanitize(text: &str) -> String {
    let visible = |character| match character {
        '\n' | '\t' => Some(character),
        '\r' => None,
        '\0'..='\x1f' => char::from_u32('␀' as u32 + character as u32),
        _ if is_other_control(character) => Some(char::REPLACEMENT_CHARACTER),
        _ => Some(character),
    };
    text.chars().filter_map(visible).collect()
}

/// Delete, the 8-bit controls, and the overrides that make text read in another order.
fn is_other_control(character: char) -> bool {
    matches!(character, '\x7f'..='\u{9f}' | '\u{202d}' | '\u{202e}')
}

/// Decodes a stream of UTF-8, in which a character may be split between chunks.
pub(super) struct Decoder(encoding_rs::Decoder);

impl Default for Decoder {
    fn default() -> Self {
        Self(encoding_rs::UTF_8.new_decoder_without_bom_handling())
    }
}

impl Decoder {
    pub(super) fn text(&mut self, chunk: &[u8]) -> String {
        // With this capacity, one call decodes the whole chunk.
        let capacity = self.0.max_utf8_buffer_length(chunk.len()).unwrap_or_default();
        let mut text = String::with_capacity(capacity);
        let _ = self.0.decode_to_string(chunk, &mut text, false);
        text
    }
}

/// Writes a stream's bytes unchanged, except that they are sanitized for a terminal.
pub struct Relay<W> {
    to: W,
    for_terminal: Option<Decoder>,
}

impl<W: Write + IsTerminal> Relay<W> {
    pub fn to(to: W) -> Self {
        Self { for_terminal: to.is_terminal().then(Decoder::default), to }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        match &mut self.for_terminal {
            Some(decoder) => write(&mut self.to, sanitize(&decoder.text(bytes)).as_bytes()),
            None => write(&mut self.to, bytes),
        }
    }
}

fn write(to: &mut impl Write, bytes: &[u8]) -> Result<()> {
    match to.write_all(bytes).and_then(|()| to.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(OutputClosed.into()),
        written => written.context("cannot write the output"),
    }
}

/// Prints whole lines of a result.
pub fn print(text: &str) -> Result<()> {
    let ending = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    write(&mut io::stdout(), (sanitize(text) + ending).as_bytes())
}

pub fn print_json(value: &Value) -> Result<()> {
    print(&escape_controls(&format!("{value:#}")))
}

/// Escapes the control characters that JSON allows unescaped, so that [`sanitize`] does not change
/// the strings.
fn escape_controls(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match is_other_control(character) {
            true => escaped += &format!("\\u{:04x}", character as u32),
            false => escaped.push(character),
        }
    }
    escaped
}

pub fn print_json_list<M: prost::Message>(items: &[M]) -> Result<()> {
    let items = items.iter().map(|item| schema::json(item, Unset::Shown));
    print_json(&items.collect::<Result<_>>()?)
}

pub fn print_list<M: prost::Message, const N: usize>(
    items: &[M],
    json: bool,
    header: [&str; N],
    row: impl Fn(&M) -> [String; N],
) -> Result<()> {
    if json {
        return print_json_list(items);
    }
    let rows = items.iter().map(|item| row(item).map(|cell| one_line(&cell, CELL_CHARACTERS)));
    print_table(std::iter::once(header.map(String::from)).chain(rows).collect())
}

/// Every row must have the same number of cells.
pub fn print_table<Row: AsRef<[String]>>(rows: Vec<Row>) -> Result<()> {
    let rows = Vec::from_iter(rows.iter().map(Row::as_ref));
    let columns = rows.first().map_or(0, |row| row.len());
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = Vec::from_iter((0..columns).filter_map(width));
    rows.iter().try_for_each(|row| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell}{}", " ".repeat(width + 2 - cell.chars().count())));
        print(cells.collect::<String>().trim_end())
    })
}

/// Errors are ignored, since a command should not fail because its progress cannot be shown.
pub fn write_stderr(text: &str) {
    let _ = io::stderr().write_all(sanitize(text).as_bytes());
}

pub fn note(text: impl Display) {
    write_stderr(&format!("{text}\n"));
}

/// Whether both streams go to one terminal, file or pipe, where an answer must not appear twice.
pub fn stdout_is_stderr() -> bool {
    let identity = |descriptor: BorrowedFd| {
        let metadata = File::from(descriptor.try_clone_to_owned().ok()?).metadata().ok()?;
        Some((metadata.dev(), metadata.ino()))
    };
    identity(io::stdout().as_fd()).is_some_and(|it| Some(it) == identity(io::stderr().as_fd()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_control_character_but_newline_and_tab_gets_through() {
        let everything: String = (char::MIN..=char::MAX).collect();
        let controls: String = sanitize(&everything).matches(char::is_control).collect();
        assert_eq!(controls, "\t\n");
        assert_eq!(sanitize("\x1b]0;x\x07é\r\n"), "␛]0;x␇é\n");
    }

    #[test]
    fn json_is_printed_without_changing_its_strings() {
        let value = Value::from("\x1b\r\x7f\u{9b}\u{202e}é");
        let printed = sanitize(&escape_controls(&value.to_string()));
        assert_eq!(serde_json::from_str::<Value>(&printed).unwrap(), value);
    }

    #[test]
    fn a_character_split_between_chunks_stays_whole() {
        let mut decoder = Decoder::default();
        let text: String = b"a\xe8\xaa\x9e\xffb".chunks(1).map(|it| decoder.text(it)).collect();
        assert_eq!(text, "a語\u{fffd}b");
    }
}
