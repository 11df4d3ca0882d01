//! The exact text of calls that hold a secret.
//!
//! The log has every call masked. Where masking changed one, its exact arguments are stored beside
//! it, encrypted ("sealed"). The gate judges those, and they are what runs. Everything that is shown
//! or stored is made from the masked ones.

use std::fmt;
use std::sync::Arc;

use prost::bytes::Bytes;

use super::OpenCall;
use crate::core::State;

/// Both functions are pure. The machine itself has no cryptography.
pub trait Cipher: Send + Sync {
    fn seal(&self, text: &str) -> Bytes;
    /// `None` if it was sealed under another key.
    fn open(&self, sealed: &[u8]) -> Option<String>;
}

/// Only a driver's state has a cipher, since no other runs a call.
#[derive(Clone, Default)]
pub struct Sealing(Option<Arc<dyn Cipher>>);

impl fmt::Debug for Sealing {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Sealing")
    }
}

/// The cipher is not part of what a log means.
impl PartialEq for Sealing {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl State {
    /// Call this before the first event.
    pub fn with_cipher(mut self, cipher: Arc<dyn Cipher>) -> Self {
        self.sealing = Sealing(Some(cipher));
        self
    }

    /// Empty if the state has no cipher.
    pub(crate) fn seal(&self, text: &str) -> Bytes {
        self.sealing.0.as_ref().map(|cipher| cipher.seal(text)).unwrap_or_default()
    }

    /// Replaces the arguments of a call that has not started.
    pub(crate) fn replace_arguments(&mut self, call_id: &str, masked: String, sealed: Bytes) {
        let Some(turn) = &mut self.turn else { return };
        turn.calls.change(call_id, |open| {
            open.call.arguments_json = masked;
            open.call.sealed_arguments = sealed;
        });
        open_calls(self);
    }

    pub(crate) fn unseal(&self, sealed: &[u8]) -> Option<String> {
        self.sealing.0.as_ref()?.open(sealed)
    }
}

impl OpenCall {
    pub(super) fn is_sealed(&self) -> bool {
        !self.call.sealed_arguments.is_empty()
    }

    /// The arguments as their author wrote them. `None` if they could not be decrypted.
    pub fn written(&self) -> Option<&str> {
        if self.is_sealed() { self.opened.as_deref() } else { Some(&self.call.arguments_json) }
    }
}

/// Decrypts the arguments of the open calls, after an event has added or rewritten some.
pub(in crate::core) fn open_calls(state: &mut State) {
    if let (Some(cipher), Some(turn)) = (&state.sealing.0, &mut state.turn) {
        for open in turn.calls.open.iter_mut().filter(|open| open.is_sealed()) {
            open.opened = cipher.open(&open.call.sealed_arguments);
        }
    }
}
