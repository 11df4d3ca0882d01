//! Publishes one effect's live output to watchers, with secrets masked.
//!
//! After a crash, a tool's output is read again from an offset, possibly by another replica. Its
//! secrets therefore become asterisks, which preserve offsets. A model's reply is never resumed, so
//! its secrets become the same placeholders that the logged reply will have.

use std::sync::Arc;

use berth_api::v1::Delta;
use berth_api::v1::delta::Content;
use berth_machine::EffectId;
use bytes::Bytes;
use parking_lot::Mutex;

use super::Job;
use crate::ids::SessionId;
use crate::secrets::{Flow, Mask};
use crate::store::Bus;

/// Small enough to fit in one notification between replicas.
const MAX_DELTA_BYTES: usize = 4_096;
/// The longest held-back tail that is sent when a stream ends. A longer one may be part of a
/// secret, so only the event that ends the call carries it.
const MAX_LAST_BYTES: usize = 3;

pub struct Live {
    bus: Arc<Bus>,
    session: SessionId,
    effect: EffectId,
    mask: Arc<Mask>,
    /// For each [`Kind`], its flow and the offset of the first byte not yet published.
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
    /// The output is attributed to `effect`, the event that started the call.
    pub fn new(bus: &Arc<Bus>, job: &Job, effect: EffectId) -> Self {
        Self {
            bus: bus.clone(),
            session: job.session.id.clone(),
            effect,
            mask: job.secrets.mask.clone(),
            flows: Mutex::default(),
        }
    }

    pub fn text(&self, text: &str) {
        self.push_text(Kind::Text, text);
    }

    pub fn reasoning(&self, text: &str) {
        self.push_text(Kind::Reasoning, text);
    }

    pub fn output(&self, stream: Stream, offset: i64, data: &[u8]) {
        let kind = Kind::from(stream);
        let (flow, sent) = &mut self.flows.lock()[kind as usize];
        if offset != sent.saturating_add(flow.held() as i64) {
            *flow = Flow::default();
            *sent = offset;
        }
        self.publish(kind, sent, &flow.push(&self.mask, data));
    }

    /// Discards the held-back bytes, so that the next reader reads them again. Returns their count.
    pub fn discard_held(&self, stream: Stream) -> i64 {
        std::mem::take(&mut self.flows.lock()[Kind::from(stream) as usize].0).held() as i64
    }

    fn push_text(&self, kind: Kind, text: &str) {
        let (flow, sent) = &mut self.flows.lock()[kind as usize];
        self.publish(kind, sent, &flow.push_with_placeholders(&self.mask, text.as_bytes()));
    }

    fn publish(&self, kind: Kind, offset: &mut i64, mut data: &[u8]) {
        while !data.is_empty() {
            let piece = &data[..data.len().min(MAX_DELTA_BYTES)];
            let text = || piece.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            // Copied, so that a queued piece does not keep a whole buffer alive.
            let (length, content) = match kind {
                Kind::Text => (text().len(), Content::Text(text().into())),
                Kind::Reasoning => (text().len(), Content::Reasoning(text().into())),
                Kind::Stdout => (piece.len(), Content::Stdout(Bytes::copy_from_slice(piece))),
                Kind::Stderr => (piece.len(), Content::Stderr(Bytes::copy_from_slice(piece))),
            };
            let delta =
                Delta { start_sequence: self.effect.0, offset: *offset, content: Some(content) };
            self.bus.delta(&self.session, delta);
            *offset = offset.saturating_add(length as i64);
            data = &data[length.max(1)..];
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
