//! The client for [`berth_tree::serve`] in a guest, which lists, reads and writes a sandbox's
//! files. The guest is not trusted, so every reply is bounded in size and time.

use std::time::Duration;

use berth_tree::{
    Entry, MAX_FRAME_BYTES, MAX_LEFT_OUT, MAX_PATH_BYTES, Reply, ReplyFrame, Request, RequestFrame,
    Scan,
};
use futures::{SinkExt, StreamExt};
use prost::Message;
use tokio::io::{DuplexStream, ReadHalf, WriteHalf};
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

use super::Link;

pub const MAX_ENTRIES: usize = 500_000;
pub const MAX_LISTING_BYTES: usize = 64 << 20;
const REPLY_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum TreeError {
    /// The guest could not do what was asked.
    #[error("{message}")]
    Reported { message: String },
    #[error(
        "there are more than {MAX_ENTRIES} files, or more than {} MiB of paths and attributes; \
         remove some, or add them to the image",
        MAX_LISTING_BYTES >> 20
    )]
    TooManyFiles,
    #[error(transparent)]
    Guest(GuestFailure),
}

/// A failure of the guest or of the connection to it. Trying again may help.
#[derive(Debug, thiserror::Error)]
pub enum GuestFailure {
    #[error("the guest answered out of turn")]
    UnexpectedReply,
    #[error("the guest went away")]
    Disconnected,
    #[error("the guest stopped answering")]
    Unresponsive,
    #[error("the guest took too long")]
    TooSlow,
}

type Result<T> = std::result::Result<T, TreeError>;

pub const UNEXPECTED_REPLY: TreeError = TreeError::Guest(GuestFailure::UnexpectedReply);
const DISCONNECTED: TreeError = TreeError::Guest(GuestFailure::Disconnected);

/// The first few paths that could not be read, each with the reason.
#[derive(Default)]
pub struct LeftOut(pub Vec<String>);

impl LeftOut {
    pub fn add(&mut self, path: String) {
        if self.0.len() < MAX_LEFT_OUT {
            self.0.push(path.chars().take(400).collect());
        }
    }
}

pub struct Tree {
    pub requests: Requests,
    pub replies: Replies,
    /// What each scan lists.
    pub scope: Scan,
}

pub struct Requests(FramedWrite<WriteHalf<DuplexStream>, LengthDelimitedCodec>);
pub struct Replies(FramedRead<ReadHalf<DuplexStream>, LengthDelimitedCodec>);

impl Tree {
    pub async fn open(link: &Link) -> Result<Self> {
        let (input, output) = tokio::io::split(link.open_tree().await.map_err(|_| DISCONNECTED)?);
        let codec = LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME_BYTES).new_codec();
        let mut output = FramedWrite::new(output, codec.clone());
        output.set_backpressure_boundary(MAX_FRAME_BYTES);
        let input = FramedRead::with_capacity(input, codec, MAX_FRAME_BYTES);
        Ok(Self { requests: Requests(output), replies: Replies(input), scope: Scan::default() })
    }

    /// Visits every entry, in no particular order. Returns the paths that could not be read, and
    /// whether names changed during the scan, so that a moved file may have been missed.
    pub async fn for_each(&mut self, mut visit: impl FnMut(Entry)) -> Result<(LeftOut, bool)> {
        let mut missed_some = false;
        let mut count = 0;
        let mut bytes = 0;
        let mut left_out = LeftOut::default();
        let mut reply = self.ask(Request::Scan(self.scope.clone())).await?;
        loop {
            match reply {
                Reply::Entry(entry)
                    if entry.path.len().max(entry.target.len()) <= MAX_PATH_BYTES =>
                {
                    bytes += entry.path.len() + entry.target.len() + entry.attributes.len();
                    visit(entry);
                }
                Reply::LeftOut(path) => left_out.add(path),
                Reply::Missed(()) if !missed_some => {
                    missed_some = true;
                    reply = self.replies.next().await?;
                    continue;
                }
                Reply::End(()) => return Ok((left_out, missed_some)),
                _ => return Err(UNEXPECTED_REPLY),
            }
            count += 1;
            if count > MAX_ENTRIES || bytes > MAX_LISTING_BYTES {
                return Err(TreeError::TooManyFiles);
            }
            reply = self.replies.next().await?;
        }
    }

    /// Whether the files that go with the container are all as the image has them.
    pub async fn is_layer_empty(&mut self) -> Result<bool> {
        let scan = Scan { skip_volumes: true, ..Scan::default() };
        Ok(self.ask(Request::Scan(scan)).await? == Reply::End(()))
    }

    /// Stops the user's processes until [`Self::resume`], or until this is dropped.
    pub async fn pause(&mut self) -> Result<()> {
        self.requests.queue(Request::Pause(())).await
    }

    pub async fn resume(&mut self) -> Result<()> {
        self.requests.queue(Request::Resume(())).await?;
        self.requests.flush().await
    }

    pub async fn bytes_free(&mut self) -> Result<u64> {
        let Reply::Space(bytes) = self.ask(Request::Space(())).await? else {
            return Err(UNEXPECTED_REPLY);
        };
        Ok(bytes)
    }

    pub async fn bytes_used(&mut self) -> Result<u64> {
        let Reply::Usage(bytes) = self.ask(Request::Usage(())).await? else {
            return Err(UNEXPECTED_REPLY);
        };
        Ok(bytes)
    }

    async fn ask(&mut self, request: Request) -> Result<Reply> {
        self.requests.queue(request).await?;
        self.requests.flush().await?;
        self.replies.next().await
    }
}

impl Requests {
    pub async fn queue(&mut self, request: Request) -> Result<()> {
        let frame = bytes::Bytes::from(RequestFrame { request: Some(request) }.encode_to_vec());
        self.0.feed(frame).await.map_err(|_| DISCONNECTED)
    }

    pub async fn flush(&mut self) -> Result<()> {
        SinkExt::<bytes::Bytes>::flush(&mut self.0).await.map_err(|_| DISCONNECTED)
    }
}

impl Replies {
    pub async fn next(&mut self) -> Result<Reply> {
        let frame = timeout(REPLY_TIMEOUT, self.0.next()).await;
        let frame = frame.map_err(|_| TreeError::Guest(GuestFailure::Unresponsive))?;
        let frame = frame.and_then(|frame| frame.ok()).ok_or(DISCONNECTED)?;
        match ReplyFrame::decode(frame.freeze()).ok().and_then(|frame| frame.reply) {
            Some(Reply::Failed(message)) => Err(TreeError::Reported { message }),
            reply => reply.ok_or(UNEXPECTED_REPLY),
        }
    }
}
