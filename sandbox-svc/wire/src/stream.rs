//! A stream: one call's messages, in both directions. Messages arrive whole and in order, and a
//! sender waits while its receiver is behind.

use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::connection::{Connection, FRAME_COST, Signals, WINDOW};
use crate::frame::{Frame, Kind, MAX_PAYLOAD};
use crate::message::{Fault, MAX_MESSAGE};

/// The largest message of bulk data.
pub const MAX_BULK: usize = 64 << 10;
/// Anything smaller, such as the echo of a key, does not queue behind bulk data.
const MIN_BULK: usize = 512;

/// Dropping both halves closes the stream, and tells the peer so.
pub struct Stream {
    pub sender: Sender,
    pub receiver: Receiver,
}

#[derive(Clone)]
pub struct Sender(Arc<Handle>);

pub struct Receiver {
    handle: Arc<Handle>,
    frames: mpsc::UnboundedReceiver<Frame>,
    /// The message so far. It is kept here so that a cancelled `receive` loses nothing.
    partial: Vec<u8>,
    consumed: usize,
    finished: bool,
}

struct Handle {
    connection: Arc<Connection>,
    id: u64,
    signals: Arc<Signals>,
}

#[derive(Debug, PartialEq)]
pub enum StreamError {
    /// The peer closed the stream, or the connection ended.
    Gone,
    /// The peer closed the stream with this error.
    Fault(Fault),
    /// The peer sent this invalid data.
    Malformed(&'static str),
}

impl Stream {
    pub(crate) fn new(
        connection: Arc<Connection>,
        id: u64,
        signals: Arc<Signals>,
        frames: mpsc::UnboundedReceiver<Frame>,
    ) -> Self {
        let handle = Arc::new(Handle { connection, id, signals });
        let sender = Sender(handle.clone());
        let receiver =
            Receiver { handle, frames, partial: Vec::new(), consumed: 0, finished: false };
        Self { sender, receiver }
    }

    /// Copies bytes both ways between this stream and `socket`, until both directions have ended.
    pub async fn splice(self, socket: impl AsyncRead + AsyncWrite) {
        let Self { sender, mut receiver } = self;
        let (mut from_socket, mut to_socket) = tokio::io::split(socket);
        let outward = async {
            let mut buffer = Vec::with_capacity(64 << 10);
            while from_socket.read_buf(&mut buffer).await.is_ok_and(|count| count > 0) {
                sender.send_bytes(&buffer).await?;
                buffer.clear();
            }
            sender.finish().await
        };
        // After the peer closes, its bytes may still be queued here, so only `inward` may end the
        // copy early.
        let outward = async {
            tokio::select! { _ = outward => {}, () = sender.abandoned() => {} }
            io::Result::Ok(())
        };
        let inward = async {
            while let Some(bytes) = receiver.receive_bytes().await? {
                to_socket.write_all(&bytes).await?;
            }
            to_socket.shutdown().await
        };
        let _ = tokio::try_join!(outward, inward);
    }
}

impl Sender {
    pub async fn send(&self, message: &impl Message) -> Result<(), StreamError> {
        self.send_bytes(&message.encode_to_vec()).await
    }

    /// Sends one message, waiting while the peer is behind. If this is cancelled, drop the stream.
    pub async fn send_bytes(&self, mut message: &[u8]) -> Result<(), StreamError> {
        while message.len() > MAX_PAYLOAD {
            let (part, rest) = message.split_at(MAX_PAYLOAD);
            self.send_frame(Kind::Part, part).await?;
            message = rest;
        }
        self.send_frame(Kind::Message, message).await
    }

    /// Sends `data` as one message, or as several if it is over [`MAX_BULK`]. However many streams
    /// do this, little of their data is in the pipe at once, so other calls hardly wait.
    pub async fn send_bulk(&self, mut data: &[u8]) -> Result<(), StreamError> {
        while data.len() > MAX_BULK {
            let (piece, rest) = data.split_at(MAX_BULK);
            self.send_frame(Kind::Bulk, piece).await?;
            data = rest;
        }
        self.send_frame(if data.len() < MIN_BULK { Kind::Message } else { Kind::Bulk }, data).await
    }

