//! Authentication of incoming calls. Every call except health checks and reflection passes through
//! an [`Authenticator`] before it reaches a handler.

use http::header::AUTHORIZATION;
pub use http::{Extensions, HeaderMap};
use tonic::{Code, Status};

use crate::status;

#[tonic::async_trait]
pub trait Authenticator: Send + Sync + 'static {
    /// Whether a call without credentials is rejected. If not, the server listens only on loopback,
    /// unless it uses mutual TLS or `--insecure`.
    fn requires_credentials(&self) -> bool;

    /// Brings [`Self::requires_credentials`] up to date, if that can change while the server runs.
    async fn refresh(&self) {}

    /// Accepts or rejects a call. Anything inserted into `extensions` reaches the handler as
    /// `Request::extensions`.
    async fn authenticate(
        &self,
        headers: &HeaderMap,
        extensions: &mut Extensions,
    ) -> Result<(), Status>;
}

/// The token of an `authorization: Bearer TOKEN` header.
pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Accepts a caller that presents one of the configured tokens, or every caller if there are none.
/// Configuring two tokens allows rotation.
pub struct SharedToken(Vec<blake3::Hash>);

impl SharedToken {
    pub fn new(tokens: impl IntoIterator<Item = String>) -> Self {
        // A token made with `echo` and put into a secret ends in a newline.
        let tokens = tokens.into_iter().filter(|token| !token.trim().is_empty());
        Self(tokens.map(|token| blake3::hash(token.trim().as_bytes())).collect())
    }
}

#[tonic::async_trait]
impl Authenticator for SharedToken {
    fn requires_credentials(&self) -> bool {
        !self.0.is_empty()
    }

    async fn authenticate(
        &self,
        headers: &HeaderMap,
        _extensions: &mut Extensions,
    ) -> Result<(), Status> {
        let message = match bearer(headers) {
            _ if self.0.is_empty() => return Ok(()),
            // Comparing these hashes takes constant time.
            Some(token) if self.0.contains(&blake3::hash(token.as_bytes())) => return Ok(()),
            Some(_) => "the token is wrong; send the one that this service was started with",
            None => "this service needs its token; send it as `authorization: Bearer TOKEN`",
        };
        Err(status::with_reason(Code::Unauthenticated, "TOKEN_REQUIRED", message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn accepts(tokens: &[&str], authorization: Option<&str>) -> bool {
        let headers = authorization.iter().map(|v| (AUTHORIZATION, v.parse().unwrap())).collect();
        SharedToken::new(tokens.iter().map(|token| token.to_string()))
            .authenticate(&headers, &mut Extensions::new())
            .await
            .is_ok()
    }

    #[tokio::test]
    async fn only_a_configured_token_is_accepted() {
        let tokens = ["old", "new\n", ""];
        assert!(accepts(&tokens, Some("Bearer old")).await);
        assert!(accepts(&tokens, Some("bearer new")).await);
        for wrong in [None, Some("Bearer "), Some("Bearer ol"), Some("Basic old"), Some("old")] {
            assert!(!accepts(&tokens, wrong).await, "{wrong:?}");
        }
        assert!(accepts(&[], None).await);
    }

    #[test]
    fn a_blank_token_does_not_enable_authentication() {
        assert!(!SharedToken::new([" ".to_owned()]).requires_credentials());
    }
}
