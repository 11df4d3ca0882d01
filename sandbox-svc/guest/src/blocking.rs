//! Adapts streams to blocking `Read` and `Write`, for work that runs on its own thread.

use std::io::{self, BufRead, Read, Write};

use berth_wire::message::{Cause, Fault};
use berth_wire::{MAX_PAYLOAD, Receiver, Sender};
use bytes::{Buf, Bytes};
use tokio::runtime::Handle;

/// Runs `work` on a blocking thread. All of those have the permissions of the sandbox's user.
pub async fn as_user<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Fault> + Send + 'static,
) -> Result<T, Fault> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Fault::new(Cause::Internal, error))?
}

pub struct Reader {
    runtime: Handle,
    receiver: Receiver,
    unread: Bytes,
}

impl Reader {
    pub fn new(receiver: Receiver) -> Self {
        Self { runtime: Handle::current(), receiver, unread: Bytes::new() }
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.unread.is_empty() {
            match self.runtime.block_on(self.receiver.receive_bytes())? {
                Some(bytes) => self.unread = bytes,
                None => break,
            }
        }
        Ok(&self.unread)
    }

    fn consume(&mut self, amount: usize) {
        self.unread.advance(amount);
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

pub struct Writer {
    runtime: Handle,
    sender: Sender,
}

impl Writer {
    pub fn new(sender: Sender) -> Self {
        Self { runtime: Handle::current(), sender }
    }

    pub fn finish(&self) -> io::Result<()> {
        Ok(self.runtime.block_on(self.sender.finish())?)
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(MAX_PAYLOAD)];
        self.runtime.block_on(self.sender.send_bytes(bytes))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
