//! Authorizes requests to MCP servers with the OAuth grants in a session's vaults.
//!
//! A grant is read from the store for each request, so a refresh or a removal on any replica takes
//! effect at once. Refreshing it does not disturb open connections.

mod capture;
mod client;
mod redact;
mod refresh;
mod token_endpoint;

use berth_api::v1::FailedResponse;
use berth_machine::Time;

pub use self::capture::capture;
pub use self::client::Authorized;
pub use self::refresh::{OpenGrant, Refresher};
use crate::store::GrantKey;

/// What a connection's requests are authorized with. A change needs a new connection.
#[derive(Clone, PartialEq)]
pub enum Credentials {
    /// The value of the server's `token_secret`.
    Token(String),
    /// `create_time` tells two logins apart, since they may be of different users.
    Grant { key: GrantKey, create_time: Time },
    /// `vault` is where the session would find a grant, if it has a vault.
    None { vault: Option<String> },
}

/// Why a grant gives no token that works. Each message completes a sentence about the server.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum GrantError {
    #[error("its OAuth grant was removed")]
    Removed,
    #[error("its OAuth grant has expired or was revoked")]
    Revoked,
    #[error("it refused the token of its OAuth grant")]
    Refused,
    #[error("no key in the orchestrator's --vault-key opens its OAuth grant")]
    Unreadable,
    #[error("its OAuth token could not be refreshed: {0}")]
    NotRefreshed(String),
}

/// Why a refresh failed. It is not `Debug`, since the response may repeat a token.
#[derive(Clone)]
pub struct RefreshError {
    pub error: GrantError,
    /// The token endpoint's, if it answered.
    pub response: Option<FailedResponse>,
}

impl From<GrantError> for RefreshError {
    fn from(error: GrantError) -> Self {
        Self { error, response: None }
    }
}

impl GrantError {
    pub fn with_advice(&self, key: &GrantKey) -> String {
        let login = login_command(&key.vault, &key.server_url, &[]);
        match self {
            Self::NotRefreshed(_) => format!("{self}; if that lasts, run `{login}`"),
            _ => format!("{self}; run `{login}`"),
        }
    }
}

/// The command is quoted for a shell, since a server chooses the scopes.
fn login_command(vault: &str, url: &str, scopes: &[&str]) -> String {
    let scope_flag = format!("--scope={}", scopes.join(" "));
    let mut words = vec!["berth", "mcp", "login", "--vault", vault, url];
    if !scopes.is_empty() {
        words.push(&scope_flag);
    }
    shlex::try_join(words).unwrap_or_else(|_has_nul| "berth mcp login".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_and_scopes_stay_text_in_the_command() {
        let plain = login_command("v", "https://a.test/mcp", &[]);
        assert_eq!(plain, "berth mcp login --vault v https://a.test/mcp");
        let command = login_command("v", "https://a.test/?a&b", &["--read", "$(id);'"]);
        let words = shlex::split(&command).unwrap();
        assert_eq!(words[5..], ["https://a.test/?a&b", "--scope=--read $(id);'"]);
        assert!(command.contains("'https://a.test/?a&b'"), "{command}");
    }
}
