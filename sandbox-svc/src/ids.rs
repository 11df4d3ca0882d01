//! The names by which the service knows things.

use std::fmt;

/// A sandbox or a snapshot, as clients name it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub tenant: String,
    pub id: String,
}

impl Key {
    /// Another name in the same tenant.
    pub fn sibling(&self, id: impl Into<String>) -> Self {
        Self { tenant: self.tenant.clone(), id: id.into() }
    }
}

/// A pair of volumes, and whichever container has them mounted.
///
/// The engine knows a sandbox only by this, since a warm container is made before its sandbox has
/// a name and labels cannot be changed later. It is never used twice.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FilesId(uuid::Uuid);

impl FilesId {
    pub fn mint() -> Self {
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
