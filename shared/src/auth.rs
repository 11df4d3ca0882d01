//! Who is calling. Health and reflection are open to all; every other call passes through here.

use http::header::AUTHORIZATION;
pub use http::{Extensions, HeaderMap};
use tonic::{Code, Status};

use crate::status;

#[tonic::async_trait]
pub trait Authenticator: Send + Sync + 'static {
    /// Whether a call with no credentials is refused. If not, the server stays on loopback.
    fn requires_credentials(&self) -> bool;

    /// Admits or refuses a call to `method` (`/package.Service/Rpc`). What it puts into
    /// `extensions` reaches the handler as `Request::extensions`.
    async fn authenticate(
        &self,
        method: &str,
        headers: &HeaderMap,
        extensions: &mut Extensions,
    ) -> Result<(), Status>;
}

/// The token of an `authorization: Bearer TOKEN` header.
pub fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// Admits whoever holds one of a few tokens; with none, everyone. Two allow a rotation.
pub struct SharedToken(Vec<blake3::Hash>);

impl SharedToken {
    pub fn new(tokens: impl IntoIterator<Item = String>) -> Self {
        // A token made with `echo` and put into a secret ends in a newline.
        let hash = |token: String| {
            Some(token.trim()).filter(|t| !t.is_empty()).map(|t| blake3::hash(t.as_bytes()))
        };
        Self(tokens.into_iter().filter_map(hash).collect())
    }
}

#[tonic::async_trait]
impl Authenticator for SharedToken {
    fn requires_credentials(&self) -> bool {
        !self.0.is_empty()
    }

    async fn authenticate(
        &self,
        _method: &str,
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

    async fn admits(tokens: &[&str], authorization: Option<&str>) -> bool {
        let headers = authorization.iter().map(|v| (AUTHORIZATION, v.parse().unwrap())).collect();
        SharedToken::new(tokens.iter().map(|token| token.to_string()))
            .authenticate("/a.B/C", &headers, &mut Extensions::new())
            .await
            .is_ok()
    }

    #[tokio::test]
    async fn any_listed_token_is_admitted_and_nothing_else() {
        let tokens = ["old", "new\n", ""];
        assert!(admits(&tokens, Some("Bearer old")).await);
        assert!(admits(&tokens, Some("bearer new")).await);
        for wrong in [None, Some("Bearer "), Some("Bearer ol"), Some("Basic old"), Some("old")] {
            assert!(!admits(&tokens, wrong).await, "{wrong:?}");
        }
        assert!(admits(&[], None).await);
    }

    #[test]
    fn a_blank_token_is_no_authentication() {
        assert!(!SharedToken::new([" ".to_owned()]).requires_credentials());
    }
}
