//! Decoding of each protocol's streams, including malformed and oversized ones.

use berth_api::v1::{ModelFailure, ModelStop, Usage};
use serde_json::{Value, json};

use super::{answered, calls, decode, decode_chunks, encode, explain, request, text_of, user};
use crate::Reply;
use crate::error::CallError;
use crate::protocol::Protocol::{self, Anthropic, Chat, Responses};

fn chunk(delta: Value) -> Value {
    json!({ "choices": [{ "delta": delta }] })
}

fn finish(reason: &str) -> Value {
    json!({ "choices": [{ "delta": {}, "finish_reason": reason }] })
}

/// Each call as `id name arguments`, with `...` if it is incomplete.
fn chat_calls(deltas: Value, reason: &str) -> Vec<String> {
    let deltas = deltas.as_array().unwrap().iter().map(|d| chunk(json!({ "tool_calls": [d] })));
    let reply = decode(Chat, &Vec::from_iter(deltas.chain([finish(reason)]))).unwrap();
    let shown = calls(&reply).map(|call| {
        let mark = if call.incomplete { "..." } else { "" };
        format!("{} {} {}{mark}", call.provider_call_id, call.name, call.arguments_json)
    });
    shown.collect()
}

fn piece(index: Option<u64>, id: &str, name: &str, arguments: &str) -> Value {
    json!({ "index": index, "id": id, "function": { "name": name, "arguments": arguments } })
}

/// A Messages stream of blocks, each with its deltas.
fn messages(blocks: &[(Value, Vec<Value>)], reason: &str) -> Vec<Value> {
    let mut events = Vec::new();
    for (index, (block, deltas)) in blocks.iter().enumerate() {
        events
            .push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
        let delta = |d| json!({ "type": "content_block_delta", "index": index, "delta": d });
        events.extend(deltas.iter().map(delta));
        events.push(json!({ "type": "content_block_stop", "index": index }));
    }
    events.push(json!({ "type": "message_delta", "delta": { "stop_reason": reason } }));
    events.push(json!({ "type": "message_stop" }));
    events
}

fn sent_back(protocol: Protocol, reply: Reply) -> Value {
    let body = encode(protocol, &request([user("?")].into_iter().chain(answered(reply))), &[]);
    body[if protocol == Responses { "input" } else { "messages" }][1].clone()
}

#[test]
fn calls_are_told_apart_by_index_or_id_or_name() {
    let (zero, one) = (Some(0), Some(1));
    let interleaved = json!([
        piece(zero, "a", "f", "{\"x\":"),
        piece(one, "b", "g", "{"),
        piece(zero, "", "", "1}"),
        piece(one, "", "", "}"),
    ]);
    assert_eq!(chat_calls(interleaved, "tool_calls"), ["a f {\"x\":1}", "b g {}"]);
    for index in [zero, None] {
        let by_id = json!([piece(index, "a", "f", "{}"), piece(index, "b", "f", "{}")]);
        assert_eq!(chat_calls(by_id, "stop"), ["a f {}", "b f {}"]);
        for id in ["", "same"] {
            let by_name = json!([piece(index, id, "f", "{}"), piece(index, id, "f", "{}")]);
            assert_eq!(chat_calls(by_name, "stop"), vec![format!("{id} f {{}}"); 2]);
        }
    }
}

