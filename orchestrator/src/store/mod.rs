//! Everything that must survive a crash, in SQLite or PostgreSQL.
//!
//! [`Store`] hands out small handles, such as [`Log`], [`Inbox`] and [`Vaults`]. Each covers one
//! subject and is cheap to clone. Both databases run the same SQL, except where [`Database`] and
//! the memory search say otherwise.
//!
//! A write that returns `Ok` is durable. Any replica may add to a session's inbox, but only the
//! replica with the session's lease appends to its log. The rows that are derived from events
//! (turns, checkpoints, usage, pending removals, webhooks' deliveries) are written in the same
//! transaction as those events.

mod api_keys;
mod attempts;
mod blobs;
mod bus;
pub mod candidates;
mod checkpoints;
mod cleanup;
mod creation_cursor;
mod credentials;
mod database;
mod definitions;
mod files;
mod grants;
mod handles;
mod inbox;
mod leases;
mod log;
mod maintenance;
mod masking_keys;
pub mod memories;
pub mod memory_stores;
mod network_requests;
mod remotes;
pub mod schedules;
mod sessions;
mod skills;
mod sweeps;
mod tenants;
mod turns;
mod usage;
mod vaults;
pub mod webhooks;

#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::api_keys::{ApiKey, ApiKeys, KeyCreation, NewKey, Revocation, Role};
pub use self::attempts::{Attempt, Attempts};
pub use self::blobs::Blobs;
pub use self::bus::{Bus, Subscription, Update};
pub use self::candidates::SkillCandidates;
pub use self::checkpoints::{Checkpoints, Retention};
pub use self::cleanup::{Cleanup, Removal, RemovalTarget};
pub use self::creation_cursor::CreationCursor;
pub use self::credentials::{Contents, CredentialCreation, CredentialUpdate, Credentials};
pub use self::database::{Database, backup};
pub use self::definitions::{
    Definition, DefinitionFilter, Definitions, Position, Save, default_agent,
};
pub use self::files::{Files, StoredFile};
pub use self::grants::{GrantKey, Grants, RefreshLock, SealedTokens, StoredGrant};
pub use self::handles::Store;
pub use self::inbox::{Inbox, Receipt, Ticket};
pub use self::leases::{Lease, Leases};
pub use self::log::{Commit, EventFilter, Log};
pub use self::maintenance::Maintenance;
pub use self::masking_keys::{MaskingKeys, StoredMaskingKey};
pub use self::memories::Memories;
pub use self::memory_stores::MemoryStores;
pub use self::network_requests::{MAX_NETWORK_REQUESTS, NetworkRequests, RequestRecord};
pub use self::remotes::Remotes;
pub use self::schedules::Schedules;
pub use self::sessions::{SessionFilter, Sessions, StoredSession};
pub use self::skills::{NewSkill, SkillContents, Skills};
pub use self::sweeps::{Sweep, Sweeps};
pub use self::tenants::{Quota, Tenants};
pub use self::turns::Turns;
pub use self::usage::{Dimension, ModelUsage, UsageQuery};
pub use self::vaults::{Label, Sealed, VaultOrder, Vaults};
pub use self::webhooks::Webhooks;

/// The newest format of events and commands that this build understands. Raise it when an older
/// replica would misread what this one writes. Every write to a session raises the session's
/// `min_reader` to it, and a replica never runs a session whose `min_reader` is above its own.
const READER: i64 = 6;
/// The `min_reader` of a deleted session whose rows are still being removed.
const DELETED: i64 = i64::MAX;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The write may or may not have happened. Trying again is safe.
    #[error("the database failed: {0}")]
    Database(#[from] Arc<sqlx::Error>),
    #[error("the database holds a record that cannot be read: {0}")]
    Corrupt(#[from] prost::DecodeError),
    #[error("another replica has taken the session, or it was deleted")]
    Fenced,
    #[error("the session does not exist")]
    NoSession,
    #[error(
        "a newer version of Berth wrote this session; call a newer replica, or upgrade this one"
    )]
    TooNew,
    #[error("the session is closed")]
    Closed,
    #[error("the session is being closed")]
    Closing,
    #[error("the session already has {0} requests pending; wait for them or withdraw some")]
    InboxFull(i64),
    #[error("the tenant has reached its quota of {limit} {what}")]
    Quota { limit: i64, what: &'static str },
    #[error("it is archived, so it cannot be changed")]
    DefinitionArchived,
    #[error("is the skill's only version; delete the skill instead")]
    OnlySkillVersion,
    #[error("names the skill {new:?}, and every version must keep the name {kept:?}")]
    SkillRenamed { new: String, kept: String },
    #[error("the vault {0:?} is archived")]
    VaultArchived(String),
    #[error("the latest version is {0}")]
    VersionConflict(i32),
    #[error(
        "the files of that turn are no longer kept (--checkpoints-kept); choose a later turn, or rewind the conversation alone"
    )]
    CheckpointGone,
    #[error("the file has been deleted")]
    FileGone,
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(Arc::new(error))
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// Fails unless this build may read a session with this `min_reader`.
fn check_reader(min_reader: i64) -> Result<()> {
    match min_reader {
        ..=READER => Ok(()),
        DELETED => Err(Error::NoSession),
        _ => Err(Error::TooNew),
    }
}

/// For a column in which 0 means never.
fn nonzero(micros: i64) -> Option<berth_machine::Time> {
    (micros != 0).then_some(berth_machine::Time(micros))
}

fn decode<M: prost::Message + Default>(bytes: Vec<u8>) -> Result<M> {
    Ok(M::decode(bytes::Bytes::from(bytes))?)
}
