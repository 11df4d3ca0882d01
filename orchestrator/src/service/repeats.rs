//! Tells a repeat of a request from another request under the same id.
//!
//! A fingerprint has a hash of each part of the request as its client sent it, so masking, hooks and
//! the server's defaults play no part. A repeat may leave parts out, but those that it has must match.
//!
//! Beside the masked text, a plain hash would let a reader of the database test guesses at a secret.
//! So the fingerprint is stored encrypted, under the same key as the exact text of masked calls.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_api::v1::event::Kind;
use berth_api::v1::{Event, Memory};
use berth_machine::{Cipher, Command};
use berth_shared::status::with_reason;
use prost::Message;
use tonic::{Code, Status};

use super::{Api, Result};
use crate::ids::SessionKey;
use crate::secrets::Keyring;
use crate::store::Ticket;

#[derive(Clone, Default)]
pub struct Fingerprint(Vec<(&'static str, blake3::Hash)>);

impl Fingerprint {
    /// The names of parts are stored, so they never change.
    pub fn with(mut self, part: &'static str, value: impl AsRef<[u8]>) -> Self {
        self.0.push((part, blake3::hash(value.as_ref())));
        self
    }

    /// An empty value is one that the client left out.
    pub fn with_optional(self, part: &'static str, value: impl AsRef<[u8]>) -> Self {
        if value.as_ref().is_empty() { self } else { self.with(part, value) }
    }

    /// For a command that holds just what its client sent.
    pub fn of(command: &Command) -> Self {
        let none = Self::default();
        match command {
            Command::Interrupt(it) if it.turn > 0 => none.with("turn", it.turn.to_string()),
            Command::Interrupt(_) => none.with("running turn", ""),
            Command::SubmitResult(it) => none.with("result", it.encode_to_vec()),
            Command::ResolveApproval(it) => none.with("decision", it.encode_to_vec()),
            Command::Compact(it) => none.with("set of instructions", &it.instructions),
            Command::ChangeGoal(it) => none.with("goal", it.encode_to_vec()),
            _ => none,
        }
    }

    /// As the inbox stores it.
    pub fn seal(&self, keyring: &Keyring, ticket: &Ticket) -> String {
        if self.0.is_empty() {
            return String::new();
        }
        let lines = Vec::from_iter(self.lines(ticket).map(|(_, line)| line)).join("\n");
        BASE64_STANDARD.encode(keyring.masking().seal(&lines))
    }

    /// Passes if the first request left no fingerprint, or one whose vault key has been lost.
    pub fn check(&self, keyring: &Keyring, ticket: &Ticket, stored: &str) -> Result<()> {
        let Some(first) = open(keyring, stored) else { return Ok(()) };
        match self.lines(ticket).find(|(_, line)| first.lines().all(|first| first != line)) {
            Some((part, _)) => Err(reused(part)),
            None => Ok(()),
        }
    }

    /// Salted, so that equal requests do not look alike.
    fn lines(&self, ticket: &Ticket) -> impl Iterator<Item = (&'static str, String)> {
        self.0.iter().map(|(part, hash)| {
            let salted = format!("{}/{}/{part}/{hash}", ticket.session.id, ticket.request_id);
            (*part, blake3::hash(salted.as_bytes()).to_hex()[..32].to_owned())
        })
    }
}

fn open(keyring: &Keyring, stored: &str) -> Option<String> {
    keyring.masking().open(&BASE64_STANDARD.decode(stored).ok()?)
}

/// `fork` is what an earlier `ForkSession` with this request id made.
pub async fn check_fork(
    api: &Api,
    fork: &SessionKey,
    source: &SessionKey,
    turn: Option<i32>,
) -> Result<()> {
    let mut last = None;
    let find = |event: &Event| {
        if let Some(Kind::SessionForked(forked)) = &event.kind {
            last = Some(forked.clone());
        }
    };
    api.store().replay(&fork.id, 0, find).await?;
    match last {
        Some(first) if first.source_session_id != *source.name => Err(reused("session_id")),
        Some(first) if turn.is_some_and(|turn| turn != first.turn) => Err(reused("turn")),
        Some(_) => Ok(()),
        None => Err(reused("kind of call")),
    }
}

/// Once a memory has been corrected, its first text is gone and cannot be compared.
pub fn check_memory(stored: &Memory, text: &str) -> Result<()> {
    if stored.update_time == stored.create_time && stored.text != text {
        return Err(reused("text"));
    }
    Ok(())
}

fn reused(part: &str) -> Status {
    let message = format!(
        "request_id: it was first sent with another {part}, so nothing was done; use a new id for a new request"
    );
    with_reason(Code::AlreadyExists, "REQUEST_ID_REUSED", message)
}
