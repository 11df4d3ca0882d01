//! The connections that this replica keeps between calls. Servers hold state for each, so no two
//! sessions share one.

use std::sync::{Arc, Weak};
use std::time::Duration;

use berth_api::v1::McpServer;
use berth_api::v1::mcp_server::Transport;
use berth_machine::Boot;
use hashlink::LruCache;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::link::Link;
use super::{Unavailable, http, stdio};
use crate::ids::SessionId;
use crate::runtime::Job;

const MAX_CONNECTIONS: usize = 4_096;
const MAX_IDLE: Duration = Duration::from_secs(30 * 60);

/// Locked while connecting, so that calls side by side start one server.
type Slot = tokio::sync::Mutex<Option<Kept>>;

pub struct Connections {
    slots: Mutex<LruCache<(SessionId, String), Arc<Slot>>>,
    http: http::Dialer,
}

struct Kept {
    link: Arc<Link>,
    /// The address and token, or the command and sandbox, that it was made with.
    made_with: [String; 2],
    last_used: Instant,
}

impl Default for Connections {
    fn default() -> Self {
        Self { slots: Mutex::new(LruCache::new(MAX_CONNECTIONS)), http: http::Dialer::default() }
    }
}

impl Connections {
    pub(super) async fn open(
        &self,
        job: &Job,
        server: &McpServer,
        boot: Option<&Boot>,
    ) -> Result<Arc<Link>, Unavailable> {
        match (&server.transport, boot) {
            (Some(Transport::Url(url)), _) => {
                let token = match server.token_secret.as_str() {
                    "" => None,
                    name => Some(job.secret(name).await.map_err(Unavailable::Server)?),
                };
                // A connection from before the server had keys may go anywhere, so it is not reused.
                let guard = job.runtime.address_guard().await;
                let address = format!("{url} guarded: {}", guard.is_some());
                let made_with = [address, token.clone().unwrap_or_default()];
                self.reuse_or(job, server, made_with, self.http.connect(url, token, guard)).await
            }
            (Some(Transport::Command(command)), Some(boot)) => {
                let made_with = [command.clone(), boot.sandbox.sandbox_id.clone()];
                let connect = stdio::connect(job, &server.name, command, boot);
                self.reuse_or(job, server, made_with, connect).await
            }
            _ => Err(Unavailable::Server("it has nowhere to run".into())),
        }
    }

    async fn reuse_or(
        &self,
        job: &Job,
        server: &McpServer,
        made_with: [String; 2],
        connect: impl Future<Output = Result<Link, Unavailable>>,
    ) -> Result<Arc<Link>, Unavailable> {
        let slot = self.slot((job.session.id.clone(), server.name.clone()));
        let mut kept = slot.lock().await;
        let link = match kept.take().filter(|kept| kept.made_with == made_with) {
            Some(Kept { link, .. }) if link.is_usable() => link,
            _ => {
                let link = Arc::new(Box::pin(connect).await?);
                let (slot, made) = (Arc::downgrade(&slot), Arc::downgrade(&link));
                tokio::spawn(link.ended().run_until_cancelled_owned(expire(slot, made)));
                link
            }
        };
        *kept = Some(Kept { link: link.clone(), made_with, last_used: Instant::now() });
        Ok(link)
    }

    fn slot(&self, key: (SessionId, String)) -> Arc<Slot> {
        let mut slots = self.slots.lock();
        let slot = slots.get(&key).cloned().unwrap_or_default();
        slots.insert(key, slot.clone());
        slot
    }
}

/// Lets go of an idle link. A call that still runs keeps it open to its end.
async fn expire(slot: Weak<Slot>, link: Weak<Link>) -> Option<()> {
    loop {
        let deadline = {
            let slot = slot.upgrade()?;
            let mut kept = slot.lock().await;
            let ours = kept.as_ref().filter(|kept| Arc::as_ptr(&kept.link) == link.as_ptr())?;
            let deadline = ours.last_used + MAX_IDLE;
            if deadline <= Instant::now() {
                return kept.take().map(drop);
            }
            deadline
        };
        sleep_until(deadline).await;
    }
}
