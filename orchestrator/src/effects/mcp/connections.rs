//! Caches this replica's MCP connections between calls. A server keeps state for each connection,
//! so two sessions never share one.

use std::sync::{Arc, Weak};
use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::handshake::Handshake;
use super::{Link, ServerError, Unavailable};
use crate::ids::SessionId;

const MAX_CONNECTIONS: usize = 4_096;
const MAX_IDLE: Duration = Duration::from_secs(30 * 60);

/// A session, and its name for a server.
type Key = (SessionId, String);
/// Locked while connecting, so that concurrent calls start only one server.
type Slot = tokio::sync::Mutex<Option<Cached>>;

pub struct Connections {
    slots: Mutex<LruCache<Key, Arc<Slot>>>,
}

/// What a connection was opened with. It is reused only while this stays the same.
#[derive(PartialEq)]
pub enum Endpoint {
    /// An unguarded connection may lead anywhere, so it is not reused once the guard applies.
    Http {
        url: String,
        token: super::oauth::Credentials,
        is_guarded: bool,
    },
    Stdio {
        command: String,
        sandbox_id: String,
    },
}

struct Cached {
    link: Arc<Link>,
    endpoint: Endpoint,
    last_used: Instant,
}

impl Default for Connections {
    fn default() -> Self {
        Self { slots: Mutex::new(LruCache::new(MAX_CONNECTIONS)) }
    }
}

impl Connections {
    pub async fn get_or_open<F: Future<Output = Result<Link, Unavailable>>>(
        &self,
        key: Key,
        endpoint: Endpoint,
        handshake: Handshake,
        connect: impl Fn(Handshake) -> F,
    ) -> Result<Arc<Link>, Unavailable> {
        let slot = self.slot(key);
        let mut cached = slot.lock().await;
        let link = match cached.take().filter(|cached| cached.endpoint == endpoint) {
            Some(Cached { link, .. }) if link.is_usable() => link,
            _ => {
                let link = Arc::new(match Box::pin(connect(handshake)).await {
                    Err(Unavailable::Server(ServerError::TryAnother { next, .. })) => {
                        Box::pin(connect(next)).await?
                    }
                    opened => opened?,
                });
                let expiry = expire(Arc::downgrade(&slot), Arc::downgrade(&link));
                tokio::spawn(link.ended().run_until_cancelled_owned(expiry));
                link
            }
        };
        *cached = Some(Cached { link: link.clone(), endpoint, last_used: Instant::now() });
        Ok(link)
    }

    fn slot(&self, key: Key) -> Arc<Slot> {
        let mut slots = self.slots.lock();
        let slot = slots.get(&key).cloned().unwrap_or_default();
        slots.insert(key, slot.clone());
        slot
    }
}

/// Removes a link from the cache once it is idle. A call in progress keeps it open until the call
/// ends.
async fn expire(slot: Weak<Slot>, link: Weak<Link>) -> Option<()> {
    loop {
        let deadline = {
            let slot = slot.upgrade()?;
            let mut cached = slot.lock().await;
            let ours =
                cached.as_ref().filter(|cached| Arc::as_ptr(&cached.link) == link.as_ptr())?;
            let deadline = ours.last_used + MAX_IDLE;
            if deadline <= Instant::now() {
                return cached.take().map(drop);
            }
            deadline
        };
        sleep_until(deadline).await;
    }
}
