//! Tells subscribers that a session has changed, and carries its live output.
//!
//! Delivery is best effort. A subscriber that falls behind, and every idle subscriber once a
//! second, gets [`Update::Recheck`] and must read the database. On PostgreSQL, [`relay`] carries the
//! messages between replicas.

mod relay;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use berth_api::v1::Delta;
use parking_lot::Mutex;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

pub(super) use self::relay::connect;
use self::relay::{Hint, Relay};
use crate::ids::{SessionId, Tenant};

/// How many updates a subscriber may fall behind before it has to read the database.
const BACKLOG: usize = 256;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub enum Update {
    /// The log now reaches `head`. `settled` says that a command was taken or a turn ended.
    Committed {
        head: i64,
        settled: bool,
    },
    Delta(Arc<Delta>),
    /// Anything may have changed: read the database again.
    Recheck,
}

pub struct Bus {
    topics: Mutex<HashMap<String, broadcast::Sender<Update>>>,
    /// Sessions whose driver should read their inbox.
    work: broadcast::Sender<SessionId>,
    relay: Option<Relay>,
}

pub struct Subscription {
    bus: Arc<Bus>,
    topic: String,
    wants_deltas: bool,
    updates: broadcast::Receiver<Update>,
    poll: Interval,
}

impl Bus {
    fn new(relay: Option<Relay>) -> Self {
        Self { topics: Mutex::default(), work: broadcast::channel(4 * BACKLOG).0, relay }
    }

    pub fn watch_session(
        self: &Arc<Self>,
        session: &SessionId,
        wants_deltas: bool,
    ) -> Subscription {
        self.subscribe(session.to_string(), wants_deltas)
    }

    pub fn watch_turns(self: &Arc<Self>, tenant: &Tenant) -> Subscription {
        self.subscribe(turns_topic(tenant), false)
    }

    /// Yields the sessions that were deleted, or got a command through another replica.
    pub fn watch_work(&self) -> broadcast::Receiver<SessionId> {
        self.work.subscribe()
    }

    /// Publishes a piece of live output, which is never stored.
    pub fn delta(&self, session: &SessionId, delta: Delta) {
        if let Some(relay) = &self.relay
            && relay.is_watched(session)
        {
            relay.send(session, Hint::Delta(delta.clone()));
        }
        self.deliver(session, Hint::Delta(delta));
    }

    pub(super) fn committed(&self, session: &SessionId, head: i64, settled: bool) {
        self.publish(session, if settled { Hint::Settled(head) } else { Hint::Committed(head) });
    }

    pub(super) fn turn_ended(&self, tenant: &Tenant) {
        self.publish(&turns_topic(tenant), Hint::Recheck(()));
    }

    pub(super) fn deleted(&self, session: &SessionId) {
        self.publish(session, Hint::Recheck(()));
        self.publish(session, Hint::Work(()));
    }

    /// Notifies only other replicas, since the caller wakes the local driver itself.
    pub(super) fn enqueued(&self, session: &SessionId) {
        if let Some(relay) = &self.relay {
            relay.send(session, Hint::Work(()));
        }
    }

    fn deliver(&self, topic: &str, hint: Hint) {
        let update = match hint {
            Hint::Committed(head) => Update::Committed { head, settled: false },
            Hint::Settled(head) => Update::Committed { head, settled: true },
            Hint::Delta(delta) => Update::Delta(Arc::new(delta)),
            Hint::Recheck(()) => Update::Recheck,
            Hint::Work(()) => return drop(self.work.send(topic.into())),
            Hint::Watched(()) => {
                if let Some(relay) = &self.relay {
                    relay.note_watcher(topic);
                }
                return;
            }
        };
        if let Some(subscribers) = self.topics.lock().get(topic) {
            drop(subscribers.send(update));
        }
    }

    fn publish(&self, topic: &str, hint: Hint) {
        if let Some(relay) = &self.relay {
            relay.send(topic, hint.clone());
        }
        self.deliver(topic, hint);
    }

    fn subscribe(self: &Arc<Self>, topic: String, wants_deltas: bool) -> Subscription {
        let updates = self
            .topics
            .lock()
            .entry(topic.clone())
            .or_insert_with(|| broadcast::channel(BACKLOG).0)
            .subscribe();
        let mut poll = interval_at(Instant::now() + POLL_INTERVAL, POLL_INTERVAL);
        poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let subscription = Subscription { bus: self.clone(), topic, wants_deltas, updates, poll };
        subscription.announce();
        subscription
    }
}

impl Subscription {
    pub async fn next(&mut self) -> Update {
        tokio::select! {
            biased;
            // Poll only when nothing is queued, or the subscriber would skip queued live output.
            _ = self.poll.tick(), if self.updates.is_empty() => {
                self.announce();
                Update::Recheck
            }
            update = self.updates.recv() => match update {
                Ok(update) => update,
                Err(RecvError::Lagged(_) | RecvError::Closed) => Update::Recheck,
            },
        }
    }

    /// Waits until a command may have been taken or a turn may have ended.
    pub async fn settled(&mut self) {
        while !matches!(
            self.next().await,
            Update::Recheck | Update::Committed { settled: true, .. }
        ) {}
    }

    /// Other replicas relay a session's live output only while someone keeps asking for it.
    fn announce(&self) {
        if self.wants_deltas
            && let Some(relay) = &self.bus.relay
        {
            relay.send(&self.topic, Hint::Watched(()));
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut topics = self.bus.topics.lock();
        // The receiver is dropped under the lock. Otherwise the last two subscribers could each
        // count the other, and the topic would leak.
        drop(std::mem::replace(&mut self.updates, broadcast::channel(1).1));
        if topics.get(&self.topic).is_some_and(|subscribers| subscribers.receiver_count() == 0) {
            topics.remove(&self.topic);
        }
    }
}

fn turns_topic(tenant: &Tenant) -> String {
    format!("turns/{tenant}")
}
