//! Multiplexes many streams over one byte pipe, with credit-based flow control for each.
//!
//! The reader never waits for a consumer: the peer may send on a stream only as much as it has
//! credit for, and credit is returned as messages are consumed. So a stalled upload cannot delay a
//! cancel, and a connection buffers at most `WINDOW` bytes for each stream.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io, mem};

use tokio::io::{AsyncBufRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, Semaphore, mpsc};

use crate::frame::{self, Frame, Kind};
use crate::stream::Stream;

/// How many bytes a stream's sender may have sent that the receiver has not consumed.
pub const WINDOW: usize = 1 << 20;
/// What a frame costs beyond its payload, so that empty ones are bounded too.
pub const FRAME_COST: usize = 128;
/// How many bytes may wait to be written, over all streams. A new call queues behind at most this.
const OUTBOX: usize = 1 << 20;
/// How much bulk data may be on its way, over all streams. The container engine's buffers would
/// otherwise fill with it, and every command would wait behind them.
const BULK_IN_TRANSIT: usize = 160 << 10;
const MAX_FAULT: usize = 16 << 10;
/// Frames may still be in transit for a stream that we have closed. This bounds how many bytes of
/// them are tolerated.
const MAX_STRAY: usize = 256 * WINDOW;

/// Why a connection ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Broken {
    /// The pipe closed or failed.
    Ended,
    /// The peer broke the protocol by sending this.
    Violation(&'static str),
}

impl From<io::Error> for Broken {
    fn from(_: io::Error) -> Self {
        Self::Ended
    }
}

impl fmt::Display for Broken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ended => f.write_str("the connection ended"),
            Self::Violation(what) => write!(f, "the peer sent {what}"),
        }
    }
}

/// One end of a connection. It moves no bytes until [`Connection::run`] is polled.
pub struct Connection {
    state: Mutex<State>,
    written: Notify,
    pub(crate) outbox_capacity: Semaphore,
    pub(crate) bulk_capacity: Semaphore,
}

#[derive(Default)]
struct State {
    streams: HashMap<u64, Slot>,
    last_opened: u64,
    outbox: Vec<u8>,
    /// How much of `outbox_capacity` the outbox is using.
    outbox_cost: usize,
    /// How much bulk data we have sent with no receipt yet.
    bulk_sent: usize,
    /// How much the next receipt is for.
    bulk_received: u32,
    stray_allowance: usize,
    closed: bool,
}

struct Slot {
    inbox: mpsc::UnboundedSender<Frame>,
    signals: Arc<Signals>,
    /// How much the peer may still send.
    receivable: usize,
    /// How much we have sent that the peer has not credited.
    in_flight: usize,
}

pub struct Signals {
    pub credit: Semaphore,
    /// Used only as a signal: it never has a permit, and is closed when the peer is gone.
    pub present: Semaphore,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.signals.credit.close();
        self.signals.present.close();
    }
}

