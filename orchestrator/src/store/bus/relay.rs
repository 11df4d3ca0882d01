//! Carries the bus between replicas over PostgreSQL's NOTIFY.
//!
//! Messages are sent outside any transaction, so they never delay a commit. They are dropped when
//! the database is slow or unreachable, and subscribers then rely on polling.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use backon::{ConstantBuilder, Retryable};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_api::v1::Delta;
use parking_lot::Mutex;
use prost::Message;
use sqlx::postgres::PgListener;
use sqlx::{AnyPool, Executor, Row};
use tokio::sync::mpsc;
use tokio::time::timeout_at;

use super::{Bus, POLL_INTERVAL};
use crate::store::database::{
    Database, Dialect, IS_READ_ONLY, Reader, check_writable, with_timeout,
};

const CHANNEL: &str = "berth";
/// NOTIFY takes under 8,000 bytes, and base64 adds a third.
const MAX_PACKET_BYTES: usize = 5_800;
const MAX_QUEUED: usize = 4_096;
/// How often the listener checks that it is still connected to a primary.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const RECONNECT: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(250)).without_max_times();
const WATCH_TTL: Duration = POLL_INTERVAL.saturating_mul(10);

/// Replicas of two versions exchange these, so a tag is never changed or reused.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Hint {
    #[prost(int64, tag = "2")]
    Committed(i64),
    #[prost(int64, tag = "3")]
    Settled(i64),
    #[prost(message, tag = "4")]
    Delta(Delta),
    #[prost(message, tag = "5")]
    Recheck(()),
    #[prost(message, tag = "6")]
    Work(()),
    #[prost(message, tag = "7")]
    Watched(()),
}

#[derive(Clone, PartialEq, Message)]
struct Envelope {
    #[prost(string, tag = "1")]
    topic: String,
    #[prost(oneof = "Hint", tags = "2, 3, 4, 5, 6, 7")]
    hint: Option<Hint>,
}

#[derive(Clone, PartialEq, Message)]
struct Packet {
    #[prost(fixed64, tag = "1")]
    sender: u64,
    #[prost(message, repeated, tag = "2")]
    envelopes: Vec<Envelope>,
}

pub struct Relay {
    outbox: mpsc::Sender<Envelope>,
    /// When another replica last asked for each session's live output.
    watched: Mutex<HashMap<String, Instant>>,
}

impl Relay {
    /// Drops the hint if the database cannot keep up.
    pub fn send(&self, topic: &str, hint: Hint) {
        drop(self.outbox.try_send(Envelope { topic: topic.into(), hint: Some(hint) }));
    }

    pub fn is_watched(&self, session: &str) -> bool {
        self.watched.lock().get(session).is_some_and(|asked| asked.elapsed() < WATCH_TTL)
    }

    pub fn note_watcher(&self, session: &str) {
        let mut watched = self.watched.lock();
        if watched.len() == watched.capacity() {
            watched.retain(|_, asked| asked.elapsed() < WATCH_TTL);
        }
        watched.insert(session.into(), Instant::now());
    }
}

pub fn connect(db: &Database) -> Arc<Bus> {
    let Dialect::Postgres { url } = db.dialect.clone() else { return Arc::new(Bus::new(None)) };
    let (outbox, queued) = mpsc::channel(MAX_QUEUED);
    let bus = Arc::new(Bus::new(Some(Relay { outbox, watched: Mutex::default() })));
    let own_id = fastrand::u64(..);
    let weak_bus = Arc::downgrade(&bus);
    tokio::spawn(notify(db.pool.clone(), own_id, queued));
    tokio::spawn(async move {
        (|| listen(&url, own_id, &weak_bus))
            .retry(RECONNECT)
            .notify(|error, _| tracing::debug!(%error, "cannot listen to other replicas; polling meanwhile"))
            .await
    });
    bus
}

/// Sends the queued messages, as many in one NOTIFY as fit.
async fn notify(pool: AnyPool, sender: u64, mut queued: mpsc::Receiver<Envelope>) {
    let mut next = queued.recv().await;
    while let Some(first) = next.take() {
        let mut bytes = first.encoded_len();
        let mut envelopes = vec![first];
        while let Ok(envelope) = queued.try_recv() {
            bytes += envelope.encoded_len() + 3;
            if bytes > MAX_PACKET_BYTES {
                next = Some(envelope);
                break;
            }
            envelopes.push(envelope);
        }
        let payload = BASE64_STANDARD.encode(Packet { sender, envelopes }.encode_to_vec());
        let sent = sqlx::query("SELECT 1 FROM pg_notify($1, $2)")
            .bind(CHANNEL)
            .bind(payload)
            .execute(Reader(&pool))
            .await;
        if let Err(error) = sent {
            tracing::debug!(%error, "dropped hints for other replicas");
        }
        if next.is_none() {
            next = queued.recv().await;
        }
    }
}

/// Delivers other replicas' messages until the connection fails or the bus is dropped.
async fn listen(url: &str, own_id: u64, bus: &Weak<Bus>) -> sqlx::Result<()> {
    let mut listener = with_timeout(PgListener::connect(url)).await?;
    with_timeout(listener.listen(CHANNEL)).await?;
    let mut next_check = Instant::now();
    loop {
        // A demoted primary keeps the connection open, but never receives what is sent to the new
        // one.
        if Instant::now() >= next_check {
            check_writable(with_timeout(listener.fetch_one(IS_READ_ONLY)).await?.try_get(0)?)?;
            next_check = Instant::now() + CHECK_INTERVAL;
        }
        let Ok(notification) = timeout_at(next_check.into(), listener.recv()).await else {
            continue;
        };
        let notification = notification?;
        let Some(bus) = bus.upgrade() else { return Ok(()) };
        let bytes = BASE64_STANDARD.decode(notification.payload()).unwrap_or_default();
        let packet = Packet::decode(bytes.as_slice()).ok().filter(|packet| packet.sender != own_id);
        for Envelope { topic, hint } in packet.into_iter().flat_map(|packet| packet.envelopes) {
            if let Some(hint) = hint {
                bus.deliver(&topic, hint);
            }
        }
    }
}
