//! Typed ids, so that one kind cannot be passed for another. All are cheap to clone.

use std::fmt;
use std::num::ParseIntError;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(Arc<str>);

        impl<T: AsRef<str>> From<T> for $name {
            fn from(id: T) -> Self {
                Self(id.as_ref().into())
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

id! {
    /// The owner of a resource. Tenants cannot see each other's resources.
    Tenant
}

id! {
    /// A session's internal id. It is never reused, unlike the name that a client chooses.
    SessionId
}

id! {
    /// One run of one orchestrator process.
    ReplicaId
}

id! {
    /// A webhook's internal id, which is never reused.
    WebhookId
}

/// The name of the tenant, agent, environment or memory store that is used when none is given.
pub const DEFAULT: &str = "default";

/// A session's internal id, with the tenant and name by which clients know it.
#[derive(Clone, Debug, PartialEq)]
pub struct SessionKey {
    pub id: SessionId,
    pub tenant: Tenant,
    pub name: Arc<str>,
}

impl SessionKey {
    pub fn generate(tenant: &Tenant, name: &str) -> Self {
        Self { id: generate().into(), tenant: tenant.clone(), name: name.into() }
    }
}

/// Whom a sandbox works for, as its proxy tells the broker. Sandbox services store this.
pub struct SubjectId {
    pub session: SessionId,
    /// For a temporary sandbox, the index of the session's repository that it is cloning.
    pub cloning: Option<usize>,
}

impl fmt::Display for SubjectId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cloning {
            Some(index) => write!(formatter, "{}/{index}", self.session),
            None => self.session.fmt(formatter),
        }
    }
}

impl FromStr for SubjectId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        Ok(match text.split_once('/') {
            Some((session, index)) => {
                Self { session: session.into(), cloning: Some(index.parse()?) }
            }
            None => Self { session: text.into(), cloning: None },
        })
    }
}

/// The snapshot of the repository that was cloned for a sandbox.
pub fn clone_snapshot(sandbox_id: &str) -> String {
    format!("clone-{sandbox_id}")
}

/// A new unique id. Ids sort by the time at which they were created.
pub fn generate() -> String {
    berth_shared::id::ClientId::generate().into()
}