impl Connection {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            written: Notify::new(),
            outbox_capacity: Semaphore::new(OUTBOX),
            bulk_capacity: Semaphore::new(BULK_IN_TRANSIT),
        })
    }

    /// Starts a stream, unless the connection has ended.
    pub fn open(self: &Arc<Self>) -> Option<Stream> {
        let mut state = self.state();
        if state.closed {
            return None;
        }
        state.last_opened += 1;
        let id = state.last_opened;
        // The stream's first message wakes the writer, so that both leave in one write.
        frame::write(&mut state.outbox, Kind::Open, id, &[]);
        Some(self.add(&mut state, id))
    }

    /// Moves frames until the connection ends. Streams that the peer opens go to `accept`; without
    /// it, opening one is a violation. Call [`Connection::close`] afterwards.
    pub async fn run(
        self: &Arc<Self>,
        input: &mut (impl AsyncBufRead + Unpin),
        output: &mut (impl AsyncWrite + Unpin),
        accept: Option<impl Fn(Stream)>,
    ) -> Broken {
        let read = async {
            loop {
                let frame = frame::read(input).await?;
                match (frame.kind, &accept) {
                    (Kind::Open, Some(accept)) => accept(self.add(&mut self.state(), frame.stream)),
                    _ => self.deliver(frame)?,
                }
                tokio::task::coop::consume_budget().await;
            }
        };
        let write = async {
            loop {
                self.written.notified().await;
                let (batch, cost) = self.state().take_outbox();
                output.write_all(&batch).await?;
                output.flush().await?;
                self.outbox_capacity.add_permits(cost);
            }
        };
        let Err(broken): Result<std::convert::Infallible, Broken> = tokio::select! {
            biased;
            ended = write => ended,
            ended = read => ended,
        };
        broken
    }

    /// Fails every stream.
    pub fn close(&self) {
        *self.state() = State { closed: true, ..State::default() };
        self.outbox_capacity.close();
        self.bulk_capacity.close();
    }

    fn add(self: &Arc<Self>, state: &mut State, id: u64) -> Stream {
        let (inbox, frames) = mpsc::unbounded_channel();
        let signals =
            Arc::new(Signals { credit: Semaphore::new(WINDOW), present: Semaphore::new(0) });
        let slot = Slot { inbox, signals: signals.clone(), receivable: WINDOW, in_flight: 0 };
        state.streams.insert(id, slot);
        Stream::new(self.clone(), id, signals, frames)
    }

    fn deliver(&self, mut frame: Frame) -> Result<(), Broken> {
        let mut state = self.state();
        let id = frame.stream;
        let cost = frame.payload.len() + FRAME_COST;
        if frame.kind == Kind::Receipt {
            if !(1..=state.bulk_sent).contains(&frame.amount()) {
                return Err(Broken::Violation("a receipt for bytes that it was never sent"));
            }
            state.bulk_sent -= frame.amount();
            self.bulk_capacity.add_permits(frame.amount());
            return Ok(());
        }
        if frame.kind == Kind::Bulk {
            state.bulk_received = state.bulk_received.saturating_add(cost as u32);
            self.written.notify_one();
            frame.kind = Kind::Message;
        }
        let Some(slot) = state.streams.get_mut(&id) else {
            let left = state.stray_allowance.checked_sub(cost);
            state.stray_allowance = left.ok_or(Broken::Violation("frames for no stream"))?;
            return Ok(());
        };
        match frame.kind {
            Kind::Open => return Err(Broken::Violation("a stream of its own")),
            Kind::Credit => {
                let amount = frame.amount();
                if amount == 0 || amount > slot.in_flight {
                    return Err(Broken::Violation("credit for bytes that it was never sent"));
                }
                slot.in_flight -= amount;
                slot.signals.credit.add_permits(amount);
            }
            Kind::Close if frame.payload.len() > MAX_FAULT => {
                return Err(Broken::Violation("an oversized error"));
            }
            Kind::Close => {
                let _ = slot.inbox.send(frame);
                state.forget(id);
            }
            _ => {
                let left = slot.receivable.checked_sub(cost);
                slot.receivable = left.ok_or(Broken::Violation("more than it had credit for"))?;
                let _ = slot.inbox.send(frame);
            }
        }
        Ok(())
    }

    /// Queues a frame. The caller has taken its cost from the stream's credit and
    /// `outbox_capacity`, and for bulk data from `bulk_capacity`.
    pub(crate) fn send(&self, id: u64, kind: Kind, payload: &[u8]) {
        let cost = payload.len() + FRAME_COST;
        let mut state = self.state();
        state.outbox_cost += cost;
        let bulk_cost = if kind == Kind::Bulk { cost } else { 0 };
        if let Some(slot) = state.streams.get_mut(&id) {
            slot.in_flight += cost;
            frame::write(&mut state.outbox, kind, id, payload);
            state.bulk_sent += bulk_cost;
        } else {
            self.bulk_capacity.add_permits(bulk_cost);
        }
        self.written.notify_one();
    }

    pub(crate) fn grant(&self, id: u64, amount: usize) {
        let mut state = self.state();
        if let Some(slot) = state.streams.get_mut(&id) {
            slot.receivable += amount;
            frame::write(&mut state.outbox, Kind::Credit, id, &(amount as u32).to_le_bytes());
            self.written.notify_one();
        }
    }

    pub(crate) fn close_stream(&self, id: u64, fault: &[u8]) {
        let mut state = self.state();
        if state.forget(id) {
            frame::write(&mut state.outbox, Kind::Close, id, fault);
            self.written.notify_one();
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    /// The bytes to write, and how much of `outbox_capacity` they use.
    fn take_outbox(&mut self) -> (Vec<u8>, usize) {
        if self.bulk_received > 0 {
            let amount = mem::take(&mut self.bulk_received).to_le_bytes();
            frame::write(&mut self.outbox, Kind::Receipt, 0, &amount);
        }
        (mem::take(&mut self.outbox), mem::take(&mut self.outbox_cost))
    }

    fn forget(&mut self, id: u64) -> bool {
        let known = self.streams.remove(&id).is_some();
        if known {
            self.stray_allowance = MAX_STRAY.min(self.stray_allowance + WINDOW + 2 * MAX_FAULT);
        }
        known
    }
}
