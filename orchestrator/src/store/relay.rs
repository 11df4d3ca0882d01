//! Carries the bus between replicas over PostgreSQL's NOTIFY, outside any transaction.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_api::v1::Delta;
use parking_lot::Mutex;
use prost::Message;
use sqlx::postgres::PgListener;
use sqlx::{AnyPool, Executor, Row};
use tokio::sync::mpsc;
use tokio::time::timeout_at;

use super::bus::{Bus, POLL_INTERVAL};
use super::database::{Database, Dialect, IS_READ_ONLY, check_writable, in_time};
use super::reader::Reader;

const CHANNEL: &str = "berth";
/// NOTIFY takes under 8,000 bytes, and base64 adds a third.
const MAX_PACKET_BYTES: usize = 5_800;
const MAX_QUEUED: usize = 4_096;
/// How often the listener checks that it is still connected to a primary.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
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
    Look(()),
    #[prost(message, tag = "6")]
    Work(()),
    #[prost(message, tag = "7")]
    Watched(()),
}

#[derive(Clone, PartialEq, Message)]
struct Note {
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
    notes: Vec<Note>,
}

pub struct Relay {
    outbox: mpsc::Sender<Note>,
    /// When another replica last asked for each session's live output.
    watched: Mutex<HashMap<String, Instant>>,
}

impl Relay {
    /// Drops the hint if the database cannot keep up.
    pub fn send(&self, topic: &str, hint: Hint) {
        drop(self.outbox.try_send(Note { topic: topic.into(), hint: Some(hint) }));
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
    let (us, listening) = (fastrand::u64(..), Arc::downgrade(&bus));
    tokio::spawn(notify(db.pool.clone(), us, queued));
    tokio::spawn(async move {
        while let Err(error) = listen(&url, us, &listening).await {
            tracing::debug!(%error, "not hearing other replicas; polling meanwhile");
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    });
    bus
}

async fn notify(pool: AnyPool, sender: u64, mut queued: mpsc::Receiver<Note>) {
    let mut held = None;
    while let Some(first) = match held.take() {
        Some(note) => Some(note),
        None => queued.recv().await,
    } {
        let mut bytes = first.encoded_len();
        let mut notes = vec![first];
        while let Ok(note) = queued.try_recv() {
            bytes += note.encoded_len() + 3;
            if bytes > MAX_PACKET_BYTES {
                held = Some(note);
                break;
            }
            notes.push(note);
        }
        let payload = BASE64_STANDARD.encode(Packet { sender, notes }.encode_to_vec());
        let sent = sqlx::query("SELECT 1 FROM pg_notify($1, $2)")
            .bind(CHANNEL)
            .bind(payload)
            .execute(Reader(&pool))
            .await;
        if let Err(error) = sent {
            tracing::debug!(%error, "dropped hints for other replicas");
        }
    }
}

async fn listen(url: &str, us: u64, bus: &Weak<Bus>) -> sqlx::Result<()> {
    let mut listener = in_time(PgListener::connect(url)).await?;
    in_time(listener.listen(CHANNEL)).await?;
    let mut next_check = Instant::now();
    loop {
        // A demoted primary keeps the connection, and never hears what is sent to the new one.
        if Instant::now() >= next_check {
            check_writable(in_time(listener.fetch_one(IS_READ_ONLY)).await?.try_get(0)?)?;
            next_check = Instant::now() + CHECK_INTERVAL;
        }
        let Ok(notification) = timeout_at(next_check.into(), listener.recv()).await else {
            continue;
        };
        let notification = notification?;
        let Some(bus) = bus.upgrade() else { return Ok(()) };
        let bytes = BASE64_STANDARD.decode(notification.payload()).unwrap_or_default();
        let packet = Packet::decode(bytes.as_slice()).ok().filter(|packet| packet.sender != us);
        for Note { topic, hint } in packet.into_iter().flat_map(|packet| packet.notes) {
            hint.into_iter().for_each(|hint| bus.deliver(&topic, hint));
        }
    }
}
