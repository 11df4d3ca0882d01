//! Whose memories a session reads and writes.

use crate::core::State;

const PRIVATE: &str = "berth-session:";

/// A store and an identity, within a tenant.
#[derive(Clone, Debug, PartialEq)]
pub struct Scope {
    pub store_id: String,
    pub identity: String,
}

impl Scope {
    /// `None` if the agent has no memory.
    pub(super) fn of(state: &State) -> Option<Self> {
        let settings = state.agent.memory.as_ref()?;
        let store_id = if settings.store_id.is_empty() { "default" } else { &settings.store_id };
        let identity = match identity(state) {
            _ if settings.shared => String::new(),
            "" => private_identity(&state.id),
            identity => identity.into(),
        };
        Some(Self { store_id: store_id.into(), identity })
    }
}

/// Whom the session works for. Empty if it does not say.
pub(super) fn identity(state: &State) -> &str {
    let created = &state.created;
    if created.user_id.is_empty() { &created.correlation_id } else { &created.user_id }
}

/// Sessions with no user may belong to different people, so each has an identity of its own.
pub fn private_identity(session_id: &str) -> String {
    format!("{PRIVATE}{session_id}")
}

/// The id of the session that an identity is private to, if it is private.
pub fn private_to(identity: &str) -> Option<&str> {
    identity.strip_prefix(PRIVATE)
}
