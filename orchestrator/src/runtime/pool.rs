//! Tracks the sessions in memory: those with a driver, and idle ones cached to avoid a replay.
//! Together they never exceed the session limit; the longest idle is evicted first. A session has
//! at most one driver here, and no wake-up is lost while a driver exits.

use std::collections::HashMap;
use std::sync::Arc;

use berth_machine::State;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::ids::SessionId;

pub struct Pool {
    capacity: usize,
    permits: Arc<Semaphore>,
    sessions: Mutex<Sessions>,
}

#[derive(Default)]
struct Sessions {
    driven: HashMap<SessionId, (watch::Sender<()>, OwnedSemaphorePermit)>,
    idle: LinkedHashMap<SessionId, Box<State>>,
}

/// The right to run one session. It holds no permit if the session already has a driver.
pub struct Slot(Option<OwnedSemaphorePermit>);

/// What a newly spawned driver starts with.
pub struct DriverStart {
    /// Marked as changed whenever the session's inbox may have a new command.
    pub wakeups: watch::Receiver<()>,
    /// The cached state from when the session last went idle here.
    pub state: Option<Box<State>>,
}

impl Pool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, permits: Arc::new(Semaphore::new(capacity)), sessions: Mutex::default() }
    }

    pub fn reserve_new(&self) -> Option<Slot> {
        self.permits.clone().try_acquire_owned().ok().map(|permit| Slot(Some(permit)))
    }

    pub fn is_driven(&self, id: &SessionId) -> bool {
        self.sessions.lock().driven.contains_key(id)
    }

    pub fn reserve(&self, id: &SessionId) -> Option<Slot> {
        if self.is_driven(id) {
            return Some(Slot(None));
        }
        self.reserve_new()
    }

    /// Wakes the session's driver if it has one here. Never spawns one.
    pub fn notify(&self, id: &SessionId) {
        self.sessions.lock().driven.get(id).inspect(|(wakeups, _)| wakeups.send_replace(()));
    }

    /// Wakes the session's driver. If it has none and there is a free slot, registers one, which
    /// the caller must spawn.
    pub fn wake(&self, id: &SessionId, slot: Option<Slot>) -> Option<DriverStart> {
        let mut sessions = self.sessions.lock();
        if let Some((wakeups, _)) = sessions.driven.get(id) {
            wakeups.send_replace(());
            return None;
        }
        let permit = slot
            .and_then(|slot| slot.0)
            .or_else(|| self.permits.clone().try_acquire_owned().ok())?;
        let (sender, wakeups) = watch::channel(());
        sessions.driven.insert(id.clone(), (sender, permit));
        let state = sessions.idle.remove(id);
        self.evict_idle(&mut sessions);
        Some(DriverStart { wakeups, state })
    }

    /// Waits until the session's current driver, if it has one here, has exited.
    pub async fn idle(&self, id: &SessionId) {
        let wakeups = self.sessions.lock().driven.get(id).map(|(wakeups, _)| wakeups.subscribe());
        if let Some(mut wakeups) = wakeups {
            while wakeups.changed().await.is_ok() {}
        }
    }

    /// Unregisters a driver and caches its state. Returns false instead if the driver has been
    /// woken since it last read its inbox.
    pub fn retire(&self, id: &SessionId, start: &mut DriverStart) -> bool {
        let mut sessions = self.sessions.lock();
        if start.wakeups.has_changed().unwrap_or(false) {
            return false;
        }
        sessions.driven.remove(id);
        sessions.idle.extend(start.state.take().map(|state| (id.clone(), state)));
        self.evict_idle(&mut sessions);
        true
    }

    fn evict_idle(&self, sessions: &mut Sessions) {
        while sessions.driven.len() + sessions.idle.len() > self.capacity
            && sessions.idle.pop_front().is_some()
        {}
        metrics::gauge!("berth_live_sessions", "state" => "driven")
            .set(sessions.driven.len() as f64);
        metrics::gauge!("berth_live_sessions", "state" => "idle").set(sessions.idle.len() as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn visit(pool: &Pool, id: &str) -> bool {
        let mut start = pool.wake(&id.into(), None).unwrap();
        let was_cached = start.state.replace(Box::new(State::new(id))).is_some();
        assert!(pool.retire(&id.into(), &mut start));
        was_cached
    }

    #[test]
    fn the_longest_idle_session_is_evicted() {
        let pool = Pool::new(2);
        let cached = ["a", "b", "a", "c", "a", "b"].map(|id| visit(&pool, id));
        assert_eq!(cached, [false, false, true, false, true, false]);
    }

    #[test]
    fn a_full_pool_has_slots_only_for_sessions_with_a_driver() {
        let pool = Pool::new(1);
        let _driver = pool.wake(&"a".into(), None).unwrap();
        assert!(pool.reserve(&"a".into()).is_some());
        assert!(pool.reserve(&"b".into()).is_none());
    }

    #[test]
    fn a_driver_that_is_woken_while_exiting_keeps_running() {
        let pool = Pool::new(1);
        let mut start = pool.wake(&"a".into(), None).unwrap();
        assert!(pool.wake(&"a".into(), None).is_none());
        assert!(!pool.retire(&"a".into(), &mut start));
    }
}
