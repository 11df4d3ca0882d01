//! Finds the lines of private keys, whatever line numbers, diff marks or quotes surround them.
//!
//! Nearby runs of base64 form a block. The armour, a `BEGIN` or `END` line, says whether a block is
//! a private key or something public such as a certificate. A block with no armour is treated as
//! part of a key if it has a line of random bytes that is as wide as a key's.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::super::examples::is_random;
use super::super::mask::{Findings, Found};

const LABEL: &str = "private-key";
/// The line widths of PEM and OpenSSH keys. `base64` and MIME wrap at [`USUAL_WIDTH`].
const WIDTHS: [usize; 2] = [64, 70];
const MAX_WIDTH: usize = WIDTHS[1];
const USUAL_WIDTH: usize = 76;
/// A shorter run is recognised only as the line before `END`.
const MIN_LINE: usize = 16;
const MIN_LAST_LINE: usize = 4;
/// What may lie between two lines of a block: a path, headers or empty lines.
const MAX_GAP_BYTES: usize = 256;
const MAX_GAP_BREAKS: usize = 4;
/// A key of 8,192 bits has 100 lines.
const MAX_LINES: usize = 128;
const MAX_BLOCK_BYTES: usize = 32 << 10;
/// How far back the start of a line, and the line before it, are looked for.
const MAX_PREFIX_BYTES: usize = 64;
const MAX_NAME_BYTES: usize = 40;

#[derive(Clone, Copy, PartialEq)]
enum Armour {
    Private,
    Public,
}

struct Block {
    /// Up to the end of its last line.
    span: Range<usize>,
    armour: Option<Armour>,
    lines: Vec<Range<usize>>,
    /// Whether one of them has a key's width and a line to itself.
    has_full_line: bool,
}

#[derive(Default)]
struct Scan<'a> {
    bytes: &'a [u8],
    from: usize,
    block: Option<Block>,
    /// The span of each block that has ended, and its lines if it is a key.
    ended: Vec<(Range<usize>, Vec<Range<usize>>)>,
    /// Line breaks since the open block's last line.
    breaks: usize,
    /// The last run that could be a key's last line, and the last such before a line break.
    last_run: Range<usize>,
    last_run_above: Range<usize>,
    /// Where the last word of this line ends.
    word_end: Option<usize>,
    /// Where wrapped base64 ends on this line, and on the one above.
    wrapped_end: Option<usize>,
    wrapped_end_above: Option<usize>,
}

/// Finds the lines that end after `from`. Call it after every other search: it keeps a stream from
/// being cut inside a block.
pub fn find(bytes: &[u8], from: usize, findings: &mut Findings) {
    let mut scan = Scan { bytes, from, ..Default::default() };
    for (token, range) in tokens(bytes) {
        scan.end_if_far(&range);
        match token {
            Token::Break => scan.line_break(),
            Token::Run => scan.run(range),
            Token::Begin(armour) => scan.begin(armour, range),
            Token::End(armour) => scan.end(armour, range),
            Token::UnfinishedMarker => findings.hold_from(range.start.max(from)),
            Token::Other => {}
        }
    }
    // Holding back every word would stall live output, so a line's first few letters may be shown.
    let last = &bytes[scan.last_run.clone()];
    if scan.last_run.end == bytes.len() && last.len() <= MAX_WIDTH && is_mixed_case(last) {
        findings.hold_from(scan.last_run.start.max(from));
    }
    if let Some(block) = &scan.block {
        findings.hold_from(block.span.start.max(from));
    }
    scan.close();
    for (span, lines) in scan.ended {
        let start = span.start.max(from);
        if span.contains(&findings.held) {
            findings.hold_from(start);
        }
        let lines = lines.into_iter().map(|line| line.start.max(from)..line.end);
        let lines = lines.filter(|line| !line.is_empty());
        findings.keys.extend(lines.map(|range| Found { start, range, label: LABEL }));
    }
}

/// Every run that could be masked as a key's line if it were shown without its neighbours.
pub fn possible_lines(bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let runs = tokens(bytes).filter(|(token, _)| *token == Token::Run).map(|(_, run)| run);
    runs.filter(|run| (MIN_LINE..=MAX_WIDTH).contains(&run.len()))
}

