//! Tells one caller about an execution: its output as it comes, and then its outcome, or
//! the tool call that it is waiting for.
//!
//! A follower that keeps reading sees every byte, because the program is held back for it. One that
//! stops reading is left behind, and sees its offsets jump.

use std::cell::Cell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use berth_wire::Sender;
use berth_wire::message::{Event, Fault, Offsets, Outcome, Update};

use super::{Done, Execution, State, output};

/// Leaves room in the kept output for what is in the pipe when the program ends.
const MAX_LAG: u64 = output::TAIL as u64 / 4;
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Follower {
    offsets: [Cell<u64>; 2],
    left_behind: Cell<bool>,
}

/// Releases a program that was waiting for a follower that has gone.
struct WakeOnDrop<'a>(&'a Execution);

impl Drop for WakeOnDrop<'_> {
    fn drop(&mut self) {
        self.0.changed.notify_waiters();
    }
}

impl Execution {
    pub async fn report(&self, follow: Option<Offsets>, to: &Sender) -> Result<(), Fault> {
        if let Some(offsets) = follow {
            self.follow(offsets, to).await?;
            let open = self.state.borrow().requests.open.clone();
            if let Some(request) = open {
                return Ok(to.send(&Update { event: Some(Event::Asked(request)) }).await?);
            }
        }
        let events = self.wait_for(|state| {
            let events = |Done { outcome, displays }: &Done| {
                let [stdout, stderr] = state.outputs.each_ref().map(output::Output::excerpt);
                let ended = Event::Ended(Box::new(Outcome { stdout, stderr, ..outcome.clone() }));
                displays.iter().cloned().map(Event::Display).chain([ended]).collect::<Vec<_>>()
            };
            Some(state.ending.as_ref()?.as_ref().map(events).map_err(Fault::clone))
        });
        for event in events.await? {
            to.send(&Update { event: Some(event) }).await?;
        }
        Ok(())
    }

    async fn follow(&self, from: Offsets, to: &Sender) -> Result<(), Fault> {
        let offsets = [from.stdout, from.stderr].map(Cell::new);
        let follower = Rc::new(Follower { offsets, left_behind: Cell::new(false) });
        let _wake = WakeOnDrop(self);
        self.update(|state| {
            state.followers.retain(|other| other.strong_count() > 0);
            state.followers.push(Rc::downgrade(&follower));
        });
        loop {
            let next = self.wait_for(|state| {
                let chunks = [0, 1].map(|i| state.outputs[i].chunk_from(follower.offsets[i].get()));
                (state.ending.is_some()
                    || state.requests.open.is_some()
                    || chunks.iter().any(Option::is_some))
                .then_some(chunks)
            });
            let chunks = next.await;
            if chunks.iter().all(Option::is_none) {
                return Ok(());
            }
            for (index, chunk) in chunks.into_iter().enumerate() {
                let Some(chunk) = chunk else { continue };
                let end = chunk.offset + chunk.data.len() as u64;
                let event = [Event::Stdout, Event::Stderr][index](chunk);
                to.send(&Update { event: Some(event) }).await?;
                follower.left_behind.set(false);
                self.update(|_| follower.offsets[index].set(end));
            }
        }
    }

    /// Waits until more of a stream can be kept without a follower missing any.
    pub(super) async fn room_for_output(&self, index: usize) {
        let lagging = |state: &State| -> Vec<Rc<Follower>> {
            let length = state.outputs[index].length();
            let followers = state.followers.iter().filter_map(Weak::upgrade);
            followers
                .filter(|follower| !follower.left_behind.get())
                .filter(|follower| length.saturating_sub(follower.offsets[index].get()) > MAX_LAG)
                .collect()
        };
        let caught_up = self.wait_for(|state| lagging(state).is_empty().then_some(()));
        if tokio::time::timeout(PATIENCE, caught_up).await.is_err() {
            for follower in lagging(&self.state.borrow()) {
                follower.left_behind.set(true);
            }
        }
    }
}
