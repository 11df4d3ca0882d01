//! The words in which servers say what is wrong with a request.

use berth_api::v1::RejectionCause;
use serde_json::Value;

use crate::error::ApiError;
use crate::protocol::text;

const OVERFLOW: &[&str] = &[
    "context_length_exceeded",
    "exceed context limit",
    "exceed_context_size_error",
    "exceeded model token limit",
    "exceeds the available context size",
    "exceeds the context window",
    "exceeds the maximum number of tokens",
    "greater than the context length",
    "input is too long",
    "input token count",
    "longer than the model's context length",
    "maximum context length",
    "maximum prompt length",
    "n_keep",
    "prompt is too long",
    "prompt too long",
    "reduce the length of the messages",
];
const FILTER: &[&str] = &[
    "content exists risk",
    "content filter",
    "content management policy",
    "content policy",
    "content_filter",
    "content_policy",
    "cyber_policy",
    "data_inspection_failed",
    "inappropriate content",
    "prohibited_content",
    "responsibleaipolicyviolation",
    "safety system",
    "usage policy",
    "was flagged",
];
const REASONING: &[&str] = &[
    "`thinking` block",
    "different conversation",
    "encrypted content",
    "encrypted_content",
    "reasoning item",
    "reasoning_content",
    "reasoning_details",
    "redacted_thinking",
    "signature",
    "thinking block",
    "type 'reasoning'",
];
/// Whole words, since "documentation" and "immediately" say nothing about media.
const MEDIA: &[&str] = &["document", "documents", "image", "images", "media", "pdf", "pdfs"];
const BAD_MEDIA: &[&str] = &[
    "failed to decode image",
    "failed to load image",
    "failed to process image",
    "image input is not supported",
    "media_processing_failed",
    "not process image",
];
const TOO_MANY: &[&str] = &["at most", "number of images", "too many", "too much"];
const TOOL: &[&str] =
    &["declaration", "for function", "for tool", "invalid tool", "invalid function", "schema"];
/// These are about the request's fields or the account, whatever else the error mentions.
const SETTING: &[&str] = &[
    "api key",
    "api_key",
    "billing",
    "credit balance",
    "does not support tools",
    "invalid model",
    "model identifier",
    "model not found",
    "no such model",
    "not a valid model",
    "not exist",
    "unknown model",
    "unknown parameter",
    "unknown_parameter",
    "unrecognized request argument",
    "unsupported parameter",
    "unsupported_parameter",
    "usage limit",
];
/// Settings that an error may name although the request leaves them to their defaults.
const USUAL_FIELDS: &[&str] = &[
    "budget_tokens",
    "effort",
    "max_completion_tokens",
    "max_output_tokens",
    "max_tokens",
    "temperature",
    "tool_choice",
    "top_k",
    "top_p",
];
const CONVERSATION_FIELDS: &[&str] = &["input", "messages", "prompt", "tools"];
/// Fields whose names are also ordinary words.
const PROSE_FIELDS: &[&str] =
    &["include", "instructions", "model", "reasoning", "store", "stream", "system", "thinking"];

pub struct Words<'a> {
    /// In lower case.
    all: String,
    /// The field that the error is about, if the server gives it separately.
    param: &'a str,
}

impl<'a> Words<'a> {
    pub fn of(error: &'a ApiError) -> Self {
        // A router passes on its provider's error as `metadata.raw`.
        let raw = text(&error.json["metadata"]["raw"]);
        let detail = text(&error.json["details"]["error_code"]);
        let all = [&error.codes.join(" "), &error.message, raw, detail].join(" ").to_lowercase();
        Self { all, param: text(&error.json["param"]) }
    }

    pub fn say_overflow(&self) -> bool {
        self.have(OVERFLOW)
    }

    pub fn say_filtered(&self) -> bool {
        self.have(FILTER)
    }

    pub fn say_bad_media(&self) -> bool {
        self.have(BAD_MEDIA)
    }

    pub fn cause(&self) -> RejectionCause {
        let mut words = self.all.split(|c: char| !c.is_ascii_alphanumeric());
        if self.have(REASONING) {
            RejectionCause::Reasoning
        } else if self.have(TOOL) {
            RejectionCause::Tool
        } else if !words.any(|word| MEDIA.contains(&word)) {
            RejectionCause::Unspecified
        } else if self.have(TOO_MANY) {
            RejectionCause::TooMuchMedia
        } else {
            RejectionCause::Media
        }
    }

    /// Whether the error is about the account, or a field of `body` other than the conversation.
    pub fn blame_setting(&self, cause: RejectionCause, body: &Value) -> bool {
        let param = self.param.split(['.', '[']).next().unwrap_or_default();
        let is_conversation = |field: &str| CONVERSATION_FIELDS.contains(&field);
        // A tool may be named `get_billing`, and a schema's reference may not exist.
        if (cause != RejectionCause::Tool && self.have(SETTING))
            || (body.get(param).is_some() && !is_conversation(param))
        {
            return true;
        }
        let sent = body.as_object().into_iter().flatten().map(|(field, _)| field.as_str());
        let mut fields = sent.chain(USUAL_FIELDS.iter().copied());
        // An error about reasoning mentions `thinking`, and one about a tool may have an argument
        // named `temperature`.
        cause == RejectionCause::Unspecified
            && fields.any(|field| !is_conversation(field) && self.name(field))
    }

    /// Whether `name` occurs in quotation marks.
    pub fn quote(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        ['\'', '"', '`'].iter().any(|mark| self.all.contains(&format!("{mark}{name}{mark}")))
    }

    fn name(&self, field: &str) -> bool {
        let mut words = self.all.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        if !words.any(|word| word.eq_ignore_ascii_case(field)) {
            return false;
        }
        let is_path = self.all.split_whitespace().any(|word| {
            let rest = word.strip_prefix(field).unwrap_or_default();
            rest.starts_with(':') || (rest.starts_with('.') && rest.len() > 1)
        });
        let is_unsupported = field != "model" && self.all.contains("support");
        !PROSE_FIELDS.contains(&field) || self.quote(field) || is_path || is_unsupported
    }

    fn have(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.all.contains(phrase))
    }
}