    /// Tells the peer that no more messages follow.
    pub async fn finish(&self) -> Result<(), StreamError> {
        self.send_frame(Kind::Finish, &[]).await
    }

    /// Closes the stream with an error.
    pub fn fail(&self, fault: &Fault) {
        self.0.connection.close_stream(self.0.id, &fault.encode_to_vec());
    }

    /// Resolves when the peer has closed the stream or the connection has ended.
    pub async fn abandoned(&self) {
        let _closed = self.0.signals.present.acquire().await;
    }

    pub fn is_abandoned(&self) -> bool {
        self.0.signals.present.is_closed()
    }

    async fn send_frame(&self, kind: Kind, payload: &[u8]) -> Result<(), StreamError> {
        let Handle { connection, id, signals } = &*self.0;
        let cost = (payload.len() + FRAME_COST) as u32;
        let credit = signals.credit.acquire_many(cost).await.map_err(|_| StreamError::Gone)?;
        let bulk_cost = if kind == Kind::Bulk { cost } else { 0 };
        let bulk = connection.bulk_capacity.acquire_many(bulk_cost).await;
        let bulk = bulk.map_err(|_| StreamError::Gone)?;
        let capacity = connection.outbox_capacity.acquire_many(cost).await;
        capacity.map_err(|_| StreamError::Gone)?.forget();
        credit.forget();
        bulk.forget();
        connection.send(*id, kind, payload);
        Ok(())
    }
}

impl Receiver {
    /// The next message. It is an error if the peer has finished.
    pub async fn receive<M: Message + Default>(&mut self) -> Result<M, StreamError> {
        let bytes = self.receive_bytes().await?.ok_or(StreamError::Malformed("no message"))?;
        M::decode(bytes).map_err(|_| StreamError::Malformed("a message that does not decode"))
    }

    /// The next message, or `None` once the peer has finished.
    pub async fn receive_bytes(&mut self) -> Result<Option<Bytes>, StreamError> {
        while !self.finished {
            let Frame { kind, payload, .. } = self.frames.recv().await.ok_or(StreamError::Gone)?;
            self.consumed += payload.len() + FRAME_COST;
            if self.consumed >= WINDOW / 4 {
                self.handle.connection.grant(self.handle.id, self.consumed);
                self.consumed = 0;
            }
            match kind {
                Kind::Message if self.partial.is_empty() => return Ok(Some(payload)),
                Kind::Part if payload.len() < MAX_PAYLOAD => {
                    return Err(StreamError::Malformed("a message in crumbs"));
                }
                Kind::Part | Kind::Message => {
                    if self.partial.len() + payload.len() > MAX_MESSAGE {
                        return Err(StreamError::Malformed("an oversized message"));
                    }
                    self.partial.extend_from_slice(&payload);
                    if kind == Kind::Message {
                        return Ok(Some(std::mem::take(&mut self.partial).into()));
                    }
                }
                Kind::Finish => self.finished = true,
                Kind::Close if !payload.is_empty() => {
                    let malformed = StreamError::Malformed("an error that does not decode");
                    return Err(Fault::decode(payload).map_or(malformed, StreamError::Fault));
                }
                Kind::Close | Kind::Open | Kind::Credit | Kind::Bulk | Kind::Receipt => {
                    return Err(StreamError::Gone);
                }
            }
        }
        Ok(None)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.connection.close_stream(self.id, &[]);
    }
}

impl fmt::Display for StreamError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gone => f.write_str("the other end has gone"),
            Self::Fault(fault) => f.write_str(&fault.message),
            Self::Malformed(what) => write!(f, "the other end sent {what}"),
        }
    }
}

impl std::error::Error for StreamError {}

impl From<StreamError> for io::Error {
    fn from(error: StreamError) -> Self {
        io::Error::other(error)
    }
}
