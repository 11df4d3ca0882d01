//! The identifiers of sandboxes, snapshots and a sandbox's files.

use std::fmt;

/// The tenant of a request that names none.
pub const DEFAULT_TENANT: &str = "default";

/// A sandbox or a snapshot, as clients name it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub tenant: String,
    pub id: String,
}

impl Key {
    /// Another key in the same tenant.
    pub fn sibling(&self, id: impl Into<String>) -> Self {
        Self { tenant: self.tenant.clone(), id: id.into() }
    }
}

/// Identifies a sandbox's files, and whichever container uses them. An id is never reused.
///
/// The backend knows a sandbox only by this id, because a warm container is created before its
/// sandbox has a name.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FilesId(uuid::Uuid);

impl FilesId {
    pub fn generate() -> Self {
        Self(uuid::Uuid::now_v7())
    }

    pub fn parse(text: &str) -> Option<Self> {
        text.parse().ok().map(Self)
    }
}

impl fmt::Display for FilesId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.simple().fmt(f)
    }
}

impl fmt::Debug for FilesId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
