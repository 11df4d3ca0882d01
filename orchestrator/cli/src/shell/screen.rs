//! The local terminal. It is raw while a [`Screen`] exists, and the sandbox's bytes reach it
//! unchanged, as they do over ssh.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, Result};
use berth_api::sandbox::v1::TerminalSize;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::sync::{mpsc, oneshot};

use crate::view::{self, OutputClosed};

const ENTER_FULL_SCREEN: &[u8] = b"\x1b[?1049h";
const LEAVE_FULL_SCREEN: &[u8] = b"\x1b[?1049l";
/// Resets colours, the cursor, the keypad, and the reporting of the mouse, focus and pastes.
const RESET_MODES: &[u8] = b"\x1b[0m\x1b[?25h\x1b>\x1b[?1;1000;1002;1003;1004;1006;2004l";

pub struct Screen {
    /// The settings to restore, if standard input is a terminal.
    original: Option<Termios>,
    writes: mpsc::Sender<Piece>,
    is_full_screen: bool,
    /// The end of the output, in case a code is split between two writes.
    tail: Vec<u8>,
}

enum Piece {
    Bytes(Vec<u8>),
    Flush(oneshot::Sender<()>),
}

pub fn is_interactive() -> bool {
    io::stdin().is_terminal()
}

pub fn size() -> Option<TerminalSize> {
    let size = tcgetwinsize(io::stdin()).or_else(|_| tcgetwinsize(io::stdout())).ok()?;
    let size = TerminalSize { rows: size.ws_row.into(), columns: size.ws_col.into() };
    (size.rows > 0 && size.columns > 0).then_some(size)
}

impl Screen {
    pub fn open() -> Result<Self> {
        let (writes, unwritten) = mpsc::channel(1);
        // A write blocks for as long as the reader stalls, and a signal must not wait for it.
        std::thread::Builder::new().spawn(move || write_all(unwritten))?;
        let original = tcgetattr(io::stdin()).ok();
        if let Some(mut raw) = original.clone() {
            raw.make_raw();
            tcsetattr(io::stdin(), OptionalActions::Now, &raw)
                .context("cannot use the terminal")?;
        }
        Ok(Self { original, writes, is_full_screen: false, tail: Vec::new() })
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.tail.extend(bytes);
        let mut codes = self.tail.windows(ENTER_FULL_SCREEN.len());
        if let Some(last) = codes.rfind(|it| [ENTER_FULL_SCREEN, LEAVE_FULL_SCREEN].contains(it)) {
            self.is_full_screen = last == ENTER_FULL_SCREEN;
        }
        self.tail.drain(..self.tail.len().saturating_sub(ENTER_FULL_SCREEN.len()));
        Ok(self.writes.send(Piece::Bytes(bytes.into())).await.map_err(|_| OutputClosed)?)
    }

    /// Returns once everything is written.
    pub async fn flush(&self) -> Result<()> {
        let (flushed, wait) = oneshot::channel();
        drop(self.writes.send(Piece::Flush(flushed)).await);
        Ok(wait.await.map_err(|_| OutputClosed)?)
    }

    /// Tells the person something, unless that would spoil a full-screen program's display.
    pub async fn note(&self, text: &str) -> Result<()> {
        self.flush().await?;
        if self.original.is_none() {
            view::note(text);
        } else if !self.is_full_screen {
            let _ = write!(io::stderr(), "\r\n{}\r\n", view::sanitize(text));
        }
        Ok(())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let Some(original) = &self.original else { return };
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, original);
        // The program may have ended, or been left, with its modes still set.
        if io::stdout().is_terminal() {
            let leave = if self.is_full_screen { LEAVE_FULL_SCREEN } else { b"" };
            let mut stdout = io::stdout();
            let _ = stdout.write_all(&[leave, RESET_MODES].concat()).and_then(|()| stdout.flush());
        }
    }
}

fn write_all(mut pieces: mpsc::Receiver<Piece>) -> io::Result<()> {
    while let Some(piece) = pieces.blocking_recv() {
        match piece {
            Piece::Bytes(bytes) => {
                io::stdout().write_all(&bytes)?;
                io::stdout().flush()?;
            }
            Piece::Flush(flushed) => _ = flushed.send(()),
        }
    }
    Ok(())
}
