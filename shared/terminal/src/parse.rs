//! Splits output into characters and the codes that move the cursor or erase.
//!
//! Unlike a real terminal's parser, this one ends an unterminated title or link at the end of its
//! line, so that a stray byte cannot hide the rest of the output.

use memchr::memchr3;

const BELL: u8 = 0x07;
const BACKSPACE: u8 = 0x08;
/// `tput sgr0` sends this for some terminals.
const SHIFT_IN: u8 = 0x0f;
const ESCAPE: u8 = 0x1b;
const MAX_CODE_BYTES: usize = 256;

/// Rows and columns count from 0.
#[derive(Clone, Copy)]
pub enum Action {
    Print(char),
    Newline,
    Column(usize),
    Left(usize),
    Right(usize),
    Up(usize),
    Down(usize),
    StartOfRowAbove(usize),
    StartOfRowBelow(usize),
    Position {
        row: usize,
        column: usize,
    },
    SaveCursor,
    RestoreCursor,
    EraseRow(Part),
    EraseScreen(Part),
    /// A code that changes no text, such as a colour.
    Ignore,
    /// Possibly not a code at all, in which case it has swallowed some text.
    Unknown,
}

#[derive(Clone, Copy)]
pub enum Part {
    FromCursor,
    ToCursor,
    All,
}

#[derive(Clone, Default)]
pub struct Parser {
    /// Inside a title, a link or another code that carries a string.
    pub in_string: bool,
}

/// Whether rendering would leave the bytes as they are.
pub fn is_plain(bytes: &[u8]) -> bool {
    memchr3(ESCAPE, b'\r', BACKSPACE, bytes).is_none()
        && memchr::memchr2(BELL, SHIFT_IN, bytes).is_none()
}

/// Output without its codes, and with nothing overwritten.
pub struct Printable {
    pub text: String,
    /// Where each byte of `text` is in the output. One more entry gives the start of the unfinished
    /// code or character at the output's end, or else the output's length.
    pub offsets: Vec<usize>,
}

pub fn printable(output: &[u8]) -> Printable {
    let (mut text, mut offsets) = (String::new(), Vec::new());
    let mut parser = Parser::default();
    let (mut read, mut complete) = (0, 0);
    while let Some((action, length)) = parser.next(&output[read..]) {
        match action {
            Action::Print(character) => text.push(character),
            Action::Newline => text.push('\n'),
            Action::Column(0) => text.push('\r'),
            _ => {}
        }
        offsets.resize(text.len(), read);
        read += length;
        if !parser.in_string {
            complete = read;
        }
    }
    offsets.push(complete);
    Printable { text, offsets }
}

impl Parser {
    /// The first action and its length in bytes, or `None` if more bytes are needed.
    pub fn next(&mut self, bytes: &[u8]) -> Option<(Action, usize)> {
        let first = *bytes.first()?;
        if self.in_string {
            let Some(end) = memchr3(BELL, ESCAPE, b'\n', bytes) else {
                return Some((Action::Ignore, bytes.len()));
            };
            self.in_string = false;
            return Some((Action::Ignore, end));
        }
        match first {
            ESCAPE => self.escape(bytes),
            b'\n' => Some((Action::Newline, 1)),
            b'\r' => Some((Action::Column(0), 1)),
            BACKSPACE => Some((Action::Left(1), 1)),
            BELL | SHIFT_IN => Some((Action::Ignore, 1)),
            ..0x80 => Some((Action::Print(first.into()), 1)),
            _ => character(bytes),
        }
    }

    fn escape(&mut self, bytes: &[u8]) -> Option<(Action, usize)> {
        let action = match *bytes.get(1)? {
            b'[' => return control_sequence(bytes),
            b']' | b'P' | b'X' | b'^' | b'_' => {
                self.in_string = true;
                Action::Ignore
            }
            // Selects a character set.
            b'(' | b')' if bytes.get(2)?.is_ascii_graphic() => return Some((Action::Ignore, 3)),
            b'7' => Action::SaveCursor,
            b'8' => Action::RestoreCursor,
            b'M' => Action::Up(1),
            b'c' => Action::EraseScreen(Part::All),
            b'\\' | b'=' | b'>' => Action::Ignore,
            b'0'..=b'~' => Action::Unknown,
            _ => return Some((Action::Unknown, 1)),
        };
        Some((action, 2))
    }
}

fn character(bytes: &[u8]) -> Option<(Action, usize)> {
    let start = &bytes[..bytes.len().min(4)];
    if let Some(character) = start.utf8_chunks().next()?.valid().chars().next() {
        return Some((Action::Print(character), character.len_utf8()));
    }
    let invalid = str::from_utf8(start).err()?.error_len()?;
    Some((Action::Print(char::REPLACEMENT_CHARACTER), invalid))
}

/// Parses `ESC [ PARAMETERS LETTER`.
fn control_sequence(bytes: &[u8]) -> Option<(Action, usize)> {
    let is_parameter = |byte: &&u8| (b' '..=b'?').contains(*byte);
    let end = 2 + bytes[2..].iter().take(MAX_CODE_BYTES).take_while(is_parameter).count();
    let (parameters, letter) = (&bytes[2..end], *bytes.get(end)?);
    if !(b'@'..=b'~').contains(&letter) {
        return Some((Action::Unknown, end));
    }
    let number = |index| {
        let digits = parameters.split(|byte| *byte == b';').nth(index).unwrap_or_default();
        let append = |number: u16, digit: &u8| {
            number.saturating_mul(10).saturating_add((digit - b'0').into())
        };
        usize::from(digits.iter().fold(0, append))
    };
    let count = || number(0).max(1);
    let part = || match number(0) {
        0 => Part::FromCursor,
        1 => Part::ToCursor,
        _ => Part::All,
    };
    let action = match letter {
        // Colours and modes.
        b'm' | b'h' | b'l' => Action::Ignore,
        _ if !parameters.iter().all(|byte| byte.is_ascii_digit() || *byte == b';') => {
            Action::Unknown
        }
        b'A' => Action::Up(count()),
        b'B' => Action::Down(count()),
        b'C' => Action::Right(count()),
        b'D' => Action::Left(count()),
        b'E' => Action::StartOfRowBelow(count()),
        b'F' => Action::StartOfRowAbove(count()),
        b'G' => Action::Column(count() - 1),
        b'H' | b'f' => Action::Position { row: count() - 1, column: number(1).saturating_sub(1) },
        b'J' => Action::EraseScreen(part()),
        b'K' => Action::EraseRow(part()),
        b's' => Action::SaveCursor,
        b'u' => Action::RestoreCursor,
        _ => Action::Unknown,
    };
    Some((action, end + 1))
}
