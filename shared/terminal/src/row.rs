//! A line that can still be redrawn.

use unicode_width::UnicodeWidthChar;

use crate::SEAM;

const TAB_WIDTH: usize = 8;

/// A character's code, with [`AFTER_SEAM`] added if a seam precedes it.
type Cell = u32;
const AFTER_SEAM: Cell = 1 << 31;
const BLANK: Cell = ' ' as Cell;
/// A further column of a wide character or a tab. It is not a character's code.
const FILLER: Cell = char::MAX as Cell + 1;

#[derive(Clone, Default)]
pub struct Row {
    cells: Vec<Cell>,
    ends_in_seam: bool,
    is_redrawn: bool,
    /// The line began in text that is no longer on the screen.
    pub is_continuation: bool,
    /// The line is from before this output, and the cursor has only moved up to it.
    pub is_earlier: bool,
    /// The offset in the output just after its last change.
    pub changed: u64,
}

fn next_tab_stop(column: usize) -> usize {
    (column / TAB_WIDTH + 1) * TAB_WIDTH
}

impl Row {
    pub fn new(changed: u64) -> Self {
        Self { changed, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.cells.len()
    }

    pub fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    pub fn size(&self) -> usize {
        self.cells.capacity() * size_of::<Cell>()
    }

    /// Returns the next column. `has_moved` is whether the cursor moved since the last character.
    pub fn write(&mut self, column: usize, character: char, has_moved: bool) -> usize {
        let end = match character {
            '\t' => next_tab_stop(column),
            _ if character.is_ascii() => column + 1,
            _ => column + character.width().unwrap_or(1).max(1),
        };
        self.is_earlier = false;
        if column >= self.len() {
            let start = self.len();
            self.cells.resize(column, BLANK);
            self.cells.push(character.into());
            self.cells.resize(end, FILLER);
            if std::mem::take(&mut self.ends_in_seam) {
                self.cells[start] |= AFTER_SEAM;
            }
        } else if character != '\t' {
            self.overwrite(column, end, FILLER);
            self.cells[column] = character.into();
            if has_moved {
                self.cut(column);
            }
        }
        end
    }

    pub fn erase_from(&mut self, column: usize) {
        if column < self.len() {
            self.blank_wide_character_at(column);
            self.cells.truncate(column);
            self.is_redrawn = true;
            self.ends_in_seam = false;
            self.cut(column);
        }
    }

    pub fn erase_through(&mut self, column: usize) {
        if column + 1 >= self.len() {
            self.erase_from(0);
        } else {
            self.overwrite(0, column + 1, BLANK);
            self.cut(0);
        }
    }

    pub fn add_seam(&mut self, column: usize) {
        match self.cells.get_mut(column) {
            Some(cell) => *cell |= AFTER_SEAM,
            None => self.ends_in_seam = true,
        }
    }

    /// Programs erase by writing spaces, so those at the end of a redrawn row are not content.
    pub fn trim(&mut self) {
        while self.is_redrawn
            && let Some(cell) = self.cells.pop_if(|cell| *cell & !AFTER_SEAM == BLANK)
        {
            self.ends_in_seam = cell & AFTER_SEAM != 0;
        }
    }

    /// Its text, with [`SEAM`] at each seam.
    pub fn text(&self) -> String {
        let mut text = String::with_capacity(self.len() + 1);
        for cell in &self.cells {
            if cell & AFTER_SEAM != 0 {
                text += SEAM;
            }
            if let Some(character) = char::from_u32(cell & !AFTER_SEAM) {
                text.push(character);
            }
        }
        if self.ends_in_seam {
            text += SEAM;
        }
        text
    }

    /// Records that the text before `column` has lost what followed it.
    fn cut(&mut self, column: usize) {
        if column > 0 || self.is_continuation {
            self.add_seam(column);
        }
    }

    fn overwrite(&mut self, start: usize, end: usize, cell: Cell) {
        self.blank_wide_character_at(start);
        self.blank_wide_character_at(end);
        self.is_redrawn = true;
        if end < self.len() {
            self.add_seam(end);
        } else {
            self.cells.resize(end, BLANK);
            self.ends_in_seam = false;
        }
        self.cells[start..end].fill(cell);
    }

    /// Replaces a character with spaces if `column` is in the middle of it.
    fn blank_wide_character_at(&mut self, column: usize) {
        let is_filler = |cell: &&Cell| **cell & !AFTER_SEAM == FILLER;
        let after = self.cells.iter().skip(column).take_while(is_filler).count();
        if after > 0 {
            let before = self.cells[..column].iter().rev().take_while(is_filler).count();
            let start = column.saturating_sub(before + 1);
            self.cells[start..column + after].fill(BLANK);
            self.cut(start);
        }
    }
}
