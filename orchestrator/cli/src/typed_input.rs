//! Reads the messages that a user types on standard input. Each is at most 1 MiB.

use std::io::{self, BufRead};

use anyhow::{Context, Result};
use tokio::sync::mpsc;

/// The server's limit on a message.
const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// Reads nothing until it is first asked, since reading would stop a job in the background.
#[derive(Default)]
pub struct TypedInput(Option<mpsc::Receiver<io::Result<String>>>);

impl TypedInput {
    /// `None` at the end of the input.
    pub async fn next(&mut self) -> Result<Option<String>> {
        let message = self.0.get_or_insert_with(typed_messages).recv().await;
        message.transpose().context("cannot read standard input")
    }
}

/// Reads on a plain thread, since the runtime would wait at exit for a blocked task of its own.
fn typed_messages() -> mpsc::Receiver<io::Result<String>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        while let Some(message) = read_message(io::stdin().lock()).transpose() {
            if sender.blocking_send(message).is_err() {
                break;
            }
        }
    });
    receiver
}

/// One line, or several that end in a backslash.
fn read_message(input: impl BufRead) -> io::Result<Option<String>> {
    // Allows for a line ending, and for one more byte that shows the limit was exceeded.
    let mut input = input.take(MAX_MESSAGE_BYTES as u64 + 3);
    let mut message = String::new();
    loop {
        if input.read_line(&mut message)? == 0 {
            return Ok(Some(message).filter(|message| !message.is_empty()));
        }
        let line = message.strip_suffix('\n').unwrap_or(&message);
        message.truncate(line.strip_suffix('\r').unwrap_or(line).len());
        if input.limit() == 0 || message.len() > MAX_MESSAGE_BYTES {
            return Err(io::Error::other("a message is over the limit of 1 MiB"));
        }
        if !message.ends_with('\\') {
            return Ok(Some(message));
        }
        message.pop();
        message.push('\n');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backslash_joins_lines_whatever_their_ending() {
        let mut input = "one\\\r\ntwo\r\n\nlast".as_bytes();
        let messages = std::iter::from_fn(|| read_message(&mut input).unwrap());
        assert_eq!(messages.collect::<Vec<_>>(), ["one\ntwo", "", "last"]);
    }

    #[test]
    fn an_endless_line_is_refused() {
        assert!(read_message(io::BufReader::new(io::repeat(b'x'))).is_err());
    }
}
