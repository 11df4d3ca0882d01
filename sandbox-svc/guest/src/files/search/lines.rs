//! Searches the lines of one file.

use std::collections::VecDeque;
use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use berth_wire::message::{Fault, GrepMode, GrepOptions, Hit, Problem, Search};
use encoding_rs_io::DecodeReaderBytesBuilder;
use regex::bytes::{Regex, RegexBuilder};

use super::findings::Findings;
use crate::files::content;

/// A longer line is searched in pieces of this size.
const MAX_LINE: usize = 4 << 20;
const MAX_SHOWN_LINE: usize = 1000;

pub struct Grep<'a> {
    regex: Regex,
    options: &'a GrepOptions,
}

#[derive(PartialEq)]
pub enum Searched {
    Text,
    Binary,
}

impl<'a> Grep<'a> {
    pub fn new(search: &'a Search) -> Result<Self, Fault> {
        let options = &search.options;
        let regex =
            RegexBuilder::new(&search.pattern).case_insensitive(options.ignore_case).build();
        Ok(Self { regex: regex.map_err(|error| Fault::invalid("pattern", error))?, options })
    }

    pub fn file(&self, path: &Path, findings: &mut Findings) -> io::Result<Searched> {
        let file = content::open(path, OpenOptions::new().read(true))?;
        let mut text =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        let mut start = Vec::new();
        (&mut text).take(berth_text::SAMPLE_BYTES as u64).read_to_end(&mut start)?;
        if berth_text::is_binary(&start) {
            return Ok(Searched::Binary);
        }
        self.search(path, Lines::new(start.as_slice().chain(BufReader::new(text))), findings)?;
        Ok(Searched::Text)
    }

    fn search(
        &self,
        path: &Path,
        mut lines: Lines<impl BufRead>,
        findings: &mut Findings,
    ) -> io::Result<()> {
        let mode = self.options.mode();
        let mut before = VecDeque::new();
        let mut owed_after = 0;
        let mut count = 0;
        let mut is_utf8 = true;
        while !findings.should_stop() && lines.advance()? {
            let (line, line_number) = (&lines.line[..], lines.number);
            // A piece of a line may start or end inside a character.
            is_utf8 &= lines.is_partial || str::from_utf8(line).is_ok();
            let found = self.regex.find(line);
            count += u64::from(found.is_some());
            let hit = |position, is_context| Hit {
                line_number,
                line: around(line, position),
                is_context,
                ..Hit::default()
            };
            match (mode, found) {
                (GrepMode::Files, Some(_)) => break,
                (GrepMode::Files | GrepMode::Counts, _) => {}
                (GrepMode::Lines, Some(found)) => {
                    before.drain(..).for_each(|context| findings.add(path, context));
                    findings.add(path, hit(found.start(), false));
                    owed_after = self.options.lines_after;
                }
                (GrepMode::Lines, None) if owed_after > 0 => {
                    findings.add(path, hit(0, true));
                    owed_after -= 1;
                }
                (GrepMode::Lines, None) if self.options.lines_before > 0 => {
                    if before.len() == self.options.lines_before as usize {
                        before.pop_front();
                    }
                    before.push_back(hit(0, true));
                }
                (GrepMode::Lines, None) => {}
            }
        }
        match mode {
            GrepMode::Files if count > 0 => findings.add(path, Hit::default()),
            GrepMode::Counts if count > 0 => findings.add(path, Hit { count, ..Hit::default() }),
            _ => {}
        }
        if !is_utf8 {
            findings.note(Problem::NotUtf8, path);
        }
        Ok(())
    }
}

/// Reads the lines that `berth_text::lines` would give, from a stream.
struct Lines<R> {
    reader: R,
    /// The current line, without its end.
    line: Vec<u8>,
    number: u64,
    /// Whether `line` is only a piece of a longer one.
    is_partial: bool,
    has_ended: bool,
}

impl<R: BufRead> Lines<R> {
    fn new(reader: R) -> Self {
        Self { reader, line: Vec::new(), number: 0, is_partial: false, has_ended: true }
    }

    /// Moves to the next line or piece. Returns whether there is one.
    fn advance(&mut self) -> io::Result<bool> {
        self.line.clear();
        self.number += u64::from(self.has_ended);
        self.is_partial = !self.has_ended;
        loop {
            let buffer = self.reader.fill_buf()?;
            if buffer.is_empty() {
                return Ok(!self.line.is_empty());
            }
            let length = memchr::memchr2(b'\r', b'\n', buffer).unwrap_or(buffer.len());
            let taken = length.min(MAX_LINE - self.line.len());
            self.line.extend_from_slice(&buffer[..taken]);
            let next = buffer.get(taken).copied();
            self.has_ended = matches!(next, Some(b'\r' | b'\n'));
            self.reader.consume(taken + usize::from(self.has_ended));
            if next == Some(b'\r') && self.reader.fill_buf()?.starts_with(b"\n") {
                self.reader.consume(1);
            }
            if next.is_some() {
                self.is_partial |= !self.has_ended;
                return Ok(true);
            }
        }
    }
}

/// The line, or the part of a long one that shows the match.
fn around(line: &[u8], position: usize) -> String {
    let latest_start = line.len().saturating_sub(MAX_SHOWN_LINE);
    let start = position.saturating_sub(MAX_SHOWN_LINE / 4).min(latest_start);
    let end = line.len().min(start + MAX_SHOWN_LINE);
    let mark = |cut| if cut { "…" } else { "" };
    let text = String::from_utf8_lossy(&line[start..end]);
    format!("{}{text}{}", mark(start > 0), mark(end < line.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_do_not_depend_on_the_size_of_the_buffer() {
        let text = &b"one\r\n\ntwo\r\r\nthree\rlast"[..];
        let expected = berth_text::lines(text).map(|(line, _)| line.to_vec());
        let expected = Vec::from_iter((1..).zip(expected));
        for capacity in 1..=text.len() {
            let mut lines = Lines::new(BufReader::with_capacity(capacity, text));
            let mut read = Vec::new();
            while lines.advance().unwrap() {
                read.push((lines.number, lines.line.clone()));
            }
            assert_eq!(read, expected);
        }
    }
}
