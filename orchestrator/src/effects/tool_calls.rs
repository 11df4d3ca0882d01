//! What sandbox, MCP and web tool calls share: their metrics, and sealing a result for a cell.

use std::time::Instant;

use berth_machine::{CallEnd, ToolOutput};
use tracing::Span;

use crate::secrets::Secrets;

/// Masks a result. If that changes it, the exact text is sealed for the cell that made the call,
/// which must receive what the sandbox produced.
pub fn seal_for_cell(secrets: &Secrets, output: &mut ToolOutput) {
    if !output.sealed.is_empty() {
        return;
    }
    let exact = output.text.clone();
    secrets.mask.text(&mut output.text);
    if exact != output.text {
        output.sealed = secrets.seal_result(exact);
    }
}

/// `tool` is one of a fixed set. Names that clients choose would create unbounded metric series.
pub fn record_metrics(tool: &'static str, start: Instant, end: &CallEnd) {
    let result = match end {
        CallEnd::Ran(output) if !output.is_error => "ok",
        CallEnd::Asked { .. } | CallEnd::NeedsInput(_) | CallEnd::Yielded { .. } => "ok",
        CallEnd::Ran(_) => "error",
        CallEnd::Cancelled(_) | CallEnd::CancelUnconfirmed => "cancelled",
        CallEnd::Undelivered => "undelivered",
        CallEnd::NotRun(_) => "not_run",
        CallEnd::Unknown | CallEnd::Unanswered(_) => "unknown",
    };
    if result != "ok" {
        Span::current().record("otel.status_code", "error");
    }
    metrics::histogram!("berth_tool_call_seconds", "tool" => tool, "result" => result)
        .record(start.elapsed());
}