impl Scan<'_> {
    fn end_if_far(&mut self, next: &Range<usize>) {
        let is_far = |block: &Block| {
            next.start - block.span.end > MAX_GAP_BYTES
                || next.end - block.span.start > MAX_BLOCK_BYTES
                || self.breaks > MAX_GAP_BREAKS
                || (block.lines.len() > MAX_LINES && block.armour.is_none())
        };
        if self.block.as_ref().is_some_and(is_far) {
            self.close();
        }
    }

    fn line_break(&mut self) {
        self.breaks += 1;
        self.last_run_above = self.last_run.clone();
        self.word_end = None;
        self.wrapped_end_above = self.wrapped_end.take();
    }

    fn run(&mut self, run: Range<usize>) {
        let text = &self.bytes[run.clone()];
        if run.len() >= MIN_LINE && run.end > self.from && self.is_line(&run) {
            let is_full = WIDTHS.contains(&run.len()) && self.starts_line(run.start);
            let block = self.block.get_or_insert_with(|| Block::new(run.clone(), None));
            block.span.end = run.end;
            block.lines.push(run.clone());
            block.has_full_line |= is_full;
            self.breaks = 0;
        }
        if (WIDTHS[0]..=USUAL_WIDTH).contains(&run.len()) && is_mixed_case(text) {
            self.wrapped_end = Some(run.end);
        }
        if run.len() > 1 && text.iter().any(u8::is_ascii_alphabetic) {
            self.word_end = Some(run.end);
        }
        if run.len() >= MIN_LAST_LINE {
            self.last_run = run;
        }
    }

    /// Whether `run` belongs to the open block, or starts one.
    fn is_line(&self, run: &Range<usize>) -> bool {
        let text = &self.bytes[run.clone()];
        let is_part_of_name = self.bytes.get(run.end).is_some_and(|next| b".:-_".contains(next));
        let fits = match self.block.as_ref().map(|block| block.armour) {
            Some(Some(_)) => !is_part_of_name || run.len() >= 2 * MIN_LINE,
            Some(None) => !is_part_of_name && run.len() <= MAX_WIDTH,
            None => {
                // The last line of other base64 can have any width.
                let is_continuation = is_near(self.wrapped_end_above, run.start);
                WIDTHS.contains(&run.len())
                    && !is_part_of_name
                    && !is_continuation
                    && !encodes_text(text)
            }
        };
        fits && is_random(text)
    }

    /// Whether only marks, numbers or `grep`'s path come before `at`, and not a field's name.
    fn starts_line(&self, at: usize) -> bool {
        let prefix = &self.bytes[at.saturating_sub(MAX_PREFIX_BYTES)..at];
        match prefix {
            // This hash is as wide as a key's line.
            [.., b'a' | b'A', b'3', b'8', b'4', b'-' | b':'] => false,
            [.., last, b':'] if last.is_ascii_alphanumeric() => true,
            _ => {
                matches!(prefix.trim_ascii_end(), [.., b'0'..=b'9', b':' | b'-'])
                    || !is_near(self.word_end, at)
            }
        }
    }

    fn begin(&mut self, armour: Armour, marker: Range<usize>) {
        self.close();
        self.breaks = 0;
        self.wrapped_end = None;
        if marker.start >= self.from {
            self.block = Some(Block::new(marker, Some(armour)));
        }
    }

    fn end(&mut self, armour: Armour, marker: Range<usize>) {
        let last = if self.breaks > 0 { &self.last_run_above } else { &self.last_run }.clone();
        let block = self.block.get_or_insert_with(|| Block::new(last.clone(), None));
        let is_last_line = match block.lines.last() {
            Some(line) => last.start >= line.end,
            None => {
                let text = &self.bytes[last.clone()];
                last.start >= block.span.start
                    && is_near(Some(last.end), marker.start)
                    && (is_random(text) || (text.ends_with(b"=") && is_mixed_case(text)))
            }
        };
        if is_last_line {
            block.lines.push(last);
        } else if block.lines.is_empty() && block.armour.is_none() {
            block.span.start = marker.start;
        }
        block.span.end = marker.end;
        if block.armour != Some(Armour::Private) {
            block.armour = Some(armour);
        }
        self.close();
    }

    fn close(&mut self) {
        let Some(Block { span, armour, lines, has_full_line }) = self.block.take() else { return };
        let is_key = match armour {
            Some(armour) => armour == Armour::Private,
            None => has_full_line && lines.len() <= MAX_LINES,
        };
        self.ended.push((span, if is_key { lines } else { Vec::new() }));
    }
}

