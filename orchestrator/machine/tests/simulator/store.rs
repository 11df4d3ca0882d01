//! The session's log, inbox and lease, as `orchestrator/src/store` keeps them.

use berth_api::v1::{Event, Session, SessionState};
use berth_machine::{Command, StoredCommand};
use prost::Message;

pub struct Store {
    pub log: Vec<Event>,
    pub summary: Session,
    /// Each command with its request id.
    pub inbox: Vec<(String, Command)>,
    inbox_done: usize,
    is_busy: bool,
    epoch: i64,
    tenure: Tenure,
}

#[derive(PartialEq)]
enum Tenure {
    Free,
    Held,
    /// Anyone may claim the session. Until then its holder can still commit.
    Lapsed,
}

pub struct Lease {
    pub epoch: i64,
    pub inbox_done: usize,
}

pub struct Commit {
    pub events: Vec<Event>,
    pub summary: Session,
    pub is_busy: bool,
    pub hands_over: bool,
}

impl Store {
    pub fn new(log: Vec<Event>, summary: Session) -> Self {
        let (inbox, tenure) = (Vec::new(), Tenure::Free);
        Self { log, summary, inbox, inbox_done: 0, is_busy: false, epoch: 0, tenure }
    }

    /// Whether the command is acknowledged. A request id that is there already adds nothing.
    pub fn enqueue(&mut self, request_id: &str, command: Command) -> bool {
        if self.inbox.iter().any(|(known, _)| known == request_id) {
            return true;
        }
        if matches!(command, Command::Send(_)) && self.is_closing() {
            return false;
        }
        let stored = through_bytes(&StoredCommand { command: Some(command) });
        self.inbox.push((request_id.into(), stored.command.expect("every command has a tag")));
        true
    }

    pub fn has_work(&self) -> bool {
        self.is_busy || self.inbox.len() > self.inbox_done
    }

    pub fn claim(&mut self) -> Option<Lease> {
        (self.has_work() && self.tenure != Tenure::Held).then(|| {
            (self.epoch, self.tenure) = (self.epoch + 1, Tenure::Held);
            Lease { epoch: self.epoch, inbox_done: self.inbox_done }
        })
    }

    pub fn is_held_by(&self, lease: &Lease) -> bool {
        lease.epoch == self.epoch && self.tenure != Tenure::Free
    }

    pub fn lapse(&mut self, lease: &Lease) {
        if self.is_held_by(lease) {
            self.tenure = Tenure::Lapsed;
        }
    }

    /// Returns whether the lease was given up. The fence is [`Self::is_held_by`].
    pub fn commit(&mut self, lease: &Lease, commit: Commit) -> bool {
        self.log.extend(commit.events.iter().map(through_bytes));
        (self.summary, self.is_busy) = (commit.summary, commit.is_busy);
        self.inbox_done = lease.inbox_done;
        let is_released = commit.hands_over || !self.has_work();
        if is_released {
            self.tenure = Tenure::Free;
        }
        is_released
    }

    fn is_closing(&self) -> bool {
        let closes =
            |command: &Command| matches!(command, Command::Archive(_) | Command::Expire(_));
        matches!(self.summary.state(), SessionState::Archived | SessionState::Expired)
            || self.inbox[self.inbox_done..].iter().any(|(_, command)| closes(command))
    }
}

fn through_bytes<M: Message + Default>(message: &M) -> M {
    M::decode(message.encode_to_vec().as_slice()).expect("what was encoded decodes")
}
