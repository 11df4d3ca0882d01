//! Reads a session's repositories as both the orchestrator and its clients must.

use berth_api::v1::{Repository, SessionCreated};

/// The repositories that the workspace starts from.
pub fn cloned(session: &SessionCreated) -> &[Repository] {
    match &session.repositories[..] {
        [] => session.repository.as_slice(),
        all => all,
    }
}

/// The repositories that the session's own sandbox may use a token for. A session from before
/// pushes were possible has only `repository`, and was promised that its agent cannot push.
pub fn reachable(session: &SessionCreated) -> &[Repository] {
    &session.repositories
}

/// The name and address in `Name <address>`.
pub fn author(text: &str) -> Option<(&str, &str)> {
    let (name, address) = text.trim().strip_suffix('>')?.split_once('<')?;
    let is_part = |part: &str| !part.trim().is_empty() && !part.contains(['<', '>']);
    (is_part(name) && is_part(address)).then(|| (name.trim(), address.trim()))
}
