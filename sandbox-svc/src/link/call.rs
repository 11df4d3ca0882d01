//! One call to a guest. Dropping it hangs up, which does not stop an execution.

use std::sync::Arc;

use berth_wire::message::{self, Request};
use berth_wire::{MAX_PAYLOAD, Stream, StreamError};
use bytes::Bytes;
use prost::Message;
use tokio::io::DuplexStream;
use tokio::sync::OwnedSemaphorePermit;

use super::{LinkError, Shared};

/// What a client accepts in one response unless told otherwise, less room for the wrapping.
const MAX_LIST_BYTES: usize = 3 << 20;

pub struct Call {
    stream: Stream,
    link: Arc<Shared>,
    /// Its place among the calls that one guest may have at once.
    _room: Option<OwnedSemaphorePermit>,
}

impl Call {
    pub(super) async fn start(
        link: &Arc<Shared>,
        request: message::Call,
        room: Option<OwnedSemaphorePermit>,
    ) -> Result<Self, LinkError> {
        let stream = link.connection.open().ok_or(LinkError::Closed)?;
        // If this fails, so does whatever the caller does next, and that says why.
        let _ = stream.sender.send(&Request { call: Some(request) }).await;
        Ok(Self { stream, link: link.clone(), _room: room })
    }

    pub async fn receive<M: Message + Default>(&mut self) -> Result<M, LinkError> {
        self.stream.receiver.receive().await.map_err(|error| self.explain(error))
    }

    /// The next raw message, or `None` at the end.
    pub async fn receive_bytes(&mut self) -> Result<Option<Bytes>, LinkError> {
        self.stream.receiver.receive_bytes().await.map_err(|error| self.explain(error))
    }

    /// Up to `most` items of a list, and whether there were more.
    pub async fn receive_list<M: Message + Default>(
        mut self,
        most: usize,
    ) -> Result<(Vec<M>, bool), LinkError> {
        let (mut items, mut size) = (Vec::new(), 0);
        while let Some(bytes) = self.receive_bytes().await? {
            size += bytes.len();
            if items.len() == most || size > MAX_LIST_BYTES {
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

    /// Ends the request, and waits for its one answer.
    pub async fn finish<M: Message + Default>(mut self) -> Result<M, LinkError> {
        let _ = self.stream.sender.finish().await;
        self.receive().await
    }

    /// Ends the whole link, because the guest sent `what`.
    pub fn reject(&self, what: &'static str) -> LinkError {
        self.link.end(LinkError::Misbehaved(what));
        LinkError::Misbehaved(what)
    }

    /// The pipe holds `room` in place of the call's own.
    pub(super) fn into_pipe(
        self,
        buffer: usize,
        room: Option<OwnedSemaphorePermit>,
    ) -> DuplexStream {
        let (ours, theirs) = tokio::io::duplex(buffer);
        let Self { stream, .. } = self;
        tokio::spawn(async move {
            stream.splice(ours).await;
            drop(room);
        });
        theirs
    }

    fn explain(&self, error: StreamError) -> LinkError {
        match error {
            StreamError::Gone => self.link.reason(),
            StreamError::Fault(fault) => LinkError::Refused(fault),
            StreamError::Malformed(what) => self.reject(what),
        }
    }
}
