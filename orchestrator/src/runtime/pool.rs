//! The sessions that are in memory: those with a driver, and idle ones kept to save a reload. The
//! longest idle gives way when room is needed.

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

/// Room for one session: a permit, or none if it already has a driver.
pub struct Slot(Option<OwnedSemaphorePermit>);

/// What a new driver starts with.
pub struct Seat {
    /// Changes when the session's inbox may have.
    pub doorbell: watch::Receiver<()>,
    /// The session as it was when it last went idle here.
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

    /// Tells the session's driver, if it has one here, to look at its inbox.
    pub fn ring(&self, id: &SessionId) {
        self.sessions.lock().driven.get(id).inspect(|(doorbell, _)| doorbell.send_replace(()));
    }

    /// Rings the session's driver, or seats a new one if there is room.
    pub fn wake(&self, id: &SessionId, slot: Option<Slot>) -> Option<Seat> {
        let mut sessions = self.sessions.lock();
        if let Some((doorbell, _)) = sessions.driven.get(id) {
            doorbell.send_replace(());
            return None;
        }
        let permit = slot
            .and_then(|slot| slot.0)
            .or_else(|| self.permits.clone().try_acquire_owned().ok())?;
        let (button, doorbell) = watch::channel(());
        sessions.driven.insert(id.clone(), (button, permit));
        let state = sessions.idle.remove(id);
        self.make_room(&mut sessions);
        Some(Seat { doorbell, state })
    }

    /// Waits until the session's present driver, if it has one here, has gone.
    pub async fn idle(&self, id: &SessionId) {
        let doorbell =
            self.sessions.lock().driven.get(id).map(|(doorbell, _)| doorbell.subscribe());
        if let Some(mut doorbell) = doorbell {
            while doorbell.changed().await.is_ok() {}
        }
    }

    /// Lets a driver go, unless its doorbell has rung since it last looked.
    pub fn retire(&self, id: &SessionId, seat: &mut Seat) -> bool {
        let mut sessions = self.sessions.lock();
        if seat.doorbell.has_changed().unwrap_or(false) {
            return false;
        }
        sessions.driven.remove(id);
        sessions.idle.extend(seat.state.take().map(|state| (id.clone(), state)));
        self.make_room(&mut sessions);
        true
    }

    fn make_room(&self, sessions: &mut Sessions) {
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
        let mut seat = pool.wake(&id.into(), None).unwrap();
        let was_kept = seat.state.replace(Box::new(State::new(id))).is_some();
        assert!(pool.retire(&id.into(), &mut seat));
        was_kept
    }

    #[test]
    fn the_longest_idle_session_gives_way() {
        let pool = Pool::new(2);
        let kept = ["a", "b", "a", "c", "a", "b"].map(|id| visit(&pool, id));
        assert_eq!(kept, [false, false, true, false, true, false]);
    }

    #[test]
    fn with_none_idle_only_sessions_already_driven_have_room() {
        let pool = Pool::new(1);
        let _seat = pool.wake(&"a".into(), None).unwrap();
        assert!(pool.reserve(&"a".into()).is_some());
        assert!(pool.reserve(&"b".into()).is_none());
    }

    #[test]
    fn a_driver_that_is_rung_as_it_leaves_stays() {
        let pool = Pool::new(1);
        let mut seat = pool.wake(&"a".into(), None).unwrap();
        assert!(pool.wake(&"a".into(), None).is_none());
        assert!(!pool.retire(&"a".into(), &mut seat));
    }
}
