//! Repository tokens that a session has of its own, in no vault.
//!
//! They are stored among the secrets that the session was given, so they go to its forks and
//! sub-agents, are deleted with it, and stay masked after they are replaced.

use berth_api::v1::SessionCreated;
use berth_machine::Time;

use crate::ids::Tenant;
use crate::store::{Label, Sealed};

/// Stands for these tokens in a list of vaults. No vault can have this id.
pub(super) const SOURCE: &str = "(session)";
const PREFIX: &str = "REPOSITORY_TOKEN_";

pub fn name(session_name: &str, repository_index: i32) -> String {
    let hash = blake3::hash(format!("{session_name}/{repository_index}").as_bytes());
    format!("{PREFIX}{}", hash.to_hex()[..16].to_uppercase())
}

pub fn is_name(name: &str) -> bool {
    name.strip_prefix(PREFIX)
        .is_some_and(|hash| hash.len() == 16 && hash.bytes().all(|it| it.is_ascii_hexdigit()))
}

pub fn label(tenant: &Tenant, name: &str, repository_host: String, now: Time) -> Label {
    Label {
        tenant: tenant.clone(),
        vault: SOURCE.into(),
        name: name.into(),
        variable: false,
        repository_host,
        hosts: Vec::new(),
        update_time: now,
    }
}

/// Where a session's secrets come from: its vaults, and then its own tokens if it has any.
pub fn sources(created: &SessionCreated) -> Vec<String> {
    let has_own = created.repositories.iter().any(|it| is_name(&it.token_secret));
    created.vault_ids.iter().cloned().chain(has_own.then(|| SOURCE.into())).collect()
}

/// The own tokens among a session's given secrets, oldest first.
pub(super) fn among(given: &[Sealed]) -> Vec<Sealed> {
    let mut own = Vec::from_iter(given.iter().filter(|it| it.label.vault == SOURCE).cloned());
    own.sort_by_key(|it| it.label.update_time);
    own
}