#[test]
fn arguments_that_are_encoded_more_than_once_are_decoded() {
    let once = r#"{"x":"a\n\"b\""}"#;
    let twice = json!(once).to_string();
    for (sent, meant) in [
        (twice.clone(), once),
        (json!(twice).to_string(), once),
        (r#""""#.into(), "{}"),
        (r#""ls""#.into(), r#""ls""#),
    ] {
        let calls = chat_calls(json!([piece(None, "a", "f", &sent)]), "tool_calls");
        assert_eq!(calls, [format!("a f {meant}")]);
    }
}

#[test]
fn an_id_and_name_in_every_delta_make_one_call() {
    let pieces = ["", "{\"x\":", "{}", "}", ""].map(|text| piece(Some(0), "a", "f", text));
    assert_eq!(chat_calls(json!(pieces), "tool_calls"), ["a f {\"x\":{}}"]);
}

#[test]
fn a_call_is_incomplete_if_its_arguments_are_truncated() {
    for (arguments, reason, expected) in [
        ("null", "tool_calls", "a f {}"),
        ("", "stop", "a f {}"),
        ("", "length", "a f ..."),
        ("{}", "length", "a f {}"),
        ("{\"x\":\"rm -rf /tmp", "tool_calls", "a f {\"x\":\"rm -rf /tmp..."),
        ("{x}", "tool_calls", "a f {x}"),
        ("{}", "content_filter", "a f {}..."),
    ] {
        assert_eq!(chat_calls(json!([piece(Some(0), "a", "f", arguments)]), reason), [expected]);
    }
}

#[test]
fn reasoning_and_signatures_go_back_in_the_field_that_they_came_in() {
    let signature = json!({ "google": { "thought_signature": "s" } });
    for field in ["reasoning", "reasoning_content"] {
        let call = json!({ "id": "a", "function": { "name": "f" }, "extra_content": signature });
        let deltas = [json!({ field: "hm" }), json!({ field: "m", "tool_calls": [call] })];
        let [first, second] = deltas.map(chunk);
        let reply = decode(Chat, &[first, second, finish("stop")]).unwrap();
        let function = json!({ "name": "f", "arguments": "{}" });
        let call = json!({ "type": "function", "id": "a", "function": function, "extra_content": signature });
        let expected =
            json!({ "role": "assistant", "content": null, field: "hmm", "tool_calls": [call] });
        assert_eq!(sent_back(Chat, reply), expected);
    }
}

#[test]
fn blocks_that_only_anthropic_understands_go_back_whole_and_in_order() {
    let redacted = json!({ "type": "redacted_thinking", "data": "x" });
    let unknown = json!({ "type": "yet_to_be_invented", "n": 1 });
    let signed = json!({ "type": "signature_delta", "signature": "s" });
    let input = json!({ "type": "input_json_delta", "partial_json": "{\"q\":1}" });
    let cited = json!({ "type": "citations_delta", "citation": { "url": "u" } });
    let blocks = [
        (json!({ "type": "thinking" }), vec![signed]),
        (redacted.clone(), vec![]),
        (json!({ "type": "server_tool_use", "input": {} }), vec![input]),
        (unknown.clone(), vec![json!({ "type": "unknown_delta" })]),
        (json!({ "type": "text", "text": "hi" }), vec![cited]),
        (json!({ "type": "tool_use", "id": "a", "name": "f", "input": { "x": 1 } }), vec![]),
    ];
    let reply = decode(Anthropic, &messages(&blocks, "pause_turn")).unwrap();
    assert_eq!(reply.stop, ModelStop::Paused);
    let expected = json!([
        { "type": "thinking", "thinking": "", "signature": "s" },
        redacted,
        { "type": "server_tool_use", "input": { "q": 1 } },
        unknown,
        { "type": "text", "text": "hi", "citations": [{ "url": "u" }] },
        { "type": "tool_use", "id": "a", "name": "f", "input": { "x": 1 } },
    ]);
    assert_eq!(sent_back(Anthropic, reply)["content"], expected);
}

fn response(output: Value) -> Value {
    let details = json!({ "cached_tokens": 60, "cache_write_tokens": 30 });
    let usage = json!({ "input_tokens": 100, "input_tokens_details": details, "output_tokens": 7 });
    json!({ "type": "response.completed", "response": { "output": output, "usage": usage } })
}

#[test]
fn a_response_keeps_its_phase_and_counts_cached_tokens_once() {
    let content = json!([{ "type": "output_text", "text": "hi", "annotations": [] }]);
    let message = json!({
        "type": "message", "role": "assistant", "id": "m", "status": "completed",
        "phase": "final_answer", "content": content,
    });
    let unusable = json!({ "type": "reasoning", "id": "r", "summary": [] });
    let reply = decode(Responses, &[response(json!([unusable, message]))]).unwrap();
    let usage = Usage {
        input_tokens: 10,
        output_tokens: 7,
        cache_read_tokens: 60,
        cache_write_tokens: 30,
        ..Usage::default()
    };
    assert_eq!(reply.usage, usage);
    assert_eq!(sent_back(Responses, reply), message);
}

#[test]
fn a_stream_that_ends_early_or_in_an_error_is_a_transient_failure() {
    let whole = messages(&[(json!({ "type": "text", "text": "hi" }), vec![])], "end_turn");
    let text = chunk(json!({ "content": "hi" }));
    let late_error = json!({ "error": { "code": 502, "message": "upstream" } });
    for (protocol, events) in [
        (Anthropic, whole[..whole.len() - 1].to_vec()),
        (Responses, vec![json!({ "type": "response.output_text.delta", "delta": "hi" })]),
        (Responses, vec![json!({ "type": "error", "code": "server_error", "message": "m" })]),
        (Chat, vec![text.clone()]),
        (Chat, vec![text.clone(), finish("error")]),
        (Chat, vec![text, finish("stop"), late_error]),
    ] {
        let failure = explain(decode(protocol, &events).unwrap_err());
        assert_eq!(failure.kind, ModelFailure::Transient, "{events:?}");
    }
    let mismatch = decode(Anthropic, &messages(&[], "schema_enforcement_failed"));
    assert_eq!(explain(mismatch.unwrap_err()).kind, ModelFailure::BadReply);
}

#[test]
fn a_byte_order_mark_crlf_comments_and_split_data_change_nothing() {
    let body = "\u{feff}data:{\"choices\":[{\"delta\":\r\ndata: {\"content\":\"é🌍\"}}]}\r\n\r\n\
                : waiting\r\n\r\nevent: x\r\ndata: [DONE]\r\n\r\n";
    for size in 1..8 {
        assert_eq!(text_of(&decode_chunks(Chat, body.as_bytes(), size).unwrap().0), "é🌍");
    }
}

#[test]
fn unknown_fields_and_lines_without_a_colon_are_ignored() {
    let text = chunk(json!({ "content": "hi" }));
    let body = format!("ping\nx-trace: 1\nevent: a\nevent: b\ndata: {text}\n\ndata: [DONE]\n\n");
    assert_eq!(text_of(&decode_chunks(Chat, body.as_bytes(), 3).unwrap().0), "hi");
}

#[test]
fn an_event_that_is_not_utf8_is_refused() {
    let error = decode_chunks(Chat, b"data: \"\xff\"\n\n", 3).unwrap_err();
    assert!(explain(error).message.contains("an event is not UTF-8"));
}

#[test]
fn an_oversized_reply_or_event_is_refused() {
    let large = "x".repeat(1 << 20);
    let nameless = |n| piece(Some(n), "", "", "");
    for deltas in [
        vec![json!({ "content": large }); 3],
        vec![json!({ "reasoning_details": [{ "text": large }] }); 3],
        Vec::from_iter((0..3).map(|n| json!({ "tool_calls": [piece(Some(n), &large, "", "")] }))),
        vec![json!({ "tool_calls": Vec::from_iter((0..5000).map(nameless)) })],
    ] {
        let events = Vec::from_iter(deltas.into_iter().map(chunk));
        assert!(matches!(decode(Chat, &events), Err(CallError::TooLarge)));
    }
    for endless in [large.repeat(17), format!("data: {large}\n").repeat(17)] {
        assert!(matches!(
            decode_chunks(Chat, endless.as_bytes(), 1 << 16),
            Err(CallError::TooLarge)
        ));
    }
}

#[test]
fn a_block_with_no_type_is_dropped() {
    let deltas = vec![
        json!({ "type": "text_delta", "text": "t" }),
        json!({ "type": "signature_delta", "signature": "s" }),
    ];
    for block in [json!(null), json!("text"), json!({ "text": "t" }), json!({ "type": 1 })] {
        let events = messages(&[(block.clone(), deltas.clone())], "end_turn");
        assert_eq!(decode(Anthropic, &events).unwrap().content, []);
        assert_eq!(decode(Responses, &[response(json!([block]))]).unwrap().content, []);
    }
}

#[test]
fn a_signature_or_an_id_that_is_not_text_is_not_sent_back() {
    let signature = json!({ "type": "signature_delta", "signature": 1 });
    let blocks = [
        (json!({ "type": "thinking", "thinking": "hm" }), vec![signature]),
        (json!({ "type": "text", "text": "hi" }), vec![]),
    ];
    let reply = decode(Anthropic, &messages(&blocks, "end_turn")).unwrap();
    assert_eq!(sent_back(Anthropic, reply)["content"][0]["signature"], "");

    let item = json!({ "type": "message", "id": 1, "phase": [], "content": [{ "text": "hi" }] });
    let sent = sent_back(Responses, decode(Responses, &[response(json!([item]))]).unwrap());
    assert_eq!((sent.get("id"), sent.get("phase")), (None, None));
}

/// Replaces some of the values in `value` with ones of another type.
fn garble(value: &mut Value, random: &mut fastrand::Rng) {
    let odd =
        [json!(null), json!(-1), json!(u64::MAX), json!(""), json!([[]]), json!({}), json!(0)];
    match value {
        _ if random.u8(..12) == 0 => *value = random.choice(odd).unwrap(),
        Value::Array(items) => items.iter_mut().for_each(|item| garble(item, random)),
        Value::Object(fields) => fields.values_mut().for_each(|field| garble(field, random)),
        _ => {}
    }
}

#[test]
fn whatever_a_garbled_stream_decodes_to_can_be_sent_back() {
    let cited = json!({ "type": "citations_delta", "citation": {} });
    let blocks = ["thinking", "text", "other", "tool_use"].map(|kind| {
        (json!({ "type": kind, "text": "t", "input": { "x": 1 } }), vec![cited.clone()])
    });
    let items = ["reasoning", "message", "other", "function_call"]
        .map(|kind| json!({ "type": kind, "id": "i", "content": [{ "text": "t" }] }));
    let delta = chunk(json!({
        "content": "t", "reasoning": "r", "reasoning_details": [{ "text": "r", "index": 0 }],
        "tool_calls": [piece(Some(0), "a", "f", "{}")],
    }));
    let mut random = fastrand::Rng::with_seed(1);
    for (protocol, events) in [
        (Anthropic, messages(&blocks, "tool_use")),
        (Responses, vec![response(json!(items))]),
        (Chat, vec![delta.clone(), delta, finish("stop")]),
    ] {
        let replies = (0..500).filter_map(|_| {
            let mut events = events.clone();
            events.iter_mut().for_each(|event| garble(event, &mut random));
            Some(sent_back(protocol, decode(protocol, &events).ok()?))
        });
        assert!(replies.filter(Value::is_object).count() > 50);
    }
}
