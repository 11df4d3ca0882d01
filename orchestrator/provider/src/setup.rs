//! Says how a provider is set up, for the commands that show it.

use std::fmt;

use crate::config::{ConfigError, ConfigProblem};
use crate::endpoint::{Endpoint, Key};

/// How far a provider is set up. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Setup {
    /// Its settings are complete. That does not prove that its credentials work.
    Ready { address: String, credentials: String },
    /// Nothing was set, but it can be called at its usual local address.
    Assumed { address: String },
    /// It needs this variable.
    Needs(String),
    /// One of its variables has this problem.
    Invalid(String),
}

impl From<&Endpoint> for Setup {
    fn from(endpoint: &Endpoint) -> Self {
        let address = endpoint.address();
        let credentials = match &endpoint.key {
            _ if endpoint.is_assumed => return Self::Assumed { address },
            Key::Missing(variable) => return Self::Needs(variable.clone()),
            Key::Sent(variable) => format!("the key in {variable}"),
            Key::Unset(_) => "no key".to_owned(),
            Key::Tenant => "a vault's key".to_owned(),
            Key::Chain(chain) => chain.name().to_owned(),
        };
        Self::Ready { address, credentials }
    }
}

impl From<&ConfigError> for Setup {
    fn from(error: &ConfigError) -> Self {
        match error.problem {
            ConfigProblem::Unset => Self::Needs(error.setting.clone()),
            _ => Self::Invalid(error.to_string()),
        }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready { address, credentials } => write!(f, "{address}, with {credentials}"),
            Self::Assumed { address } => write!(f, "{address}, if it runs there"),
            Self::Needs(variable) => write!(f, "needs {variable}"),
            Self::Invalid(problem) => f.write_str(problem),
        }
    }
}
