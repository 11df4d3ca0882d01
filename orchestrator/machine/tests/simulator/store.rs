//! An in-memory model of the session's log, inbox and lease.
//!
//! The server's store applies the rules for claiming, fencing and releasing a lease inside SQL
//! statements, so they are restated here and not shared. The store's own tests check the SQL.

use berth_api::v1::{Event, Session, SessionState};
use berth_machine::driver::Batch;
use berth_machine::{Command, StoredCommand};
use prost::Message;

/// Small, so that a driver often has to read again.
const COMMANDS_PER_READ: usize = 3;

pub struct Store {
    pub log: Vec<Event>,
    pub summary: Session,
    pub inbox: Vec<Entry>,
    inbox_done: usize,
    is_busy: bool,
    epoch: i64,
    lease: LeaseState,
}

/// A command in the inbox.
#[derive(Clone)]
pub struct Entry {
    pub request_id: String,
    pub command: Command,
    /// Whether admitting the command makes the driver panic.
    pub is_poisoned: bool,
}

#[derive(PartialEq)]
enum LeaseState {
    Free,
    Held,
    /// Any replica may claim the session. Until one does, the owner can still commit.
    Expired,
}

pub struct Lease {
    pub epoch: i64,
    /// The position of the last command taken. Positions count from 1.
    pub inbox_done: usize,
}

pub struct Committed {
    pub is_released: bool,
    pub has_commands: bool,
}

impl Store {
    pub fn new(log: Vec<Event>, summary: Session) -> Self {
        Self {
            log,
            summary,
            inbox: Vec::new(),
            inbox_done: 0,
            is_busy: false,
            epoch: 0,
            lease: LeaseState::Free,
        }
    }

    /// Returns the new entry. There is none if the request id is known or the command is refused.
    pub fn enqueue(&mut self, request_id: &str, command: Command) -> Option<&mut Entry> {
        let is_repeat = self.inbox.iter().any(|entry| entry.request_id == request_id);
        if is_repeat || (matches!(command, Command::Send(_)) && self.is_closing()) {
            return None;
        }
        let stored = through_bytes(&StoredCommand { command: Some(command) });
        let command = stored.command.expect("every command has a tag");
        self.inbox.push(Entry { request_id: request_id.into(), command, is_poisoned: false });
        self.inbox.last_mut()
    }

    /// The next few commands that the lease's owner has not taken, with their positions.
    pub fn unread(&self, lease: &Lease) -> impl Iterator<Item = (i64, &Entry)> {
        (1..).zip(&self.inbox).skip(lease.inbox_done).take(COMMANDS_PER_READ)
    }

    pub fn entry(&self, position: i64) -> &Entry {
        &self.inbox[position as usize - 1]
    }

    pub fn has_work(&self) -> bool {
        self.is_busy || self.has_commands()
    }

    pub fn claim(&mut self) -> Option<Lease> {
        if !self.has_work() || self.lease == LeaseState::Held {
            return None;
        }
        self.epoch += 1;
        self.lease = LeaseState::Held;
        Some(Lease { epoch: self.epoch, inbox_done: self.inbox_done })
    }

    pub fn is_held_by(&self, lease: &Lease) -> bool {
        lease.epoch == self.epoch && self.lease != LeaseState::Free
    }

    pub fn expire(&mut self, lease: &Lease) {
        if self.is_held_by(lease) {
            self.lease = LeaseState::Expired;
        }
    }

    /// The caller checks the fence, with [`Self::is_held_by`].
    pub fn commit(&mut self, lease: &mut Lease, batch: &Batch) -> Committed {
        if let Some(taken) = batch.taken.last() {
            lease.inbox_done = taken.position as usize;
        }
        self.log.extend(batch.events.iter().map(through_bytes));
        self.summary = batch.summary.clone();
        self.is_busy = batch.is_busy;
        self.inbox_done = lease.inbox_done;
        let is_released = batch.hands_over || !self.has_work();
        if is_released {
            self.lease = LeaseState::Free;
        }
        Committed { is_released, has_commands: self.has_commands() }
    }

    fn has_commands(&self) -> bool {
        self.inbox.len() > self.inbox_done
    }

    fn is_closing(&self) -> bool {
        let closes =
            |entry: &Entry| matches!(entry.command, Command::Archive(_) | Command::Expire(_));
        matches!(self.summary.state(), SessionState::Archived | SessionState::Expired)
            || self.inbox[self.inbox_done..].iter().any(closes)
    }
}

fn through_bytes<M: Message + Default>(message: &M) -> M {
    M::decode(message.encode_to_vec().as_slice()).expect("what was encoded decodes")
}
