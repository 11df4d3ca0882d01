//! Lets a transaction wake this replica's sender of webhooks, once it has committed.
//!
//! The request travels in a task-local, so code that holds only the connection can make it. Wake-ups
//! only reduce latency: the sender's poll covers any that are lost.

use std::cell::RefCell;
use std::collections::BTreeSet;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::ids::WebhookId;
use crate::store::Result;

tokio::task_local! {
    static REQUESTED: RefCell<BTreeSet<WebhookId>>;
}

/// Call this inside a job of [`Database::write`](super::Database::write).
pub fn wake_after_commit(webhook: WebhookId) {
    // A delete on a full disk runs outside that function.
    _ = REQUESTED.try_with(|requested| requested.borrow_mut().insert(webhook));
}

/// Runs a transaction's job, and returns the wake-ups that it asked for with its value.
pub(super) async fn collect<T>(
    job: impl Future<Output = Result<T>>,
) -> Result<(T, BTreeSet<WebhookId>)> {
    let job = async { Ok((job.await?, REQUESTED.with(RefCell::take))) };
    REQUESTED.scope(RefCell::default(), job).await
}

/// The webhooks that have something to send. It has one reader.
#[derive(Default)]
pub struct Wakeups {
    webhooks: Mutex<BTreeSet<WebhookId>>,
    added: Notify,
}

impl Wakeups {
    pub fn add(&self, webhooks: impl IntoIterator<Item = WebhookId>) {
        for webhook in webhooks {
            self.webhooks.lock().insert(webhook);
            self.added.notify_one();
        }
    }

    /// Cancelling this loses nothing.
    pub async fn take(&self) -> BTreeSet<WebhookId> {
        self.added.notified().await;
        std::mem::take(&mut *self.webhooks.lock())
    }
}
