//! The exact text of calls that hold a secret.
//!
//! The log has every call masked. Where masking changed one, its exact arguments are beside it,
//! encrypted. Those are what a policy judges and what runs; everything that is shown or stored is
//! made from the masked ones.

use std::fmt;
use std::sync::Arc;

use berth_api::v1::event::Kind;
use prost::bytes::Bytes;

use super::{OpenCall, checked_arguments};
use crate::State;
use crate::tools::{SessionCall, Source, Tool};
use crate::turn::Turn;

const UNOPENED: &str = "Not run: its arguments are encrypted under a key that this server lacks. \
    Make the call again.";

/// Both functions are pure. The machine itself has no cryptography.
pub trait Cipher: Send + Sync {
    fn seal(&self, text: &str) -> Bytes;
    /// `None` if it was sealed under another key.
    fn open(&self, sealed: &[u8]) -> Option<String>;
}

/// Only a driver's state has a cipher: no other runs a call.
#[derive(Clone, Default)]
pub struct Sealing(Option<Arc<dyn Cipher>>);

impl fmt::Debug for Sealing {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Sealing")
    }
}

/// It is not part of what a log folds to.
impl PartialEq for Sealing {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl State {
    /// Call it before the first event.
    pub fn with_cipher(self, cipher: Arc<dyn Cipher>) -> Self {
        Self { sealing: Sealing(Some(cipher)), ..self }
    }
}

impl OpenCall {
    pub(super) fn is_sealed(&self) -> bool {
        !self.call.sealed_arguments.is_empty()
    }

    /// The arguments as their author wrote them. `None` if they could not be opened.
    pub(super) fn written(&self) -> Option<&str> {
        if self.is_sealed() { self.opened.as_deref() } else { Some(&self.call.arguments_json) }
    }
}

/// Opens the calls that an event has added or rewritten.
pub fn apply(state: &mut State, kind: &Kind) {
    if let Kind::ModelCallFinished(_) | Kind::CellCalledTool(_) | Kind::HookAnswered(_) = kind
        && let (Some(cipher), Some(turn)) = (&state.sealing.0, &mut state.turn)
    {
        for open in turn.calls.open.iter_mut().filter(|open| open.is_sealed()) {
            open.opened = cipher.open(&open.call.sealed_arguments);
        }
    }
}

/// The arguments that the call runs with. The error is for the model, and quotes no secret.
pub fn exact_arguments(tool: &Tool, open: &OpenCall) -> Result<String, String> {
    let mut checked = tool.arguments(open.written().ok_or(UNOPENED)?);
    if checked.is_err() && open.is_sealed() {
        let masked = tool.arguments(&open.call.arguments_json);
        checked = masked.and(Err("an argument that holds a secret does not fit the tool".into()));
    }
    checked.map_err(|problem| format!("Not run: {problem}."))
}

/// For the names in a call to a session's own tool. Its prose is stored, so that is taken masked.
pub fn exact_session_call(turn: &Turn, call_id: &str) -> Option<SessionCall> {
    let open = turn.calls.get(call_id)?;
    let (tool, masked) = checked_arguments(turn, open).ok()?;
    let Source::Session(builtin) = tool.source else { return None };
    SessionCall::parse(builtin, &exact_arguments(tool, open).unwrap_or(masked)).ok()
}

/// What the client that runs this call is to be given in place of the masked arguments.
pub(super) fn for_client_tool(state: &State, open: &OpenCall, exact: &str) -> Bytes {
    match &state.sealing.0 {
        Some(cipher) if open.is_sealed() => cipher.seal(exact),
        _ => Bytes::new(),
    }
}
