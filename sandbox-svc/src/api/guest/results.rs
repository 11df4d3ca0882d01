//! Converts the result of an execution to the API's response, with its output as text of bounded
//! size.

use berth_api::sandbox::v1 as api;
use berth_wire::message::{Display, EXCERPT_END, Excerpt, ExecutionResult, Limit};

pub fn command(execution_id: String, result: ExecutionResult) -> api::ExecResponse {
    let ([stdout, stderr], truncated) = output(&result);
    api::ExecResponse {
        exit_code: result.exit_code,
        blocked_requests: Vec::new(),
        stdout,
        stderr,
        timed_out: result.timed_out,
        truncated,
        cancelled: result.cancelled,
        shell_restarted: result.restarted,
        exceeded: limit(result.exceeded()).into(),
        execution_id,
        took_over: result.took_over,
    }
}

pub fn cell(
    execution_id: String,
    mut result: ExecutionResult,
    displays: Vec<Display>,
) -> api::RunPythonResponse {
    let ([stdout, stderr], truncated) = output(&result);
    let cell = result.cell.take().unwrap_or_default();
    // A timeout or a cancel interrupts the cell. The flags report that, so it is not an error too.
    let interrupted =
        (result.timed_out || result.cancelled) && cell.error_name == "KeyboardInterrupt";
    let error = (!cell.error_name.is_empty() && !interrupted).then_some(api::PythonError {
        name: cell.error_name,
        message: cell.error_message,
        traceback: cell.traceback,
    });
    let display = |Display { media_type, data }| api::Display { media_type, data };
    api::RunPythonResponse {
        stdout,
        stderr,
        result: cell.value,
        blocked_requests: Vec::new(),
        error,
        timed_out: result.timed_out,
        truncated,
        cancelled: result.cancelled,
        interpreter_restarted: result.restarted,
        exceeded: limit(result.exceeded()).into(),
        displays: displays.into_iter().map(display).collect(),
        execution_id,
    }
}

fn limit(limit: Limit) -> api::Limit {
    match limit {
        Limit::None => api::Limit::Unspecified,
        Limit::Memory => api::Limit::Memory,
        Limit::Processes => api::Limit::Processes,
        Limit::Disk => api::Limit::Disk,
    }
}

fn output(result: &ExecutionResult) -> ([String; 2], bool) {
    let (stdout, stdout_cut) = text(&result.stdout);
    let (stderr, stderr_cut) = text(&result.stderr);
    ([stdout, stderr], stdout_cut || stderr_cut)
}

/// The output as text, and whether its middle was left out. The limit applies after decoding, since
/// each invalid byte becomes three.
fn text(Excerpt { head, omitted, tail }: &Excerpt) -> (String, bool) {
    let beginning = String::from_utf8_lossy(head);
    if *omitted == 0 && beginning.len() <= 2 * EXCERPT_END {
        return (beginning.into_owned(), false);
    }
    let end = if *omitted == 0 { beginning.clone() } else { String::from_utf8_lossy(tail) };
    let length = omitted.saturating_add((head.len() + tail.len()) as u64);
    let gap = format!("\n[the middle of these {length} bytes is left out]\n");
    // Trimming to fit the note also removes any character that the guest's truncation split.
    let keep = EXCERPT_END - gap.len();
    let beginning = &beginning[..beginning.floor_char_boundary(keep)];
    let end = &end[end.ceil_char_boundary(end.len().saturating_sub(keep))..];
    ([beginning, &gap, end].concat(), true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncation_inside_a_character_leaves_no_replacement_character() {
        let bytes = "€".repeat(EXCERPT_END).into_bytes();
        let head = bytes[..EXCERPT_END].into();
        let tail = bytes[2 * EXCERPT_END..].into();
        let (text, cut) = text(&Excerpt { head, omitted: EXCERPT_END as u64, tail });
        assert!(cut && text.len() <= 2 * EXCERPT_END);
        assert_eq!(text.trim_matches('€'), "\n[the middle of these 1572864 bytes is left out]\n");
    }

    #[test]
    fn bytes_that_grow_when_replaced_stay_within_the_limit() {
        let (text, cut) =
            text(&Excerpt { head: vec![0xFF; 2 * EXCERPT_END], ..Excerpt::default() });
        assert!(cut && text.len() <= 2 * EXCERPT_END);
    }
}
