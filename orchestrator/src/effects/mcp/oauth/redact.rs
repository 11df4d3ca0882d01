//! Removes a grant's tokens from what its server sends, in case the server repeats one.
//!
//! A session's mask cannot do this, since it is built before a call and tokens change during one.

use std::collections::VecDeque;
use std::sync::Arc;

use berth_api::v1::GrantCredentials;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use rmcp::model::ServerJsonRpcMessage;
use rmcp::transport::common::client_side_sse::BoxedSseResponse;
use serde_json::Value;

const REPLACEMENT: &str = "[masked OAuth token]";
const MAX_TOKENS: usize = 16;
/// Replacing a shorter text would garble ordinary messages.
const MIN_TOKEN_BYTES: usize = 8;

/// Knows the latest tokens of one connection, as they are written in a JSON string.
#[derive(Clone, Default)]
pub struct Redactor(Arc<Mutex<VecDeque<String>>>);

impl Redactor {
    pub fn add(&self, credentials: &GrantCredentials) {
        let mut tokens = self.0.lock();
        for token in [&credentials.access_token, &credentials.refresh_token] {
            let quoted = Value::from(token.as_str()).to_string();
            let escaped = quoted[1..quoted.len() - 1].to_owned();
            if token.len() >= MIN_TOKEN_BYTES && !tokens.contains(&escaped) {
                tokens.push_front(escaped);
            }
        }
        tokens.truncate(MAX_TOKENS);
    }

    /// `None` if the text holds no token.
    pub fn text(&self, text: &str) -> Option<String> {
        let tokens = self.0.lock().clone();
        let mut found = tokens.iter().filter(|token| text.contains(*token)).peekable();
        found.peek()?;
        Some(found.fold(text.into(), |text: String, token| text.replace(token, REPLACEMENT)))
    }

    pub fn message(&self, message: &mut ServerJsonRpcMessage) -> serde_json::Result<()> {
        if !self.is_empty()
            && let Some(redacted) = self.text(&serde_json::to_string(message)?)
        {
            *message = serde_json::from_str(&redacted)?;
        }
        Ok(())
    }

    pub fn events(&self, events: BoxedSseResponse) -> BoxedSseResponse {
        if self.is_empty() {
            return events;
        }
        let redactor = self.clone();
        let redacted = events.map_ok(move |mut event| {
            event.data = event.data.map(|data| redactor.json(data));
            event
        });
        redacted.boxed()
    }

    fn json(&self, json: String) -> String {
        // Writing it again undoes optional escapes, such as `\/`.
        let rewritten = serde_json::from_str(&json).map(|value: Value| value.to_string());
        self.text(rewritten.as_ref().unwrap_or(&json)).unwrap_or(json)
    }

    fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn knowing(tokens: &[(&str, &str)]) -> Redactor {
        let redactor = Redactor::default();
        for &(access, refresh) in tokens {
            let (access_token, refresh_token) = (access.into(), refresh.into());
            redactor.add(&GrantCredentials { access_token, refresh_token, ..Default::default() });
        }
        redactor
    }

    #[test]
    fn old_and_new_tokens_are_removed_however_json_escapes_them() {
        let redactor = knowing(&[("first/token=", "re\"fresh-1"), ("second-token", "id")]);
        let sent = r#"{"id":"first\/token\u003d","second-token":["a re\"fresh-1."]}"#;
        let expected = json!({ "id": REPLACEMENT, REPLACEMENT: [format!("a {REPLACEMENT}.")] });
        assert_eq!(redactor.json(sent.into()), expected.to_string());
        assert_eq!(
            redactor.json("not JSON: second-token".into()),
            "not JSON: [masked OAuth token]"
        );
        assert_eq!(redactor.json(r#"{ "id": 1.10 }"#.into()), r#"{ "id": 1.10 }"#);
    }

    #[test]
    fn a_message_keeps_all_but_its_token() {
        let error = |text: &str| json!({ "jsonrpc": "2.0", "id": 1, "error": { "code": 1, "message": text } });
        let mut message = serde_json::from_value(error("some-token")).unwrap();
        knowing(&[("some-token", "")]).message(&mut message).unwrap();
        assert_eq!(serde_json::to_value(message).unwrap(), error(REPLACEMENT));
    }
}
