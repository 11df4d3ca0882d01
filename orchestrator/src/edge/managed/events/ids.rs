//! The ids of events. Each is a prefix for the session, then the id of a call or a message, or the
//! sequence of an entry in the log.

use crate::edge::managed::{ApiError, Result};

#[derive(Clone)]
pub struct Ids {
    /// Makes ids unique across sessions, as clients may assume that they are.
    session: String,
    /// For a sub-agent, what the topmost session puts before the ids of its calls. A call then has the
    /// same id in both.
    thread: String,
}

impl Ids {
    pub fn of_session(session_id: &str) -> Self {
        Self {
            session: blake3::hash(session_id.as_bytes()).to_hex()[..16].into(),
            thread: String::new(),
        }
    }

    /// Moves down to the sub-agent with this number.
    pub fn enter(&mut self, thread: i32) {
        self.thread += &format!("t{thread}-");
    }

    pub fn event(&self, name: impl std::fmt::Display) -> String {
        format!("sevt_{}_{}{name}", self.session, self.thread)
    }

    /// One of the events that an entry of the log gives.
    pub fn part(&self, sequence: i64, part: &str) -> String {
        self.event(format!("{sequence}_{part}"))
    }

    pub fn message(&self, request_id: &str) -> String {
        self.event(format!("message_{request_id}"))
    }

    pub fn outcome(&self, request_id: &str) -> String {
        format!("outc_{}_{request_id}", self.session)
    }

    pub fn interrupt(&self, turn: i32) -> String {
        self.event(format!("interrupt_{turn}"))
    }

    pub fn confirmation(&self, call_id: &str) -> String {
        self.event(format!("{call_id}_confirmation"))
    }

    pub fn result(&self, call_id: &str) -> String {
        self.event(format!("{call_id}_result"))
    }

    /// The call that a tool use event is about.
    pub fn call_of(&self, field: &str, event_id: &str) -> Result<String> {
        let unknown =
            || ApiError::invalid(field, format!("{event_id:?} is not an event of this session"));
        event_id.strip_prefix(&self.event("")).map(Into::into).ok_or_else(unknown)
    }
}
