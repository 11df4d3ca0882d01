//! Keeps a range of lines from a file that arrives in pieces, and numbers them.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use berth_machine::{MAX_NESTED_RESULT_CHARACTERS, ToolOutput};
use regex::{Captures, Regex};

use crate::secrets::Mask;

/// More than the model is ever shown.
const MAX_KEPT_BYTES: usize = 1 << 20;
/// How much text on each side of a range is masked together with it. No secret is longer.
const MARGIN_BYTES: usize = 32 << 10;
/// The part of a result that is left for the notes below the lines.
const NOTE_CHARACTERS: usize = 500;

/// A crash or a rotation can leave enough of them in a log to fill a page.
static NUL_RUN: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\x00{64,}").expect("the pattern is valid"));

pub struct Page {
    wanted: RangeInclusive<i64>,
    /// A cell sees line ends as they are, and strips the numbers that follow an LF. So for a cell,
    /// a lone CR ends no line.
    is_for_cell: bool,
    /// The line that the next byte belongs to.
    current: i64,
    /// The last byte so far.
    last: Option<u8>,
    /// How many lines up to the end of the range ended with a lone CR.
    lone_returns: i64,
    has_file_ended: bool,
    kept: Vec<u8>,
    before: Vec<u8>,
    after: Vec<u8>,
}

impl Page {
    pub fn new(wanted: RangeInclusive<i64>, is_for_cell: bool) -> Self {
        Self {
            wanted,
            is_for_cell,
            current: 1,
            last: None,
            lone_returns: 0,
            has_file_ended: false,
            kept: Vec::new(),
            before: Vec::new(),
            after: Vec::new(),
        }
    }

    pub fn feed(&mut self, piece: &[u8], is_last: bool) {
        for part in self.split(piece) {
            // A CRLF that two pieces share is one line end.
            let completes_crlf = !self.is_for_cell && self.last == Some(b'\r') && part == b"\n";
            self.current -= i64::from(completes_crlf);
            if self.wanted.contains(&self.current) {
                self.kept.extend_from_slice(part);
            } else if self.current < *self.wanted.start() {
                self.before.extend_from_slice(part);
            } else if self.after.len() < MARGIN_BYTES {
                self.after.extend_from_slice(part);
            }
            let ends_with_return = !self.is_for_cell && part.ends_with(b"\r");
            if self.current <= *self.wanted.end() {
                self.lone_returns += i64::from(ends_with_return) - i64::from(completes_crlf);
            }
            self.current += i64::from(ends_with_return || part.ends_with(b"\n"));
            self.last = part.last().copied();
        }
        self.before.drain(..self.before.len().saturating_sub(MARGIN_BYTES));
        self.has_file_ended = is_last;
    }

