//! Request ids, and telling a retry of a request from a different request with the same id.
//!
//! A fingerprint has a hash of each part of the request as its client sent it, so masking, hooks and
//! the server's defaults do not affect it. A retry may leave parts out, but those that it has must
//! match.
//!
//! Next to the masked text, a plain hash would let a reader of the database test guesses at a secret.
//! So the fingerprint is stored encrypted, under the same key as the exact text of masked calls.

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_machine::{Cipher, Command};
use berth_shared::id::ClientId;
use prost::Message;

use super::checks::{self, Checked};
use super::{Error, Result};
use crate::ids;
use crate::secrets::Keyring;
use crate::store::Ticket;

/// A request's optional `request_id`.
pub struct RequestId(Option<ClientId>);

impl RequestId {
    pub fn parse(request_id: &str) -> Checked<Self> {
        checks::optional_id("request_id", request_id).map(Self)
    }

    /// The id, if the client gave one. Only such a request can be a retry.
    pub fn given(&self) -> Option<&str> {
        self.0.as_deref()
    }

    /// The client's id, or else a new one.
    pub fn or_new(&self) -> String {
        self.given().map_or_else(ids::generate, Into::into)
    }

    /// The same with a prefix, so that it cannot collide with the id of another kind of request.
    pub fn scoped(&self, kind: &str) -> String {
        format!("{kind}/{}", self.or_new())
    }
}

#[derive(Clone, Default)]
pub struct Fingerprint(Vec<(&'static str, blake3::Hash)>);

impl Fingerprint {
    /// The name of a part goes into the stored hash, so it must never change.
    pub fn with(mut self, part: &'static str, value: impl AsRef<[u8]>) -> Self {
        self.0.push((part, blake3::hash(value.as_ref())));
        self
    }

    /// An empty value is one that the client left out.
    pub fn with_optional(self, part: &'static str, value: impl AsRef<[u8]>) -> Self {
        if value.as_ref().is_empty() { self } else { self.with(part, value) }
    }

    /// For a command that holds only what its client sent.
    pub fn of(command: &Command) -> Self {
        let none = Self::default();
        match command {
            Command::Interrupt(it) if it.turn > 0 => none.with("turn", it.turn.to_string()),
            Command::Interrupt(_) => none.with("running turn", ""),
            Command::SubmitResult(it) => none.with("result", it.encode_to_vec()),
            Command::ResolveApproval(it) => none.with("decision", it.encode_to_vec()),
            Command::AnswerInput(it) => none.with("answer", it.encode_to_vec()),
            Command::Compact(it) => none.with("set of instructions", &it.instructions),
            Command::ChangeGoal(it) => none.with("goal", it.encode_to_vec()),
            _ => none,
        }
    }

    /// The encrypted form that the inbox stores.
    pub fn seal(&self, keyring: &Keyring, ticket: &Ticket) -> String {
        if self.0.is_empty() {
            return String::new();
        }
        let lines = Vec::from_iter(self.lines(ticket).map(|(_, line)| line)).join("\n");
        BASE64_STANDARD.encode(keyring.masking().seal(&lines))
    }

    /// Fails if a part differs from the first request's. Passes if that request left no fingerprint,
    /// or one whose key has been lost.
    pub fn check(&self, keyring: &Keyring, ticket: &Ticket, stored: &str) -> Result<()> {
        let Some(first) = open(keyring, stored) else { return Ok(()) };
        match self.lines(ticket).find(|(_, line)| first.lines().all(|first| first != line)) {
            Some((part, _)) => Err(Error::RequestIdReused { part }),
            None => Ok(()),
        }
    }

    /// One hash for each part, salted so that equal requests have different hashes.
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
