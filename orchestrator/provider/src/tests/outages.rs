//! Which errors are worth waiting out, and for how long, in each provider's words.

use std::time::{Duration, SystemTime};

use berth_api::v1::ModelFailure::{BadReply, ContextOverflow, Permanent, Transient};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use super::{decode, explain};
use crate::Failure;
use crate::error::ApiError;
use crate::protocol::Protocol;

fn answer(status: u16, error: Value) -> Failure {
    let body = json!({ "error": error }).to_string();
    explain(ApiError::from_response(status, &HeaderMap::new(), &body, SystemTime::UNIX_EPOCH))
}

fn error(code: &str, message: &str) -> Value {
    json!({ "code": code, "message": message })
}

fn millis(failure: Failure) -> Option<u128> {
    failure.retry_after.map(|wait| (wait + Duration::from_micros(1)).as_millis())
}

#[test]
fn a_wait_is_read_from_the_message() {
    for (message, expected) in [
        ("Please try again in 11.054s. Visit", Some(11_054)),
        ("Please try again in 1m2s.", Some(62_000)),
        ("Please try again in 20ms", Some(20)),
        ("try again in 2h3m4.5s", Some(7_384_500)),
        ("Please retry after 6 seconds.", Some(6_000)),
        ("Please retry in 1 minute 5 seconds", Some(65_000)),
        ("Please wait 30 seconds before retrying.", Some(30_000)),
        ("Try again in 3s 500 times", Some(3_000)),
        ("Try again in 99999999999999999999999999 days", Some(86_400_000)),
        ("Try again in a while. Limit: 5s", None),
        ("Try again in 5 steps", None),
        ("Try again in -5s, or try again in ééééééééééééééééééééééééééééééééééééé", None),
    ] {
        assert_eq!(millis(answer(429, error("", message))), expected, "{message}");
    }
}

#[test]
fn a_wait_is_read_from_fields_and_from_a_quoted_error() {
    let gemini = json!({ "code": 429, "message": "No", "details": [{}, { "retryDelay": "37s" }] });
    let gateway = json!({ "message": "No", "metadata": { "raw": format!("{gemini:#}") } });
    let seconds = json!({ "message": "No", "metadata": { "retry_after_seconds": 37 } });
    for error in [gemini, gateway, seconds] {
        assert_eq!(millis(answer(429, error.clone())), Some(37_000), "{error}");
    }
}

#[test]
fn the_longer_of_a_headers_wait_and_the_bodys_is_obeyed() {
    let headers = HeaderMap::from_iter([("retry-after".parse().unwrap(), 2.into())]);
    for (body, expected) in [("Try again in 1s", 2_000), ("Try again in 2.5s", 2_500)] {
        let error = ApiError::from_response(429, &headers, body, SystemTime::UNIX_EPOCH);
        assert_eq!(millis(explain(error)), Some(expected));
    }
}

#[test]
fn a_rate_limit_inside_a_stream_has_its_wait_and_is_shared() {
    let limit = error("rate_limit_exceeded", "Please try again in 11.054s.");
    for (protocol, event) in [
        (Protocol::Responses, json!({ "type": "response.failed", "response": { "error": limit } })),
        (Protocol::Chat, json!({ "error": limit })),
        (Protocol::Anthropic, json!({ "type": "error", "error": limit })),
    ] {
        let failure = explain(decode(protocol, &[event]).unwrap_err());
        assert_eq!((failure.kind, failure.is_rate_limit), (Transient, true));
        assert_eq!(millis(failure), Some(11_054));
    }
    assert!(!answer(529, error("overloaded_error", "")).is_rate_limit);
}

#[test]
fn what_waiting_cannot_fix_is_permanent_whatever_its_status() {
    let (credit, key, name) = ("Add credit", "the key in OPENAI_API_KEY", "the model's name");
    for (status, code, message, advice) in [
        (400, "invalid_request_error", "Your credit balance is too low to access the API", credit),
        (400, "invalid_request_error", "You have reached your specified API usage limits", credit),
        (429, "insufficient_quota", "You exceeded your current quota", credit),
        (429, "exceeded_current_quota_error", "", credit),
        (429, "", "Your team has either used all available credits or reached", credit),
        (402, "", "Insufficient Balance", credit),
        (400, "", "API key not valid. Please pass a valid API key.", key),
        (200, "invalid_api_key", "", key),
        (400, "", "Model Not Exist", name),
        (400, "", "a/b is not a valid model ID", name),
        (200, "not_found_error", "model: b", name),
    ] {
        let failure = answer(status, error(code, message));
        assert_eq!((failure.kind, failure.is_rate_limit), (Permanent, false), "{failure}");
        assert!(failure.message.contains(advice), "{failure}");
    }
}

#[test]
fn a_rate_limit_that_mentions_billing_is_waited_out_but_one_that_no_wait_meets_is_not() {
    let gemini = "You exceeded your current quota, please check your plan and billing details.";
    assert_eq!(answer(429, json!({ "code": 429, "message": gemini })).kind, Transient);
    let too_large = "Request too large for m on tokens per min (TPM): Limit 30000, Requested 41000";
    assert_eq!(answer(429, error("rate_limit_exceeded", too_large)).kind, ContextOverflow);
}

#[test]
fn a_complaint_about_the_models_own_call_is_a_bad_reply_whatever_it_quotes() {
    for (status, code, message) in [
        (400, "tool_use_failed", "Failed to call a function. Please adjust your prompt."),
        (200, "tool_use_failed", ""),
        (500, "", "error parsing tool call: raw='prompt is too long, try again in 9h'"),
        (500, "server_error", "Failed to parse input at pos 12: <tool_call>"),
        (500, "server_error", "Failed to parse tool call arguments as JSON: [json.exception]"),
        (500, "server_error", "Invalid diff: now finding less tool calls!"),
    ] {
        let failure = answer(status, error(code, message));
        assert_eq!((failure.kind, failure.retry_after), (BadReply, None), "{failure}");
    }
}