    fn split<'a>(&self, text: &'a [u8]) -> Box<dyn Iterator<Item = &'a [u8]> + 'a> {
        if self.is_for_cell {
            Box::new(text.split_inclusive(|byte| *byte == b'\n'))
        } else {
            Box::new(berth_text::lines_with_ends(text))
        }
    }

    /// Whether more of the file would add nothing that can be shown.
    pub fn is_full(&self) -> bool {
        self.is_whole() || self.kept.len() >= MAX_KEPT_BYTES
    }

    fn is_whole(&self) -> bool {
        self.has_file_ended || self.current > *self.wanted.end()
    }

    /// The range with secrets masked. This happens before lines are numbered, and includes the
    /// margins, so that a multi-line secret is found. Masking preserves line breaks.
    pub fn masked(&self, mask: &Mask) -> Vec<u8> {
        let all = [&self.before[..], &self.kept, &self.after].concat();
        let masked = mask.excerpt(&String::from_utf8_lossy(&all), !self.has_file_ended);
        let lines = self.split(masked.as_bytes()).skip(self.split(&self.before).count());
        lines.take(self.split(&self.kept).count()).flatten().copied().collect()
    }

    /// The exact result and its masked text, or why there is no exact one.
    pub fn for_cell(&self, masked: &[u8]) -> Result<(ToolOutput, String), &'static str> {
        let numbered = |text: &[u8]| -> String {
            let lines = self.split(text).map(String::from_utf8_lossy).zip(self.wanted.clone());
            lines.map(|(line, number)| format!("{number:>6}\t{line}")).collect()
        };
        let exact = numbered(&self.kept);
        if !self.is_whole() || exact.chars().nth(MAX_NESTED_RESULT_CHARACTERS).is_some() {
            Err("is too long for one result")
        } else if str::from_utf8(&self.kept).is_err() {
            Err("is not UTF-8")
        } else if exact.is_empty() {
            Ok((self.without_lines(), self.without_lines().text))
        } else {
            Ok((ToolOutput::ok(exact), numbered(masked)))
        }
    }

    /// As many whole lines as fit, and how to get the rest. They are measured in bytes, as a step's
    /// allowance is, so that one page does not eat into the share of the next.
    pub fn for_model(&self, masked: &[u8], max_characters: usize) -> ToolOutput {
        if masked.is_empty() {
            return self.without_lines();
        }
        let mut budget = max_characters - NOTE_CHARACTERS.min(max_characters / 2);
        let (mut text, mut next) = (String::new(), None);
        for ((line, end), number) in berth_text::lines(masked).zip(self.wanted.clone()) {
            let line = String::from_utf8_lossy(line);
            let count_nuls = |run: &Captures| format!("[{} NUL bytes]", run[0].len());
            let line = format!("{number:>6}\t{}\n", NUL_RUN.replace_all(&line, count_nuls));
            if line.len() <= budget && (end.is_some() || self.is_whole()) {
                budget -= line.len();
                text += &line;
                next = (!self.is_whole()).then_some(number + 1);
            } else if text.is_empty() {
                text += line[..line.floor_char_boundary(budget)].trim_end_matches('\n');
                text += &format!(
                    "\n[Line {number} is too long to show whole; see the rest with grep, or with \
                     cut -c in bash.]\n"
                );
                let is_only_line = self.is_whole() && self.split(masked).nth(1).is_none();
                next = (!is_only_line).then_some(number + 1);
                break;
            } else {
                next = Some(number);
                break;
            }
        }
        if let Some(next) = next {
            let extent = match self.line_count() {
                Some(count) => format!("The file has {count} lines"),
                None => "The file goes on".into(),
            };
            text += &format!("[{extent}. To read on, pass offset={next}; or use grep.]\n");
        }
        if self.lone_returns > 0 {
            text += "[Some lines end with a lone CR, which sed and other programs do not count as \
                     a line end.]\n";
        }
        ToolOutput::ok(text)
    }

    fn line_count(&self) -> Option<i64> {
        let has_open_line = match self.last {
            None | Some(b'\n') => false,
            Some(b'\r') => self.is_for_cell,
            Some(_) => true,
        };
        self.has_file_ended.then_some(self.current - 1 + i64::from(has_open_line))
    }

    fn without_lines(&self) -> ToolOutput {
        match (self.line_count(), *self.wanted.start()) {
            (Some(0), 1) => ToolOutput::ok("[The file is empty.]"),
            (Some(count), first) => ToolOutput::error(format!(
                "The file ends before line {first}: it has {count} lines. Start at an earlier one."
            )),
            (None, first) => ToolOutput::error(format!(
                "Line {first} is further into the file than read goes. Use sed -n or tail in bash."
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(file: &str, wanted: RangeInclusive<i64>, size: usize, limit: usize) -> String {
        let mut page = Page::new(wanted, false);
        file.as_bytes().chunks(size).for_each(|piece| page.feed(piece, false));
        page.feed(&[], true);
        page.for_model(&page.masked(&Mask::new([0; 32], [])), limit).text
    }

    #[test]
    fn a_range_does_not_depend_on_chunk_boundaries() {
        let file = "one\r\ntwö\r\n\nfour\rfive";
        for size in 1..=file.len() {
            assert_eq!(shown(file, 2..=3, size, 1000), "     2\ttwö\n     3\t\n");
            assert!(shown(file, 5..=5, size, 1000).starts_with("     5\tfive\n[Some lines end"));
            assert!(shown(file, 6..=6, size, 1000).contains("it has 5 lines"));
        }
    }

    #[test]
    fn following_each_pages_advice_shows_every_line_once() {
        let file: String = (1..=300).map(|n| format!("line {n}\n")).collect();
        let (mut seen, mut offset) = (String::new(), Some(1));
        while let Some(first) = offset {
            let page = shown(&file, first..=i64::MAX, 100, 1000);
            assert!(page.chars().count() <= 1000);
            let lines = page.lines().filter_map(|line| line.split_once('\t'));
            seen.extend(lines.map(|(_, line)| format!("{line}\n")));
            let advice = page.split_once("has 300 lines. To read on, pass offset=");
            offset = advice.map(|(_, rest)| rest.split(';').next().unwrap().parse().unwrap());
        }
        assert_eq!(seen, file);
    }

    #[test]
    fn a_long_line_is_cut_and_a_run_of_nuls_is_counted() {
        let file = format!("{}\n{}restarted\n", "é".repeat(2000), "\0".repeat(4096));
        let first = shown(&file, 1..=i64::MAX, 999, 1000);
        assert!(first.contains("é\n[Line 1 is too long") && first.contains("offset=2"), "{first}");
        assert_eq!(shown(&file, 2..=2, 999, 1000), "     2\t[4096 NUL bytes]restarted\n");
    }
}
