//! Remembers what providers have said, so that a burst of turns asks once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::Wait;
use super::answers::Answer;
use super::discovery::{Silence, TIMEOUT};

/// Clients choose the names, so their number needs a bound.
pub(super) const MAX_MODELS: usize = 1_024;
/// Short, because a local server may be restarted with another window.
const LIFETIME: Duration = Duration::from_secs(60);
const LIFETIME_WHILE_UNAVAILABLE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Cache(Mutex<HashMap<String, Arc<Slot>>>);

#[derive(Default)]
struct Slot {
    /// Held by whoever is asking the provider.
    asking: tokio::sync::Mutex<()>,
    /// The last answer, and when to ask again.
    known: Mutex<(Answer, Option<Instant>)>,
}

impl Cache {
    /// Runs `ask` if no fresh answer is known. If that fails, the last answer stands.
    pub async fn get(
        &self,
        name: &str,
        wait: Wait,
        ask: impl Future<Output = Result<Answer, Silence>>,
    ) -> Answer {
        let slot = self.slot(name);
        match wait {
            Wait::Never => {}
            // Another lookup may be waiting for the model to load.
            Wait::Briefly => drop(timeout(TIMEOUT * 2, slot.refresh(wait, ask)).await),
            Wait::ForLoading => slot.refresh(wait, ask).await,
        }
        lock(&slot.known).0
    }

    fn slot(&self, name: &str) -> Arc<Slot> {
        let mut slots = lock(&self.0);
        if let Some(slot) = slots.get(name) {
            return slot.clone();
        }
        if slots.len() >= MAX_MODELS {
            let oldest = slots.iter().min_by_key(|(_, slot)| lock(&slot.known).1);
            if let Some(oldest) = oldest.map(|(name, _)| name.clone()) {
                slots.remove(&oldest);
            }
        }
        slots.entry(name.into()).or_default().clone()
    }
}

impl Slot {
    async fn refresh(&self, wait: Wait, ask: impl Future<Output = Result<Answer, Silence>>) {
        let _asking = self.asking.lock().await;
        let (last, expires) = *lock(&self.known);
        let is_fresh = expires.is_some_and(|time| Instant::now() < time);
        if is_fresh && !(last.needs_loading && wait == Wait::ForLoading) {
            return;
        }
        let last = Answer { needs_loading: false, ..last };
        let (answer, lifetime) = match ask.await {
            Ok(answer) => (answer, LIFETIME),
            Err(Silence::TimedOut) => (last, LIFETIME),
            Err(Silence::Unavailable) => (last, LIFETIME_WHILE_UNAVAILABLE),
        };
        *lock(&self.known) = (answer, Some(Instant::now() + lifetime));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
