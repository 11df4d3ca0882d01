//! What a shell remembers from one driver of a session to the next, so that the cause of a panic is
//! not tried again. It is forgotten at the next successful commit.

#[derive(Debug, Default)]
pub struct Recovery {
    has_panicked: bool,
    /// The inbox position of the last command that the current driver admitted and did not commit.
    suspect: Option<i64>,
    /// The command that was the suspect when a driver panicked.
    culprit: Option<i64>,
}

impl Recovery {
    /// The shell has caught a panic, and has dropped the driver.
    pub fn panicked(&mut self) {
        self.has_panicked = true;
        self.culprit = self.suspect.take().or(self.culprit);
    }

    pub fn has_panicked(&self) -> bool {
        self.has_panicked
    }

    /// A command whose commit merely failed is not to blame for a later panic.
    pub(super) fn resumed(&mut self) {
        self.suspect = None;
    }

    pub(super) fn suspect(&mut self, position: i64) {
        self.suspect = Some(position);
    }

    pub(super) fn is_culprit(&self, position: i64) -> bool {
        self.culprit == Some(position)
    }
}
