//! Formats the result of a command or cell for the model.

use berth_api::sandbox::v1::{ExecResponse, Limit, RunPythonResponse};
use berth_machine::ToolOutput;
use berth_shared::egress::advice;

use super::Call;

pub fn describe_command(call: &Call<'_>, result: ExecResponse) -> ToolOutput {
    let cut_short = cut_short(call, result.timed_out, result.cancelled);
    let notes = [
        cut_short.clone().or_else(|| {
            (result.exit_code != 0).then(|| format!("Exit code {}.", result.exit_code))
        }),
        exceeded(result.exceeded()),
        result.shell_restarted.then(|| {
            "The shell was restarted: functions, options and unexported variables are reset.".into()
        }),
    ];
    let is_error = result.exit_code != 0 || cut_short.is_some();
    ToolOutput {
        text: compose(
            [result.stdout, labelled("stderr", result.stderr)],
            notes.into_iter().chain(result.blocked_requests.iter().map(advice).map(Some)),
        ),
        is_error,
        ..Default::default()
    }
}

/// What a cell that is still running has printed.
pub fn describe_progress([stdout, stderr]: [String; 2]) -> ToolOutput {
    ToolOutput::ok(compose([stdout, labelled("stderr", stderr)], []))
}

pub async fn describe_cell(call: &Call<'_>, result: RunPythonResponse) -> ToolOutput {
    let cut_short = cut_short(call, result.timed_out, result.cancelled);
    let is_error = result.error.is_some() || cut_short.is_some();
    let mut notes = vec![
        cut_short,
        exceeded(result.exceeded()),
        result.interpreter_restarted.then(|| {
            "The Python interpreter was restarted: its variables and imports are reset.".into()
        }),
    ];
    let mut images = Vec::new();
    for display in
        result.displays.into_iter().filter(|display| display.media_type.starts_with("image/"))
    {
        match call.tools.images.save(&call.job.session, display.data, images.len()).await {
            Ok(image) => images.push(image),
            Err(problem) => notes.push(Some(format!("An image is not shown: {problem}."))),
        }
    }
    notes.extend(result.blocked_requests.iter().map(advice).map(Some));
    let error = result.error.map(|error| {
        if error.traceback.is_empty() {
            format!("{}: {}", error.name, error.message)
        } else {
            error.traceback
        }
    });
    let parts = [
        result.stdout,
        labelled("stderr", result.stderr),
        result.result,
        error.unwrap_or_default(),
    ];
    ToolOutput { text: compose(parts, notes), images, is_error, ..Default::default() }
}

fn cut_short(call: &Call<'_>, timed_out: bool, cancelled: bool) -> Option<String> {
    let limit = humantime::format_duration(call.run.timeout);
    match (timed_out, cancelled) {
        (true, _) => {
            Some(format!("Timed out after {limit} and was stopped. Pass timeout_ms for longer."))
        }
        (false, true) => Some("Cancelled: it was stopped before it finished.".into()),
        (false, false) => None,
    }
}

fn exceeded(limit: Limit) -> Option<String> {
    let what = match limit {
        Limit::Unspecified => return None,
        Limit::Memory => "memory",
        Limit::Processes => "processes",
        Limit::Disk => "disk space",
    };
    Some(format!("The sandbox ran out of {what}."))
}

fn labelled(label: &str, text: String) -> String {
    if text.is_empty() { text } else { format!("[{label}]\n{text}") }
}

/// Each part starts on a line of its own. Notes come last, where truncation keeps them.
fn compose(
    parts: impl IntoIterator<Item = String>,
    notes: impl IntoIterator<Item = Option<String>>,
) -> String {
    let notes = notes.into_iter().flatten().map(|note| format!("[{note}]"));
    let joined =
        parts.into_iter().chain(notes).filter(|part| !part.is_empty()).reduce(|text, part| {
            let separator = if text.ends_with('\n') { "" } else { "\n" };
            text + separator + &part
        });
    joined.unwrap_or_else(|| "[No output.]".into())
}
