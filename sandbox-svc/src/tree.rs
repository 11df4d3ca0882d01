//! The service's end of a conversation with [`berth_tree::serve`] in a guest, which is not trusted.

use std::time::Duration;

use berth_tree::{
    Entry, Kind, MAX_FRAME_BYTES, MAX_LEFT_OUT, MAX_PATH_BYTES, Reply, ReplyFrame, Request,
    RequestFrame,
};
use futures::{SinkExt, StreamExt};
use prost::Message;
use tokio::io::{DuplexStream, ReadHalf, WriteHalf};
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

use crate::link::Link;
use crate::snapshots::Room;

pub const MAX_ENTRIES: usize = 500_000;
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

/// Everything in the workspace and home.
pub struct Scan {
    /// Sorted by path, so parents come before children.
    pub entries: Vec<Entry>,
    pub left_out: LeftOut,
    /// Whether names changed meanwhile, so that something that only moved may be missing.
    pub missed_some: bool,
}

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

    /// Lists everything, once there is room for it. The caller must hold no listing meanwhile.
    pub async fn scan(&mut self, room: &mut Room<'_>) -> Result<Scan> {
        loop {
            match self.scan_if_room(room).await? {
                Ok(scan) => return Ok(scan),
                Err(memory) => room.wait_for(memory).await,
            }
        }
    }

    /// Lists everything, or else says how much memory that would take.
    pub async fn scan_if_room(
        &mut self,
        room: &mut Room<'_>,
    ) -> Result<std::result::Result<Scan, usize>> {
        let (mut entries, mut memory) = (Some(Vec::new()), 0);
        let keep = |entry: Entry| {
            memory += Room::for_entry(&entry);
            match &mut entries {
                Some(entries) if room.try_fit(memory) => entries.push(entry),
                _ => entries = None,
            }
        };
        let (left_out, missed_some) = self.for_each(keep).await?;
        let Some(mut entries) = entries else { return Ok(Err(memory)) };
        // A name that was replaced during the scan can appear twice. A folder has children to keep.
        let is_leaf = |entry: &Entry| entry.kind() != Kind::Directory;
        entries.sort_unstable_by(|a, b| (&a.path, is_leaf(a)).cmp(&(&b.path, is_leaf(b))));
        entries.dedup_by(|a, b| a.path == b.path);
        Ok(Ok(Scan { entries, left_out, missed_some }))
    }

    /// Visits everything in any order, and holds none of it. Returns the rest of a [`Scan`].
    pub async fn for_each(&mut self, mut visit: impl FnMut(Entry)) -> Result<(LeftOut, bool)> {
        let mut missed_some = false;
        let (mut count, mut bytes, mut left_out) = (0, 0, LeftOut::default());
        let mut reply = self.ask(Request::Scan(())).await?;
        loop {
            match reply {
                Reply::Entry(entry)
                    if entry.path.len().max(entry.target.len()) <= MAX_PATH_BYTES =>
                {
                    bytes += entry.path.len() + entry.target.len();
                    visit(entry);
                }
                Reply::LeftOut(path) => left_out.add(path),
                Reply::Missed(()) if !missed_some => {
                    missed_some = true;
                    reply = self.replies.next().await?;
                    continue;
                }
                Reply::End(()) => return Ok((left_out, missed_some)),
                _ => return Err(OUT_OF_TURN),
            }
            count += 1;
            if count > MAX_ENTRIES || bytes > MAX_LISTING_BYTES {
                return Err(TreeError::Failed(format!(
                    "there are more than {MAX_ENTRIES} files, or more than {} MiB of paths; \
                     remove some, or keep them under /tmp",
                    MAX_LISTING_BYTES >> 20
                )));
            }
            reply = self.replies.next().await?;
        }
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
