//! Chooses the revision of the protocol.
//!
//! Since 2026-07-28 a connection opens with `server/discover`, and before that with `initialize`.
//! Berth tries the first, and falls back to the second. An older server may exit or hang up at a
//! request that it does not know, so the fallback may need a new connection.

use berth_api::v1::McpServer;
use rmcp::model::{ErrorCode, ProtocolVersion};
use rmcp::service::{ClientInitializeError, ClientLifecycleMode};

use super::http;

#[derive(Clone, Debug, PartialEq)]
pub struct Handshake {
    pub version: ProtocolVersion,
    /// Whether another revision will do.
    may_fall_back: bool,
}

impl Handshake {
    /// A server that was listed in an older revision is spared the attempt at a newer one.
    pub fn first(server: &McpServer, listed_version: &str) -> Self {
        let known = |name| ProtocolVersion::KNOWN_VERSIONS.iter().find(|it| it.as_str() == name);
        let pinned = known(server.protocol_version.as_str());
        let version = pinned.or(known(listed_version)).unwrap_or(&ProtocolVersion::LATEST).clone();
        Self { version, may_fall_back: pinned.is_none() }
    }

    pub fn mode(&self) -> ClientLifecycleMode {
        let preferred_versions = vec![self.version.clone()];
        if self.version.has_initialize() {
            ClientLifecycleMode::Initialize
        } else if self.may_fall_back {
            let legacy_version = Some(ProtocolVersion::LATEST_WITH_INITIALIZE);
            ClientLifecycleMode::Auto { preferred_versions, legacy_version }
        } else {
            ClientLifecycleMode::Discover { preferred_versions }
        }
    }

    /// What to try on a new connection after this has failed.
    pub fn after(&self, error: &ClientInitializeError) -> Option<Self> {
        let version = match error {
            _ if !self.may_fall_back => return None,
            ClientInitializeError::TransportError { error, .. }
                if http::was_never_delivered(error) =>
            {
                return None;
            }
            // It refused `initialize`, which it got because it was slow to start.
            ClientInitializeError::JsonRpcError(error)
                if error.code == ErrorCode::UNSUPPORTED_PROTOCOL_VERSION =>
            {
                ProtocolVersion::LATEST
            }
            // It may have been upgraded since it was listed.
            ClientInitializeError::JsonRpcError(_) if self.version.has_initialize() => {
                ProtocolVersion::LATEST
            }
            _ if self.version.has_initialize() => return None,
            _ => ProtocolVersion::LATEST_WITH_INITIALIZE,
        };
        Some(Self { version, may_fall_back: false })
    }
}

#[cfg(test)]
mod tests {
    use rmcp::model::ErrorData;

    use super::*;

    const NEW: &str = "2026-07-28";
    const OLD: &str = "2025-11-25";

    /// The revisions that are tried if every handshake fails with `error`.
    fn tried(pinned: &str, listed: &str, error: &ClientInitializeError) -> Vec<String> {
        let server = McpServer { protocol_version: pinned.into(), ..Default::default() };
        let first = Some(Handshake::first(&server, listed));
        let handshakes = std::iter::successors(first, |last| last.after(error));
        handshakes.map(|handshake| handshake.version.as_str().into()).collect()
    }

    #[test]
    fn a_failed_handshake_is_followed_by_one_other_unless_the_revision_is_pinned() {
        let exited = ClientInitializeError::ConnectionClosed(String::new());
        let code = ErrorCode::UNSUPPORTED_PROTOCOL_VERSION;
        let too_old = ClientInitializeError::JsonRpcError(ErrorData::new(code, "", None));
        assert_eq!(tried("", "", &exited), [NEW, OLD]);
        assert_eq!(tried("", "", &too_old), [NEW, NEW]);
        assert_eq!(tried("", OLD, &exited), [OLD]);
        assert_eq!(tried("", OLD, &too_old), [OLD, NEW]);
        assert_eq!(tried(OLD, "", &too_old), [OLD]);
        assert_eq!(tried(NEW, "", &exited), [NEW]);
    }
}
