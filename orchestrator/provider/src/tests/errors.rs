//! How the errors that servers send are classified and explained.

use std::time::{Duration, SystemTime};

use berth_api::v1::ModelFailure::{ContextOverflow, Permanent, Transient};
use serde_json::json;

use super::{KEY, explain};
use crate::Failure;
use crate::error::ApiError;

fn answer(status: u16, headers: &[(&str, &str)], body: &str) -> Failure {
    let headers = headers.iter().map(|(k, v)| (k.parse().unwrap(), v.parse().unwrap())).collect();
    explain(ApiError::from_response(status, &headers, body, SystemTime::UNIX_EPOCH))
}

fn envelope(code: &str, message: &str) -> String {
    json!({ "error": { "code": code, "message": message } }).to_string()
}

#[test]
fn each_kind_of_error_has_its_own_advice() {
    for (status, body, kind, advice) in [
        (401, envelope("invalid_api_key", "no"), Permanent, "the key in OPENAI_API_KEY"),
        (400, envelope("model_not_found", "no"), Permanent, "the model's name"),
        (400, envelope("", "bad temperature"), Permanent, "bad temperature. Check the model's"),
        (429, envelope("insufficient_quota", "no"), Permanent, "credit"),
        (429, envelope("", "reduce the length of the messages"), Transient, "Try again"),
        (408, String::new(), Transient, "Try again"),
        (502, "<html>Bad gateway</html>".into(), Transient, "Bad gateway"),
        (200, envelope("overloaded_error", "busy"), Transient, "busy"),
        (200, "<html>Sign in</html>".into(), Permanent, "check OPENAI_BASE_URL"),
        (307, String::new(), Permanent, "check OPENAI_BASE_URL"),
        (413, String::new(), ContextOverflow, "does not fit"),
    ] {
        let failure = answer(status, &[], &body);
        assert_eq!((failure.kind, failure.message.contains(advice)), (kind, true), "{failure}");
    }
}

#[test]
fn each_servers_context_overflow_message_is_recognised() {
    let gemini = "The input token count (9) exceeds the maximum number of tokens allowed (8).";
    for body in [
        envelope("context_length_exceeded", ""),
        envelope("", "prompt is too long: 9 tokens > 8 maximum"),
        envelope("", "Please reduce the length of the messages or completion."),
        json!({ "object": "error", "message": "This model's maximum context length is 8" })
            .to_string(),
        format!("[{}]", envelope("", gemini)),
    ] {
        assert_eq!(answer(400, &[], &body).kind, ContextOverflow, "{body}");
    }
}

#[test]
fn retry_headers_are_obeyed_up_to_a_limit() {
    assert_eq!(answer(500, &[("x-should-retry", "false")], "").kind, Permanent);
    assert_eq!(answer(400, &[("x-should-retry", "true")], "").kind, Transient);
    let wait = |headers| answer(429, headers, "").retry_after.as_ref().map(Duration::as_millis);
    assert_eq!(wait(&[("retry-after", "2"), ("retry-after-ms", "1500")]), Some(1500));
    assert_eq!(wait(&[("retry-after", "2")]), Some(2000));
    assert_eq!(wait(&[("retry-after", "Thu, 01 Jan 1970 00:00:03 GMT")]), Some(3000));
    assert_eq!(wait(&[("retry-after", "1e12")]), Some(86_400_000));
    assert_eq!(wait(&[("retry-after", "-1"), ("retry-after-ms", "NaN")]), None);
}

#[test]
fn an_echoed_key_is_masked_even_if_the_message_is_truncated() {
    for padding in 580..600 {
        let failure = answer(401, &[], &envelope(KEY, &format!("{}{KEY}!", "x".repeat(padding))));
        assert!(!failure.message.contains("sk-"), "{failure}");
    }
}

#[test]
fn a_servers_control_characters_are_not_quoted() {
    let failure = answer(400, &[], &envelope("a\0b", "c\u{1b}[2J\u{9b}d"));
    assert!(failure.message.contains("(a b): c [2J d."), "{failure:?}");
}
