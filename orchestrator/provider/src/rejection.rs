//! Recognises errors that reject the conversation itself.

use crate::error::ApiError;

/// Servers share no status or code for a context overflow, so it is recognised by these phrases.
const OVERFLOW_PHRASES: [&str; 9] = [
    "context_length_exceeded",
    "exceed context limit",
    "exceed_context_size_error",
    "exceeds the available context size",
    "exceeds the context window",
    "exceeds the maximum number of tokens",
    "maximum context length",
    "prompt is too long",
    "reduce the length of the messages",
];

impl ApiError {
    pub fn is_overflow(&self) -> bool {
        let words = format!("{} {}", self.codes.join(" "), self.message).to_lowercase();
        self.status == Some(413)
            || (self.status != Some(429) && OVERFLOW_PHRASES.iter().any(|p| words.contains(p)))
    }
}
