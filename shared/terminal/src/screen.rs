//! The rows that a program can still redraw, and the cursor.

use std::collections::VecDeque;

use crate::SEAM;
use crate::history::{History, Piece};
use crate::parse::{Action, Parser, Part, is_plain};
use crate::row::Row;

pub const MAX_ROWS: usize = 128;
/// A longer line is kept whole, but only its last part can be redrawn.
pub const MAX_COLUMNS: usize = 4_096;
/// How far the cursor can move beyond a row's text. It bounds the spaces that one code can add.
const MAX_BLANK_COLUMNS: usize = 256;
/// Plain text goes straight to the history, except for this much, which a later code may redraw.
const PLAIN_BYTES: usize = 32 << 10;

#[derive(Clone)]
pub struct Screen {
    history: History,
    /// Never empty.
    rows: VecDeque<Row>,
    cursor: Cursor,
    saved: Cursor,
    has_moved: bool,
    /// The program draws at absolute positions, which count from the first of `rows`.
    is_full_screen: bool,
    parser: Parser,
    /// Plain text that continues the last row, or else an unfinished code or character.
    unread: Vec<u8>,
    /// The offset of `unread` in the output.
    offset: u64,
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    row: usize,
    column: usize,
}

#[derive(Debug, PartialEq)]
pub struct Rendered {
    pub text: String,
    /// The offsets in `text` where overwriting or erasing cut something, in order.
    pub seams: Vec<usize>,
}

impl Screen {
    /// Keeps about `max_end_bytes` from each end of the text, with a note in place of the middle.
    pub fn new(max_end_bytes: usize) -> Self {
        Self {
            history: History::new(max_end_bytes),
            rows: [Row::default()].into(),
            cursor: Cursor::default(),
            saved: Cursor::default(),
            has_moved: false,
            is_full_screen: false,
            parser: Parser::default(),
            unread: Vec::new(),
            offset: 0,
        }
    }

    /// Takes the next output, which may be split anywhere.
    pub fn feed(&mut self, output: &[u8]) {
        for piece in output.chunks(PLAIN_BYTES) {
            let only_appends = is_plain(piece) && self.is_appending();
            self.unread.extend_from_slice(piece);
            if !only_appends {
                self.draw();
            } else if self.unread.len() >= 2 * PLAIN_BYTES {
                let cut = self.unread.len() - PLAIN_BYTES;
                let is_inside_character = |byte: &&u8| **byte & 0xc0 == 0x80;
                let rest = self.unread[cut..].iter().take(3).take_while(is_inside_character);
                self.copy_to_history(cut + rest.count());
            }
        }
    }

    /// Takes output that is not worth rendering now. [`Self::condense`] returns it unchanged.
    pub fn feed_unrendered(&mut self, output: &[u8]) {
        self.parser = Parser::default();
        for piece in output.chunks(PLAIN_BYTES) {
            self.unread.extend_from_slice(piece);
            self.copy_to_history(self.unread.len());
        }
    }

    pub fn finish(mut self) -> Rendered {
        self.draw();
        if self.unread.first().is_some_and(|byte| !byte.is_ascii()) {
            self.apply(Action::Print(char::REPLACEMENT_CHARACTER));
        }
        self.rows.iter_mut().for_each(Row::trim);
        // A display that shrank leaves blank rows below the cursor.
        while self.rows.len() > self.cursor.row + 1
            && self.rows.iter().rev().take(2).all(Row::is_empty)
        {
            self.rows.pop_back();
        }
        self.rows.retain(|row| !row.is_earlier);
        self.commit(self.rows.len());
        let (mut text, mut seams) = (String::new(), Vec::new());
        for part in String::from_utf8_lossy(&self.history.since(0)).split(SEAM) {
            text += part;
            seams.push(text.len());
        }
        seams.pop();
        Rendered { text, seams }
    }

    /// Shorter output that draws the lines which changed after the offset `since`, and that the
    /// rest of the program's output can follow.
    pub fn condense(mut self, since: u64) -> Vec<u8> {
        let Cursor { row, column } = self.cursor;
        let rows_below = self.rows.len() - 1 - row;
        let is_at_end = rows_below == 0 && column == self.rows[row].len();
        let is_old = |row: &&Row| row.changed <= since || row.is_earlier;
        let old_rows = self.rows.iter().take(row).take_while(is_old).count();
        self.rows.drain(..old_rows);
        if self.is_full_screen {
            let home = Piece { text: "\x1b[H".into(), changed: self.offset, is_exact: false };
            self.history.push(home);
        }
        for (index, mut other) in (old_rows..).zip(std::mem::take(&mut self.rows)) {
            if index != row {
                other.trim();
            }
            let line_end = if index < row + rows_below { "\n" } else { "" };
            self.keep(other.text() + line_end, self.offset);
        }
        let mut output = self.history.since(since);
        if rows_below > 0 {
            output.extend(format!("\x1b[{rows_below}A").bytes());
        }
        if !is_at_end {
            output.extend(format!("\x1b[{}G", column + 1).bytes());
        }
        if self.parser.in_string {
            output.extend(b"\x1b]");
        }
        output.extend(self.unread);
        output
    }

    /// Roughly how much memory it takes.
    pub fn size(&self) -> usize {
        self.history.size() + self.rows.iter().map(Row::size).sum::<usize>() + self.unread.len()
    }

    fn is_appending(&self) -> bool {
        let Cursor { row, column } = self.cursor;
        let is_in_code = self.parser.in_string || self.unread.first() == Some(&0x1b);
        !is_in_code && row + 1 == self.rows.len() && column == self.rows[row].len()
    }

