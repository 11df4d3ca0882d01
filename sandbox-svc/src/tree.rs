//! The service's end of a conversation with [`berth_tree::serve`] in a guest, which is not trusted.

use std::time::Duration;

use berth_tree::{
    Entry, MAX_FRAME_BYTES, MAX_PATH_BYTES, Reply, ReplyFrame, Request, RequestFrame,
};
use futures::{SinkExt, StreamExt};
use prost::Message;
use tokio::io::{DuplexStream, ReadHalf, WriteHalf};
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

use crate::link::Link;
use crate::snapshots::Room;

const MAX_ENTRIES: usize = 500_000;
const MAX_LISTING_BYTES: usize = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, thiserror::Error)]
pub enum TreeError {
    #[error("{0}")]
    Failed(String),
    #[error("the guest {0}")]
    Lost(&'static str),
}

type Result<T> = std::result::Result<T, TreeError>;

pub const OUT_OF_TURN: TreeError = TreeError::Lost("answered out of turn");
const GONE: TreeError = TreeError::Lost("went away");

pub struct Tree {
    pub requests: Requests,
    pub replies: Replies,
}

pub struct Requests(FramedWrite<WriteHalf<DuplexStream>, LengthDelimitedCodec>);
pub struct Replies(FramedRead<ReadHalf<DuplexStream>, LengthDelimitedCodec>);

impl Tree {
    pub async fn open(link: &Link) -> Result<Self> {
        let (input, output) = tokio::io::split(link.open_tree().await.map_err(|_| GONE)?);
        let codec = LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME_BYTES).new_codec();
        let mut output = FramedWrite::new(output, codec.clone());
        output.set_backpressure_boundary(MAX_FRAME_BYTES);
        let input = FramedRead::with_capacity(input, codec, MAX_FRAME_BYTES);
        Ok(Self { requests: Requests(output), replies: Replies(input) })
    }

    /// Everything in the workspace and home, sorted by path, so parents come before children.
    pub async fn scan(&mut self, room: &mut Room<'_>) -> Result<Vec<Entry>> {
        let (mut entries, mut bytes) = (Vec::new(), 0);
        let mut reply = self.ask(Request::Scan(())).await?;
        while let Reply::Entry(entry) = reply {
            bytes += entry.path.len() + entry.target.len();
            if entries.len() == MAX_ENTRIES || bytes > MAX_LISTING_BYTES {
                return Err(TreeError::Failed(format!(
                    "there are more than {MAX_ENTRIES} files, or more than {} MiB of paths; \
                     remove some, or keep them under /tmp",
                    MAX_LISTING_BYTES >> 20
                )));
            }
            if entry.path.len().max(entry.target.len()) > MAX_PATH_BYTES {
                return Err(OUT_OF_TURN);
            }
            entries.push(entry);
            room.fit(entries.len(), bytes).await;
            reply = self.replies.next().await?;
        }
        if reply != Reply::End(()) {
            return Err(OUT_OF_TURN);
        }
        entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        entries.dedup_by(|a, b| a.path == b.path);
        Ok(entries)
    }

    pub async fn bytes_free(&mut self) -> Result<u64> {
        let Reply::Space(bytes) = self.ask(Request::Space(())).await? else {
            return Err(OUT_OF_TURN);
        };
        Ok(bytes)
    }

    pub async fn bytes_used(&mut self) -> Result<u64> {
        let Reply::Usage(bytes) = self.ask(Request::Usage(())).await? else {
            return Err(OUT_OF_TURN);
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
        self.0.feed(frame).await.map_err(|_| GONE)
    }

    pub async fn flush(&mut self) -> Result<()> {
        SinkExt::<bytes::Bytes>::flush(&mut self.0).await.map_err(|_| GONE)
    }
}

impl Replies {
    pub async fn next(&mut self) -> Result<Reply> {
        let frame = timeout(PATIENCE, self.0.next()).await;
        let frame = frame.map_err(|_| TreeError::Lost("stopped answering"))?;
        let frame = frame.and_then(|frame| frame.ok()).ok_or(GONE)?;
        match ReplyFrame::decode(frame.freeze()).ok().and_then(|frame| frame.reply) {
            Some(Reply::Failed(cause)) => Err(TreeError::Failed(cause)),
            reply => reply.ok_or(OUT_OF_TURN),
        }
    }
}
