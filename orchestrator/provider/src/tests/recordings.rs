//! Checks the adapters against exchanges recorded from real services. See `docs/guides/models.md`.

use std::path::PathBuf;
use std::time::SystemTime;
use std::{env, fs};

use berth_api::v1::{ModelFailure, ModelStop};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use super::{answered, calls, decode_chunks, encode, explain, request, text_of, user};
use crate::Reply;
use crate::error::ApiError;
use crate::protocol::{Protocol, text};

#[test]
#[ignore = "needs recordings that are not part of the project, in $RECORDED_STREAMS"]
fn each_decodes_as_expected_and_goes_back_as_recorded() {
    let directory = env::var_os("RECORDED_STREAMS").expect("RECORDED_STREAMS names a directory");
    let files = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<PathBuf> =
        files.filter(|f| f.extension().is_some_and(|e| e == "json")).collect();
    assert!(!files.is_empty(), "there are no recordings");
    for file in files {
        println!("{}", file.display());
        let recording: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        let exchanges = recording["exchanges"].as_array().unwrap();
        for (position, exchange) in exchanges.iter().enumerate() {
            let protocol = match text(&exchange["path"]).rsplit('/').next() {
                Some("messages") => Protocol::Anthropic,
                Some("responses") => Protocol::Responses,
                _ => Protocol::Chat,
            };
            if exchange["status"] != 200 {
                check_error(exchange, file.to_string_lossy().ends_with("overflow.json"));
                continue;
            }
            let reply = check_reply(protocol, exchange);
            if let Some(next) = exchanges.get(position + 1) {
                check_sent_back(protocol, reply, &next["request"]);
            }
        }
    }
}

fn check_error(exchange: &Value, is_overflow: bool) {
    let (status, body) = (exchange["status"].as_u64().unwrap() as u16, text(&exchange["body"]));
    let failure =
        explain(ApiError::from_response(status, &HeaderMap::new(), body, SystemTime::now()));
    if is_overflow {
        assert_eq!(failure.kind, ModelFailure::ContextOverflow);
    } else {
        assert_eq!(failure.kind, ModelFailure::Permanent);
        assert!(failure.message.contains("Check the model's name"), "{failure}");
    }
}

fn check_reply(protocol: Protocol, exchange: &Value) -> Reply {
    let (body, expected) = (text(&exchange["body"]).as_bytes(), &exchange["expected"]);
    let (reply, live) = decode_chunks(protocol, body, usize::MAX).unwrap();
    assert_eq!(decode_chunks(protocol, body, 1).unwrap(), (reply.clone(), live.clone()));

    assert_eq!(text_of(&reply), [text(&expected["text"]), text(&expected["refusal"])].concat());
    assert_eq!(live, text_of(&reply));
    let stop = match text(&expected["stop"]) {
        _ if expected["refusal"].is_string() => ModelStop::Refusal,
        "max_tokens" | "length" | "incomplete" => ModelStop::MaxOutputTokens,
        _ => ModelStop::Finished,
    };
    assert_eq!(reply.stop, stop);
    // The SDKs parse whole arguments, so spacing does not count.
    let parse = |json: &str| serde_json::from_str::<Value>(json).map_err(|_| json.to_owned());
    let expected_calls = expected["calls"].as_array().unwrap().iter().map(|call| {
        // Berth gives a call with no arguments one spelling.
        let arguments = Some(text(&call["arguments"])).filter(|a| *a != "null").unwrap_or("{}");
        (text(&call["name"]), parse(arguments), parse(arguments).is_err())
    });
    let found =
        calls(&reply).map(|call| (&*call.name, parse(&call.arguments_json), call.incomplete));
    assert_eq!(Vec::from_iter(found), Vec::from_iter(expected_calls));
    if text(&exchange["body"]).contains("_tokens\"") {
        assert!(reply.usage.input_tokens > 0 && reply.usage.output_tokens > 0, "{:?}", reply.usage);
    }
    reply
}

fn check_sent_back(protocol: Protocol, reply: Reply, recorded: &Value) {
    let ours = encode(protocol, &request([user("?")].into_iter().chain(answered(reply))), &[]);
    let replies = |body: &Value| {
        let all = body.get("messages").unwrap_or(&body["input"]).as_array().unwrap().iter();
        let kinds = ["assistant", "reasoning", "function_call"];
        let own = all.filter(|m| kinds.contains(&text(m.get("role").unwrap_or(&m["type"]))));
        normalize(&Value::from_iter(own.cloned()))
    };
    assert_ne!(replies(recorded), json!([]));
    assert_eq!(replies(&ours), replies(recorded));
}

/// Leaves out what the recording client was free to spell differently.
fn normalize(value: &Value) -> Value {
    let field = |(name, value): (&String, &Value)| match name.as_str() {
        "index" | "status" | "format" => None,
        _ if value.is_null() || value == "" || *value == json!([]) => None,
        "arguments" if value == "null" => Some((name.clone(), json!({}))),
        "arguments" => Some((name.clone(), serde_json::from_str(text(value)).unwrap())),
        _ => Some((name.clone(), normalize(value))),
    };
    match value {
        Value::Array(items) => items.iter().map(normalize).collect(),
        Value::Object(fields) => Value::Object(fields.iter().filter_map(field).collect()),
        other => other.clone(),
    }
}
