//! Reads standard input, and keeps it until the sandbox has taken it.

use std::io::{self, IsTerminal, Read};
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

/// No more is read while this much is waiting.
const MAX_WAITING_BYTES: usize = 256 << 10;
/// How long a detach waits for the keys before it to arrive.
const DETACH_WAIT: Duration = Duration::from_secs(1);
const CTRL_D: u8 = 4;
/// A terminal has no end of input, and a shell misses a Ctrl-D that comes before its prompt.
const CTRL_D_INTERVAL: Duration = Duration::from_millis(500);

/// The input that has not been acknowledged.
#[derive(Default)]
pub struct Typed {
    acknowledged: i64,
    waiting: Vec<u8>,
}

impl Typed {
    pub fn acknowledge(&mut self, offset: i64) {
        let count = offset.saturating_sub(self.acknowledged).clamp(0, self.waiting.len() as i64);
        self.waiting.drain(..count as usize);
        self.acknowledged += count;
    }

    /// What is waiting at or after `offset`, and the offset that it starts at.
    pub fn since(&self, offset: i64) -> (i64, Vec<u8>) {
        let offset = offset.max(self.acknowledged);
        let rest = self.waiting.get((offset - self.acknowledged) as usize..);
        (offset, rest.unwrap_or_default().to_vec())
    }
}

/// Returns when the person asks to detach.
pub async fn read(typed: &watch::Sender<Typed>) -> io::Result<()> {
    let mut escape = io::stdin().is_terminal().then_some(Escape::LineStart);
    let mut chunks = read_in_background()?;
    let mut changes = typed.subscribe();
    while let Some(chunk) = chunks.recv().await {
        let keys = match &mut escape {
            Some(escape) => escape.filter(&chunk),
            None => chunk,
        };
        typed.send_modify(|typed| typed.waiting.extend(keys));
        if escape == Some(Escape::Detach) {
            drop(timeout(DETACH_WAIT, changes.wait_for(|typed| typed.waiting.is_empty())).await);
            return Ok(());
        }
        drop(changes.wait_for(|typed| typed.waiting.len() < MAX_WAITING_BYTES).await);
    }
    // The local terminal has hung up, which must not end the remote one.
    if escape.is_some() {
        return Ok(());
    }
    loop {
        drop(changes.wait_for(|typed| typed.waiting.is_empty()).await);
        sleep(CTRL_D_INTERVAL).await;
        typed.send_modify(|typed| typed.waiting.push(CTRL_D));
    }
}

/// This is a plain thread, because at exit the runtime would wait for one of its own blocking tasks.
fn read_in_background() -> io::Result<mpsc::Receiver<Vec<u8>>> {
    let (sender, chunks) = mpsc::channel(1);
    std::thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; 16 << 10];
        loop {
            match io::stdin().read(&mut buffer) {
                Ok(count @ 1..) if sender.blocking_send(buffer[..count].to_vec()).is_ok() => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => break,
            }
        }
    })?;
    Ok(chunks)
}

/// Looks for `~.` at the start of a line, as ssh does. `~~` there types one `~`.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Escape {
    LineStart,
    Tilde,
    InLine,
    Detach,
}

impl Escape {
    /// The keys to send.
    fn filter(&mut self, keys: &[u8]) -> Vec<u8> {
        let mut sent = Vec::new();
        for &key in keys {
            match (*self, key) {
                (Self::LineStart, b'~') => {
                    *self = Self::Tilde;
                    continue;
                }
                (Self::Tilde, b'.') => {
                    *self = Self::Detach;
                    break;
                }
                (Self::Tilde, key) if key != b'~' => sent.extend([b'~', key]),
                _ => sent.push(key),
            }
            *self = if key == b'\r' { Self::LineStart } else { Self::InLine };
        }
        sent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tilde_and_a_dot_at_the_start_of_a_line_detach() {
        let mut escape = Escape::LineStart;
        assert_eq!(escape.filter(b"~/a ~.\r~~.\r~"), b"~/a ~.\r~.\r");
        assert_eq!(escape.filter(b"ls\r~.x"), b"~ls\r");
        assert_eq!(escape, Escape::Detach);
    }

    #[test]
    fn input_is_kept_until_it_is_acknowledged() {
        let mut typed = Typed { acknowledged: 0, waiting: b"abcdef".into() };
        typed.acknowledge(2);
        typed.acknowledge(1);
        assert_eq!(typed.since(0), (2, b"cdef".into()));
        assert_eq!(typed.since(5), (5, b"f".into()));
        typed.acknowledge(i64::MAX);
        assert_eq!(typed.since(0), (6, Vec::new()));
    }
}
