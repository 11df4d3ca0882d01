//! Recognises errors that reject the conversation itself, and finds what they object to.
//!
//! Servers share no codes for these, so the evidence is a path into the request, or else words. An
//! invalid request that is not plainly about a setting is taken to be about the conversation: a
//! repair that does not help is undone, while a rejection that is missed fails every later turn.

mod paths;
mod words;

use berth_api::v1::{RejectionCause, RequestRejection};
use serde_json::Value;

use self::words::Words;
use crate::Request;
use crate::config::Quirk;
use crate::error::ApiError;
use crate::protocol::Protocol;

impl ApiError {
    pub fn is_overflow(&self) -> bool {
        self.status == Some(413) || (self.status != Some(429) && Words::of(self).say_overflow())
    }

    /// What the error objects to in the request, unless it is about something else.
    pub fn examine(
        &self,
        request: &Request,
        protocol: Protocol,
        quirks: &[Quirk],
    ) -> Option<RequestRejection> {
        let (words, status) = (Words::of(self), self.effective_status());
        if words.say_overflow() || self.should_retry == Some(true) {
            return None;
        }
        if matches!(status, 400 | 403 | 422 | 451 | 500) && words.say_filtered() {
            return Some(because(RejectionCause::ContentFilter));
        }
        // An error inside a stream has no status of its own, and llama.cpp gives a bad image a 500.
        if !matches!(status, 400 | 413 | 422 | 500) {
            return None;
        }
        let body: Value = serde_json::from_slice(&protocol.encode(request, quirks).ok()?).ok()?;
        if status == 413 {
            return paths::has_media(&body).then(|| because(RejectionCause::TooMuchMedia));
        }
        let cause = words.cause();
        let named = paths::named(self, cause, request, &body);
        // A server's own fault may quote a path too, as in a traceback.
        if status == 500 && !self.is_invalid_request_in_stream(cause, named.is_some()) {
            return words.say_bad_media().then(|| named.unwrap_or(because(RejectionCause::Media)));
        }
        if named.is_some() {
            return named;
        }
        if words.blame_setting(cause, &body) {
            return None;
        }
        let mut rejection = because(cause);
        if cause == RejectionCause::Tool {
            let names = request.context.tools.iter().map(|tool| &tool.name);
            rejection.tools = names.filter(|name| words.quote(name)).cloned().collect();
        }
        Some(rejection)
    }

    /// Whether an error with no status blames the request rather than the server.
    fn is_invalid_request_in_stream(&self, cause: RejectionCause, names_part: bool) -> bool {
        let codes = self.codes.concat().to_lowercase().replace('_', "");
        let is_invalid = codes.contains("badrequest") || codes.contains("validation");
        let is_about_history =
            names_part || matches!(cause, RejectionCause::Media | RejectionCause::Reasoning);
        self.status.is_none() && (is_invalid || (codes.is_empty() && is_about_history))
    }
}

fn because(cause: RejectionCause) -> RequestRejection {
    RequestRejection { cause: cause.into(), ..Default::default() }
}

/// What a user can do about a rejection that no repair overcomes.
pub(crate) fn advice(rejection: &RequestRejection) -> &'static str {
    match rejection.cause() {
        RejectionCause::ContentFilter => "Rephrase the request.",
        _ => "If this goes on, check the model's settings and the latest message.",
    }
}
