//! Recognises errors whose HTTP status is missing or misleading, by each provider's own words.

use crate::error::ApiError;

/// Parts of an error's code, and phrases in its message. Both are in lower case.
struct Words {
    codes: &'static [&'static str],
    phrases: &'static [&'static str],
}

/// Gemini's ordinary rate limit says "check your plan and billing details", as OpenAI's empty account
/// does, so those words are not among these.
const NO_CREDIT: Words = Words {
    codes: &["insufficient_quota", "insufficient_balance", "exceeded_current_quota", "billing"],
    phrases: &[
        "credit balance is too low",       // Anthropic, as a 400
        "your specified api usage limits", // Anthropic
        "credits are depleted",            // Gemini, as a 429
        "insufficient balance",            // DeepSeek and others
        "insufficient credits",            // OpenRouter
        "used all available credits",      // xAI, as a 429
        "have any credits",                // xAI, as a 403
    ],
};

const WRONG_KEY: Words = Words {
    codes: &["invalid_api_key"],
    // Gemini and xAI send these as a 400.
    phrases: &["api key not valid", "api key expired", "incorrect api key"],
};

const UNKNOWN_MODEL: Words = Words {
    codes: &["model_not_found", "model_decommissioned", "invalid_model", "unknown_model"],
    phrases: &[
        "model not found",             // xAI
        "model not exist",             // DeepSeek
        "is not a valid model id",     // OpenRouter
        "model identifier is invalid", // Bedrock
    ],
};

const BAD_TOOL_CALL: Words = Words {
    // Groq, as a 400.
    codes: &["tool_use_failed", "output_parse_failed"],
    // Ollama's and llama.cpp's come as a 500.
    phrases: &[
        "tool call validation failed",
        "error parsing tool call",
        "failed to parse tool call",
        "failed to parse input at pos",
        "invalid diff:",
    ],
};

impl ApiError {
    /// Whether the server could not parse what the model wrote.
    pub fn is_bad_tool_call(&self) -> bool {
        self.says(&BAD_TOOL_CALL)
    }

    /// Whether this one request is over a limit on tokens per minute, so that no wait would help.
    pub fn is_over_whole_allowance(&self) -> bool {
        self.effective_status() == 429 && self.message.starts_with("Request too large for")
    }

    /// The status that most providers give an error of this kind, outside a stream.
    pub fn effective_status(&self) -> u16 {
        let has = |codes| self.says(&Words { codes, phrases: &[] });
        match self.status {
            _ if self.says(&NO_CREDIT) => 402,
            _ if self.says(&WRONG_KEY) => 401,
            _ if self.says(&UNKNOWN_MODEL) => 404,
            Some(status) => status,
            None if has(&["rate_limit", "too_many_requests", "throttl"]) => 429,
            None if has(&["authentication"]) => 401,
            None if has(&["permission"]) => 403,
            None if has(&["not_found"]) => 404,
            None if has(&["invalid", "policy", "image"]) => 400,
            None => 500,
        }
    }

    fn says(&self, words: &Words) -> bool {
        let has = |text: &str, parts: &[&str]| {
            let text = text.to_ascii_lowercase();
            parts.iter().any(|part| text.contains(part))
        };
        self.codes.iter().any(|code| has(code, words.codes)) || has(&self.message, words.phrases)
    }
}
