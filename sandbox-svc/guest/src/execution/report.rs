//! Reports an execution to one caller: its output as it arrives, and then its result or the tool
//! call that it is waiting for.
//!
//! A *follower* is a call that streams the output. The program is blocked while a follower lags, so
//! that the follower sees every byte. The *owner* is the latest call that sent the program itself,
//! and it is waited for without limit. Any other follower that stops reading is left behind after a
//! timeout, and sees its offsets jump.

use std::cell::Cell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use berth_wire::Sender;
use berth_wire::message::{Event, ExecutionResult, Fault, Offsets, Update};

use super::{Done, Execution, State, output};

/// How far a follower may lag. The rest of the buffer is for what is still in the pipe when the
/// program ends.
const MAX_LAG: u64 = output::TAIL as u64 / 4;
const FOLLOWER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Follower {
    offsets: [Cell<u64>; 2],
    is_owner: Cell<bool>,
    left_behind: Cell<bool>,
}

/// Unblocks a program that was waiting for a follower, when that follower disconnects.
struct WakeOnDrop<'a>(&'a Execution);

impl Drop for WakeOnDrop<'_> {
    fn drop(&mut self) {
        self.0.changed.notify_waiters();
    }
}

impl Execution {
    pub async fn report(
        &self,
        follow: Option<Offsets>,
        peek: bool,
        is_owner: bool,
        to: &Sender,
    ) -> Result<(), Fault> {
        if is_owner {
            // The previous owner may be frozen, and must not block the one that replaces it.
            self.update(|state| state.followers().for_each(|other| other.is_owner.set(false)));
        }
        if let Some(offsets) = follow {
            self.follow(offsets, peek, is_owner, to).await?;
            let open = self.state.borrow().requests.open.clone();
            if let Some(request) = open {
                return Ok(to.send(&Update { event: Some(Event::Asked(request)) }).await?);
            }
            if peek && self.state.borrow().work_result.is_none() {
                return Ok(to.send(&Update { event: Some(Event::Running(())) }).await?);
            }
        }
        let events = self.wait_for(|state| {
            let events = |Done { result, displays }: &Done| {
                let [stdout, stderr] = state.outputs.each_ref().map(output::Output::excerpt);
                let ended =
                    Event::Ended(Box::new(ExecutionResult { stdout, stderr, ..result.clone() }));
                displays.iter().cloned().map(Event::Display).chain([ended]).collect::<Vec<_>>()
            };
            Some(state.work_result.as_ref()?.as_ref().map(events).map_err(Fault::clone))
        });
        for event in events.await? {
            to.send(&Update { event: Some(event) }).await?;
        }
        Ok(())
    }

    async fn follow(
        &self,
        from: Offsets,
        peek: bool,
        is_owner: bool,
        to: &Sender,
    ) -> Result<(), Fault> {
        let offsets = [from.stdout, from.stderr].map(Cell::new);
        let follower = Rc::new(Follower {
            offsets,
            is_owner: Cell::new(is_owner),
            left_behind: Cell::new(false),
        });
        let _wake = WakeOnDrop(self);
        self.update(|state| {
            state.followers.retain(|other| other.strong_count() > 0);
            state.followers.push(Rc::downgrade(&follower));
        });
        // A peek stops here, or a program that prints endlessly would keep it going.
        let lengths = self.state.borrow().outputs.each_ref().map(output::Output::length);
        loop {
            let has_caught_up = [0, 1].iter().all(|&i| follower.offsets[i].get() >= lengths[i]);
            if peek && has_caught_up && self.state.borrow().work_result.is_none() {
                return Ok(());
            }
            let next = self.wait_for(|state| {
                let chunks = [0, 1].map(|i| state.outputs[i].chunk_from(follower.offsets[i].get()));
                (state.work_result.is_some()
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
    pub(super) async fn wait_for_followers(&self, index: usize) {
        loop {
            if self.state.borrow().owner_lag(index) > MAX_LAG {
                let _stall = self.begin_stall();
                self.wait_for(|state| (state.owner_lag(index) <= MAX_LAG).then_some(())).await;
            }
            let caught_up =
                self.wait_for(|state| state.lagging(index).next().is_none().then_some(()));
            if tokio::time::timeout(FOLLOWER_TIMEOUT, caught_up).await.is_ok() {
                return;
            }
            for follower in self.state.borrow().lagging(index) {
                follower.left_behind.set(!follower.is_owner.get());
            }
        }
    }

    /// Waits until the owner has been sent all the output so far, or the execution is stopped.
    pub(super) async fn owner_caught_up(&self) {
        let _stall = self.begin_stall();
        let caught_up = |state: &State| state.owner_lag(0) + state.owner_lag(1) == 0;
        self.wait_for(|state| (caught_up(state) || state.stop.is_some()).then_some(())).await;
    }
}

impl State {
    fn followers(&self) -> impl Iterator<Item = Rc<Follower>> {
        self.followers.iter().filter_map(Weak::upgrade)
    }

    fn lag(&self, follower: &Follower, index: usize) -> u64 {
        self.outputs[index].length().saturating_sub(follower.offsets[index].get())
    }

    fn owner_lag(&self, index: usize) -> u64 {
        let owner = self.followers().find(|follower| follower.is_owner.get());
        owner.map_or(0, |owner| self.lag(&owner, index))
    }

    /// The followers that the program must wait for.
    fn lagging(&self, index: usize) -> impl Iterator<Item = Rc<Follower>> {
        self.followers().filter(move |follower| {
            !follower.left_behind.get() && self.lag(follower, index) > MAX_LAG
        })
    }
}
