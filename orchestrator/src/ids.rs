//! The ids that the orchestrator uses inside.

use std::fmt;
use std::ops::Deref;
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
    /// Whom a resource belongs to.
    Tenant
}

id! {
    /// Minted here and never reused, unlike the name that a client chooses.
    SessionId
}

id! {
    /// One run of one orchestrator process.
    ReplicaId
}

pub const DEFAULT: &str = "default";

/// Every way of naming one session.
#[derive(Clone, Debug, PartialEq)]
pub struct SessionKey {
    pub id: SessionId,
    pub tenant: Tenant,
    pub name: Arc<str>,
}

impl SessionKey {
    pub fn mint(tenant: &Tenant, name: &str) -> Self {
        Self { id: mint().into(), tenant: tenant.clone(), name: name.into() }
    }
}

pub fn mint() -> String {
    berth_shared::id::ClientId::mint().into()
}
