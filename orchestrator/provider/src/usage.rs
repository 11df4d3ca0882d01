//! Reads the tokens that a server reports. Servers differ in which figures include which, and in
//! [`Usage`] each token is counted once.

use berth_api::v1::Usage;
use serde_json::Value;

/// From a report of Chat Completions or Responses, whose input includes cached tokens.
pub(crate) fn from_openai(report: &Value) -> Usage {
    let first = |paths: &[&str]| {
        let mut counts = paths.iter().filter_map(|path| tokens(report.pointer(path)?));
        counts.find(|count| *count > 0).unwrap_or_default()
    };
    let input = first(&["/prompt_tokens", "/input_tokens"]);
    let output = first(&["/completion_tokens", "/output_tokens"]);
    let read = first(&[
        "/prompt_tokens_details/cached_tokens",
        "/input_tokens_details/cached_tokens",
        "/prompt_cache_hit_tokens", // DeepSeek
        "/cached_tokens",           // Kimi
    ]);
    let written = first(&[
        "/prompt_tokens_details/cache_write_tokens",
        "/input_tokens_details/cache_write_tokens",
    ]);
    let reasoning = first(&[
        "/completion_tokens_details/reasoning_tokens",
        "/output_tokens_details/reasoning_tokens",
        "/reasoning_tokens", // SGLang
    ]);
    // xAI and Gemini leave reasoning out of the output, and Gemini has it only in the total.
    let unexplained = if input > 0 { first(&["/total_tokens"]) - input - output } else { 0 };
    let outside = match reasoning {
        0 if unexplained != read + written => unexplained.max(0),
        _ if reasoning > output || reasoning <= unexplained => reasoning,
        _ => 0,
    };
    Usage {
        input_tokens: (input - read - written).max(0),
        output_tokens: output + outside,
        reasoning_tokens: reasoning.max(outside),
        cache_read_tokens: read,
        cache_write_tokens: written,
        ..Usage::default()
    }
}

/// The reports of a Messages stream. Each has running totals, and may leave some of them out.
#[derive(Default)]
pub(crate) struct AnthropicReports {
    totals: Usage,
    /// The server's own calls, which the totals leave out.
    others: Usage,
}

impl AnthropicReports {
    /// Takes the next report, and returns the usage so far.
    pub fn update(&mut self, report: &Value) -> Usage {
        for (total, path) in anthropic_counts(&mut self.totals) {
            *total = report.pointer(path).and_then(tokens).unwrap_or(*total);
        }
        if let Some(iterations) = report["iterations"].as_array() {
            let is_other =
                |it: &&Value| it["type"] == "compaction" || it["type"] == "advisor_message";
            for (total, path) in anthropic_counts(&mut self.others) {
                let others = iterations.iter().filter(is_other);
                *total = others.filter_map(|other| tokens(other.pointer(path)?)).sum();
            }
        }
        let mut usage = self.totals;
        let others = anthropic_counts(&mut self.others);
        for ((total, _), (more, _)) in anthropic_counts(&mut usage).into_iter().zip(others) {
            *total += *more;
        }
        usage.reasoning_tokens = usage.reasoning_tokens.min(usage.output_tokens);
        usage
    }
}

/// Each count, and where a report has it.
fn anthropic_counts(usage: &mut Usage) -> [(&mut i64, &'static str); 5] {
    [
        (&mut usage.input_tokens, "/input_tokens"),
        (&mut usage.output_tokens, "/output_tokens"),
        (&mut usage.reasoning_tokens, "/output_tokens_details/thinking_tokens"),
        (&mut usage.cache_read_tokens, "/cache_read_input_tokens"),
        (&mut usage.cache_write_tokens, "/cache_creation_input_tokens"),
    ]
}

/// A count of tokens, small enough that sums of them cannot overflow.
fn tokens(value: &Value) -> Option<i64> {
    value.as_i64().map(|count| count.clamp(0, i32::MAX.into()))
}