    fn copy_to_history(&mut self, bytes: usize) {
        self.cursor.row = self.rows.len() - 1;
        self.wrap();
        self.offset += bytes as u64;
        let rest = self.unread.split_off(bytes);
        let mut text = std::mem::replace(&mut self.unread, rest);
        text.shrink_to_fit();
        self.history.push(Piece { text, changed: self.offset, is_exact: true });
    }

    fn draw(&mut self) {
        let mut unread = std::mem::take(&mut self.unread);
        let mut read = 0;
        while let Some((action, length)) = self.parser.next(&unread[read..]) {
            read += length;
            self.offset += length as u64;
            self.apply(action);
        }
        unread.drain(..read);
        self.unread = unread;
    }

    fn apply(&mut self, action: Action) {
        let Cursor { row, column } = self.cursor;
        match action {
            Action::Print(character) => self.print(character),
            Action::Newline => self.newline(),
            Action::Column(column) => self.move_to(row, column),
            Action::Left(count) => self.move_to(row, column.saturating_sub(count)),
            Action::Right(count) => self.move_to(row, column + count),
            Action::Up(count) => self.move_up(count, column),
            Action::Down(count) => self.move_to(row + count, column),
            Action::StartOfRowAbove(count) => self.move_up(count, 0),
            Action::StartOfRowBelow(count) => self.move_to(row + count, 0),
            Action::Position { row, column } => {
                self.enter_full_screen();
                let rows = (row + 1).clamp(self.rows.len(), MAX_ROWS);
                self.rows.resize(rows, Row::new(self.offset));
                self.move_to(row, column);
            }
            Action::SaveCursor => self.saved = self.cursor,
            Action::RestoreCursor => self.move_to(self.saved.row, self.saved.column),
            Action::EraseRow(Part::FromCursor) => self.row().erase_from(column),
            Action::EraseRow(Part::ToCursor) => self.row().erase_through(column),
            Action::EraseRow(Part::All) => self.row().erase_from(0),
            Action::EraseScreen(Part::FromCursor) => {
                self.rows.truncate(row + 1);
                self.row().erase_from(column);
            }
            Action::EraseScreen(Part::ToCursor) => {
                self.rows.iter_mut().take(row).for_each(|above| above.erase_from(0));
                self.row().erase_through(column);
            }
            Action::EraseScreen(Part::All) => {
                self.enter_full_screen();
                self.rows.truncate(1);
                self.move_to(0, 0);
                self.row().erase_from(0);
            }
            Action::Ignore => {}
            Action::Unknown => {
                self.has_moved = true;
                self.row().add_seam(column);
            }
        }
    }

    /// The cursor's row, to change it.
    fn row(&mut self) -> &mut Row {
        let row = &mut self.rows[self.cursor.row];
        row.changed = self.offset;
        row
    }

    fn print(&mut self, character: char) {
        if self.cursor.column >= MAX_COLUMNS {
            self.wrap();
        }
        let column = self.cursor.column;
        // A tab over existing text only moves the cursor.
        let has_moved = std::mem::replace(&mut self.has_moved, character == '\t');
        self.cursor.column = self.row().write(column, character, has_moved);
    }

    fn newline(&mut self) {
        if self.cursor.row + 1 == self.rows.len() {
            self.rows[self.cursor.row].changed = self.offset;
            self.rows.push_back(Row::new(self.offset));
        }
        self.move_to(self.cursor.row + 1, 0);
        if self.rows.len() > MAX_ROWS {
            self.commit(1);
        }
    }

    fn move_to(&mut self, row: usize, column: usize) {
        let row = row.min(self.rows.len() - 1);
        let column = column.min(self.rows[row].len().max(MAX_BLANK_COLUMNS));
        self.cursor = Cursor { row, column };
        self.has_moved = true;
    }

    /// Output that is read from the middle redraws rows that came before it, so this adds them.
    fn move_up(&mut self, count: usize, column: usize) {
        let has_room_above = self.history.is_empty() && !self.is_full_screen;
        while has_room_above && self.cursor.row < count && self.rows.len() < MAX_ROWS {
            let mut earlier = Row::new(self.offset);
            earlier.is_earlier = true;
            self.rows.push_front(earlier);
            self.cursor.row += 1;
            self.saved.row += 1;
        }
        self.move_to(self.cursor.row.saturating_sub(count), column);
    }

    /// What was printed before stays, as it would in a terminal's scrollback.
    fn enter_full_screen(&mut self) {
        if !std::mem::replace(&mut self.is_full_screen, true) {
            if self.rows.back().is_some_and(|row| !row.is_empty() || row.is_continuation) {
                self.rows.push_back(Row::new(self.offset));
            }
            self.commit(self.rows.len() - 1);
        }
    }

    /// Commits the rows through the cursor's, whose line goes on in a new row.
    fn wrap(&mut self) {
        self.commit(self.cursor.row);
        let mut next = Row::new(self.offset);
        next.is_continuation = true;
        let row = std::mem::replace(&mut self.rows[0], next);
        self.cursor.column = 0;
        self.keep(row.text(), row.changed);
    }

    /// Moves the first rows to the history. The screen's last row has no line end.
    fn commit(&mut self, count: usize) {
        for _ in 0..count {
            let Some(mut row) = self.rows.pop_front() else { break };
            if self.rows.is_empty() {
                self.keep(row.text(), row.changed);
            } else if !row.is_earlier {
                row.trim();
                self.keep(row.text() + "\n", row.changed);
            }
        }
        self.cursor.row = self.cursor.row.saturating_sub(count);
        self.saved.row = self.saved.row.saturating_sub(count);
    }

    fn keep(&mut self, text: String, changed: u64) {
        if !text.is_empty() {
            self.history.push(Piece { text: text.into(), changed, is_exact: false });
        }
    }
}
