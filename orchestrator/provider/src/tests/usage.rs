//! The ways in which servers report tokens.

use berth_api::v1::Usage;
use serde_json::{Value, json};

use super::decode;
use crate::protocol::Protocol::{Anthropic, Chat, Responses};

/// Uncached input, cached input, output and reasoning.
fn counts(usage: Usage) -> [i64; 4] {
    [usage.input_tokens, usage.cache_read_tokens, usage.output_tokens, usage.reasoning_tokens]
}

fn of_chunk(chunk: Value) -> [i64; 4] {
    let finish = json!({ "choices": [{ "finish_reason": "stop" }] });
    counts(decode(Chat, &[chunk, finish]).unwrap().usage)
}

#[test]
fn reasoning_is_in_the_output_once_wherever_it_is_reported() {
    for (server, output, reasoning, total, expected) in [
        ("OpenAI", 50, Some(30), Some(150), [50, 30]),
        ("only reasoning", 30, Some(30), Some(130), [30, 30]),
        ("xAI", 50, Some(30), Some(180), [80, 30]),
        ("Gemini", 50, None, Some(180), [80, 30]),
        ("a zero in place of a count", 50, Some(0), Some(180), [80, 30]),
        ("more than the output", 5, Some(30), None, [35, 30]),
        ("no total", 50, Some(30), None, [50, 30]),
        ("no reasoning", 50, None, Some(150), [50, 0]),
        ("a total that is too low", 50, None, Some(1), [50, 0]),
    ] {
        let details = json!({ "reasoning_tokens": reasoning });
        let usage = json!({
            "prompt_tokens": 100, "completion_tokens": output, "total_tokens": total,
            "completion_tokens_details": details,
        });
        assert_eq!(of_chunk(json!({ "usage": usage }))[2..], expected, "{server}");

        let usage = json!({
            "input_tokens": 100, "output_tokens": output, "total_tokens": total,
            "output_tokens_details": details,
        });
        let completed = json!({ "type": "response.completed", "response": { "usage": usage } });
        let usage = decode(Responses, &[completed]).unwrap().usage;
        assert_eq!(counts(usage)[2..], expected, "{server}");
    }
}

#[test]
fn cached_input_is_counted_once_wherever_it_is_reported() {
    let details = json!({ "cached_tokens": 60 });
    for more in [
        json!({ "prompt_cache_hit_tokens": 60, "prompt_cache_miss_tokens": 40 }),
        json!({ "prompt_cache_hit_tokens": 60, "prompt_tokens_details": details }),
        json!({ "cached_tokens": 60 }),
        json!({ "prompt_tokens_details": details, "total_tokens": 167 }),
    ] {
        let mut usage = more;
        usage["prompt_tokens"] = json!(100);
        usage["completion_tokens"] = json!(7);
        let in_place = json!({ "usage": usage });
        for chunk in [json!({ "choices": [in_place] }), json!({ "x_groq": in_place }), in_place] {
            assert_eq!(of_chunk(chunk), [40, 60, 7, 0], "{usage}");
        }
    }
}

#[test]
fn anthropics_iterations_add_only_what_its_totals_leave_out() {
    let iterations = json!([
        { "type": "compaction", "input_tokens": 900, "output_tokens": 80, "cache_read_input_tokens": 5 },
        { "type": "message", "input_tokens": 100, "output_tokens": 50 },
    ]);
    let first = json!({ "input_tokens": 100, "output_tokens": 1, "iterations": iterations });
    let last = json!({
        "output_tokens": 50, "output_tokens_details": { "thinking_tokens": 30 },
        "iterations": iterations,
    });
    let events = [
        json!({ "type": "message_start", "message": { "usage": first } }),
        json!({ "type": "message_delta", "usage": last }),
        json!({ "type": "message_stop" }),
    ];
    assert_eq!(counts(decode(Anthropic, &events).unwrap().usage), [1000, 5, 130, 30]);
}
