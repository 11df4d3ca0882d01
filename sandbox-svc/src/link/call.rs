//! One call to a guest. Dropping a [`Call`] closes its stream, but does not stop an execution that
//! it started.

use std::sync::Arc;

use berth_wire::message::{self, Request};
use berth_wire::{MAX_PAYLOAD, Sender, Stream, StreamError};
use bytes::Bytes;
use prost::Message;
use tokio::io::DuplexStream;
use tokio::sync::OwnedSemaphorePermit;

use super::{LinkError, Shared};

/// A gRPC client's default limit on one response, less a margin for the enclosing message.
const MAX_LIST_BYTES: usize = 3 << 20;

pub struct Call {
    stream: Stream,
    link: Arc<Shared>,
    /// Counts this call against the limit on concurrent calls to one guest.
    _permit: Option<OwnedSemaphorePermit>,
}

impl Call {
    pub(super) async fn start(
        link: &Arc<Shared>,
        request: message::Call,
        permit: Option<OwnedSemaphorePermit>,
    ) -> Result<Self, LinkError> {
        let stream = link.connection.open().ok_or(LinkError::Closed)?;
        // If the send fails, so does the caller's next operation, which reports the cause.
        let _ = stream.sender.send(&Request { call: Some(request) }).await;
        Ok(Self { stream, link: link.clone(), _permit: permit })
    }

    pub async fn receive<M: Message + Default>(&mut self) -> Result<M, LinkError> {
        self.stream.receiver.receive().await.map_err(|error| self.link_error(error))
    }

    /// The next raw message, or `None` at the end.
    pub async fn receive_bytes(&mut self) -> Result<Option<Bytes>, LinkError> {
        self.stream.receiver.receive_bytes().await.map_err(|error| self.link_error(error))
    }

    /// Receives up to `limit` items of a list. Also returns whether there were more.
    pub async fn receive_list<M: Message + Default>(
        mut self,
        limit: usize,
    ) -> Result<(Vec<M>, bool), LinkError> {
        let mut items = Vec::new();
        let mut size = 0;
        while let Some(bytes) = self.receive_bytes().await? {
            size += bytes.len();
            if items.len() == limit || size > MAX_LIST_BYTES {
                return Ok((items, true));
            }
            items.push(M::decode(bytes).map_err(|_| self.reject("an item that does not decode"))?);
        }
        Ok((items, false))
    }

    /// Sends bytes as raw messages that each fit one frame.
    pub async fn send_bytes(&mut self, bytes: &[u8]) -> Result<(), LinkError> {
        for piece in bytes.chunks(MAX_PAYLOAD) {
            if self.stream.sender.send_bytes(piece).await.is_err() {
                self.receive::<()>().await?;
                return Err(self.reject("an answer before the request was complete"));
            }
        }
        Ok(())
    }

    /// For sending while this receives. The stream stays open until both are dropped.
    pub fn sender(&self) -> Sender {
        self.stream.sender.clone()
    }

    /// Ends the request, and waits for its one answer.
    pub async fn finish<M: Message + Default>(mut self) -> Result<M, LinkError> {
        let _ = self.stream.sender.finish().await;
        self.receive().await
    }

    /// Closes the whole link, because the guest broke the protocol by sending `what`.
    pub fn reject(&self, what: &'static str) -> LinkError {
        self.link.end(LinkError::Misbehaved(what));
        LinkError::Misbehaved(what)
    }

    /// Turns the call into a byte pipe, which holds `permit` in place of the call's own.
    pub(super) fn into_pipe(
        self,
        buffer: usize,
        permit: Option<OwnedSemaphorePermit>,
    ) -> DuplexStream {
        let (ours, theirs) = tokio::io::duplex(buffer);
        let Self { stream, .. } = self;
        tokio::spawn(async move {
            stream.splice(ours).await;
            drop(permit);
        });
        theirs
    }

    fn link_error(&self, error: StreamError) -> LinkError {
        match error {
            StreamError::Gone => self.link.reason(),
            StreamError::Fault(fault) => LinkError::Refused(fault),
            StreamError::Malformed(what) => self.reject(what),
        }
    }
}
