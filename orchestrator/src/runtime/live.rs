//! Publishes one effect's live output, masked.
//!
//! A tool's output is read again from an offset after a crash, perhaps by another replica, so its
//! secrets become stars, which keep every offset. A model's reply is never resumed, so its secrets
//! become the stand-ins that the logged reply will have.

use std::sync::Arc;

use berth_api::v1::Delta;
use berth_api::v1::delta::Content;
use berth_machine::EffectId;
use bytes::Bytes;
use parking_lot::Mutex;

use crate::ids::SessionId;
use crate::secrets::{Flow, Mask};
use crate::store::Bus;

/// Small enough to cross between replicas in one notification.
const MAX_DELTA_BYTES: usize = 4_096;
/// A stream may have broken off inside a secret, so a longer end that was held back stays unsent.
/// The event that ends the call has it.
const MAX_LAST_BYTES: usize = 3;

pub struct Live {
    bus: Arc<Bus>,
    session: SessionId,
    effect: EffectId,
    mask: Arc<Mask>,
    /// For each [`Kind`], its flow and the offset of the first byte that it has not let out.
    flows: Mutex<[(Flow, i64); 4]>,
}

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Copy)]
enum Kind {
    Text,
    Reasoning,
    Stdout,
    Stderr,
}

impl From<Stream> for Kind {
    fn from(stream: Stream) -> Self {
        match stream {
            Stream::Stdout => Self::Stdout,
            Stream::Stderr => Self::Stderr,
        }
    }
}

impl Live {
    pub(super) fn new(
        bus: Arc<Bus>,
        session: SessionId,
        effect: EffectId,
        mask: Arc<Mask>,
    ) -> Self {
        Self { bus, session, effect, mask, flows: Mutex::default() }
    }

    pub fn text(&self, words: &str) {
        self.say(Kind::Text, words);
    }

    pub fn reasoning(&self, words: &str) {
        self.say(Kind::Reasoning, words);
    }

    pub fn output(&self, stream: Stream, offset: i64, data: &[u8]) {
        let kind = Kind::from(stream);
        let (flow, sent) = &mut self.flows.lock()[kind as usize];
        if offset != sent.saturating_add(flow.held() as i64) {
            (*flow, *sent) = (Flow::default(), offset);
        }
        self.publish(kind, sent, &flow.push(&self.mask, data));
    }

    /// Forgets the bytes that are held back, for whoever goes on to read again, and counts them.
    pub fn take_back(&self, stream: Stream) -> i64 {
        std::mem::take(&mut self.flows.lock()[Kind::from(stream) as usize].0).held() as i64
    }

    fn say(&self, kind: Kind, words: &str) {
        let (flow, sent) = &mut self.flows.lock()[kind as usize];
        self.publish(kind, sent, &flow.push_with_stand_ins(&self.mask, words.as_bytes()));
    }

    fn publish(&self, kind: Kind, offset: &mut i64, mut data: &[u8]) {
        while !data.is_empty() {
            let piece = &data[..data.len().min(MAX_DELTA_BYTES)];
            let words = || piece.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            // Copied, so that a queued piece does not keep a whole buffer alive.
            let (length, content) = match kind {
                Kind::Text => (words().len(), Content::Text(words().into())),
                Kind::Reasoning => (words().len(), Content::Reasoning(words().into())),
                Kind::Stdout => (piece.len(), Content::Stdout(Bytes::copy_from_slice(piece))),
                Kind::Stderr => (piece.len(), Content::Stderr(Bytes::copy_from_slice(piece))),
            };
            let delta =
                Delta { start_sequence: self.effect.0, offset: *offset, content: Some(content) };
            self.bus.delta(&self.session, delta);
            (*offset, data) = (offset.saturating_add(length as i64), &data[length.max(1)..]);
        }
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        for kind in [Kind::Text, Kind::Reasoning, Kind::Stdout, Kind::Stderr] {
            let (flow, sent) = &mut self.flows.lock()[kind as usize];
            if (1..=MAX_LAST_BYTES).contains(&flow.held()) {
                self.publish(kind, sent, &flow.finish(&self.mask));
            }
        }
    }
}