impl Block {
    fn new(span: Range<usize>, armour: Option<Armour>) -> Self {
        Self { span, armour, lines: Vec::new(), has_full_line: false }
    }
}

fn is_near(end: Option<usize>, start: usize) -> bool {
    end.is_some_and(|end| start - end <= MAX_PREFIX_BYTES)
}

/// A capitalised word does not count.
fn is_mixed_case(text: &[u8]) -> bool {
    text.iter().any(u8::is_ascii_lowercase) && text.iter().skip(1).any(u8::is_ascii_uppercase)
}

/// Every other line of 70 starts in the middle of a group of four.
fn encodes_text(line: &[u8]) -> bool {
    // A line may start and end in the middle of a character.
    const MAX_BROKEN_BYTES: usize = 6;
    let parts = [0, 2].into_iter().filter_map(|skipped| line.get(skipped..skipped + WIDTHS[0]));
    parts.filter_map(|part| BASE64_STANDARD.decode(part).ok()).any(|bytes| {
        let broken: usize = bytes.utf8_chunks().map(|chunk| chunk.invalid().len()).sum();
        broken <= MAX_BROKEN_BYTES
            && bytes.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
    })
}

#[derive(PartialEq)]
enum Token {
    /// A run of base64 characters.
    Run,
    /// A line break, real or escaped.
    Break,
    Begin(Armour),
    End(Armour),
    UnfinishedMarker,
    Other,
}

fn tokens(bytes: &[u8]) -> impl Iterator<Item = (Token, Range<usize>)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let (mut start, rest) = (at, &bytes[at..]);
        let (token, length) = match rest {
            [] => return None,
            [b'\n', ..] => (Token::Break, 1),
            [b'\\', b'n', ..] => (Token::Break, 2),
            [b'\\', b'r' | b't', ..] => (Token::Other, 2),
            // An ANSI colour code.
            [0x1b, b'[', codes @ ..] => {
                let count = codes.iter().take_while(|it| matches!(it, b'0'..=b';')).count();
                (Token::Other, rest.len().min(count + 3))
            }
            [first, ..] if !is_base64(first) => (Token::Other, 1),
            _ if matches!(bytes[..at], [] | [.., b'-']) => {
                marker(rest).unwrap_or_else(|| run(rest))
            }
            _ => run(rest),
        };
        at += length;
        // A key's lines have even lengths, so this is a diff's mark.
        if rest[0] == b'+' && length % 2 == 1 {
            start += 1;
        }
        Some((token, start..at))
    })
}

fn run(rest: &[u8]) -> (Token, usize) {
    let mut length = 0;
    // JSON may escape a slash.
    while rest.get(length).is_some_and(is_base64) || rest[length..].starts_with(br"\/") {
        length += 1;
    }
    (Token::Run, length + rest[length..].iter().take(2).take_while(|it| **it == b'=').count())
}

/// Reads a marker such as `BEGIN CERTIFICATE-----`. Its length excludes the dashes.
fn marker(rest: &[u8]) -> Option<(Token, usize)> {
    let is_name = |byte: &&u8| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b' ');
    let name = &rest[..rest.iter().take(MAX_NAME_BYTES).take_while(is_name).count()];
    let word = [&b"BEGIN "[..], b"END "]
        .into_iter()
        .find(|word| name.starts_with(word) || word.starts_with(rest))?;
    let is_private = name.windows(b"PRIVATE".len()).any(|part| part == b"PRIVATE");
    let armour = if is_private { Armour::Private } else { Armour::Public };
    let token = match rest.get(name.len()) {
        None => Token::UnfinishedMarker,
        Some(b'-') if word == b"END " => Token::End(armour),
        Some(b'-') => Token::Begin(armour),
        Some(_) => return None,
    };
    Some((token, name.len()))
}

/// Padding does not count.
pub fn is_base64(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/".contains(byte)
}

#[cfg(test)]
mod tests;
