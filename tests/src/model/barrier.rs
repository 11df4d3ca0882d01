//! Blocks a reply at a known point, so that a test need not sleep.

use std::sync::Arc;

use tokio::sync::watch;

use crate::eventually;

#[derive(Clone, Debug, Default)]
pub struct Barrier(Arc<watch::Sender<State>>);

#[derive(Debug, Default)]
struct State {
    arrivals: usize,
    departures: usize,
    open: bool,
}

impl Barrier {
    pub fn new() -> Self {
        Self::default()
    }

    /// Waits until a reply has reached the barrier.
    pub async fn arrived(&self) {
        self.arrivals(1).await;
    }

    /// Waits until a total of `count` replies have reached the barrier.
    pub async fn arrivals(&self, count: usize) {
        let what = format!("{count} model calls to reach the barrier");
        eventually(&what, async || (self.0.borrow().arrivals >= count).then_some(())).await;
    }

    /// Waits until the client of a held reply has disconnected.
    pub async fn abandoned(&self) {
        let left = async || (self.0.borrow().departures > 0).then_some(());
        eventually("the model's client to hang up", left).await;
    }

    /// Releases the blocked replies, and lets all later ones through.
    pub fn release(&self) {
        self.0.send_modify(|state| state.open = true);
    }

    pub(super) async fn pass(&self) {
        self.0.send_modify(|state| state.arrivals += 1);
        let _waiter = Waiter(self);
        self.0.subscribe().wait_for(|state| state.open).await.expect("the sender is ours");
    }
}

struct Waiter<'a>(&'a Barrier);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|state| state.departures += usize::from(!state.open));
    }
}
