//! Formats the result of a command or cell for the model.

use berth_api::sandbox::v1::{BlockedRequest, ExecResponse, Limit, RunPythonResponse};
use berth_machine::ToolOutput;
use berth_shared::egress::advice;

use super::Call;

pub const CANCELLED: &str =
    "Cancelled: it was stopped before it finished. Check what it did before repeating it.";
const SHELL_RESTARTED: &str = "The shell was restarted: functions, options and unexported variables \
    are reset. Define again any that you need.";
const SHELL_TAKEN_OVER: &str = "An earlier command still had the shell, so this and later commands run \
    in a new one, with the directory and exported variables from before that command. Repeat any \
    cd, export or definition that you need.";

pub fn describe_command(call: &Call<'_>, result: ExecResponse) -> ToolOutput {
    let job = call.run.job.as_ref().map(|job| job.number);
    let (ending, is_error) = match (cut_short(call, result.timed_out, result.cancelled), job) {
        (_, Some(job)) if result.cancelled && call.stops_job() => {
            (Some(format!("Job {job} was stopped.")), false)
        }
        (Some(why), _) => (Some(why), true),
        (None, Some(job)) => {
            let ending = format!("Job {job} has ended with exit code {}.", result.exit_code);
            (Some(ending), result.exit_code != 0)
        }
        (None, None) if result.exit_code == 0 => (None, false),
        (None, None) => (Some(format!("Exit code {}.", result.exit_code)), true),
    };
    let shell = if result.took_over { SHELL_TAKEN_OVER } else { SHELL_RESTARTED };
    let notes = [ending, exceeded(result.exceeded()), result.shell_restarted.then(|| shell.into())];
    ToolOutput {
        text: compose(
            [result.stdout, labelled("stderr", result.stderr)],
            notes.into_iter().chain(result.blocked_requests.iter().map(advice).map(Some)),
        ),
        is_error,
        ..Default::default()
    }
}

/// What a cell or command that is still running has printed.
pub fn describe_progress([stdout, stderr]: [String; 2], blocked: &[BlockedRequest]) -> ToolOutput {
    let notes = blocked.iter().map(advice).map(Some);
    ToolOutput::ok(compose([stdout, labelled("stderr", stderr)], notes))
}

pub async fn describe_cell(call: &Call<'_>, result: RunPythonResponse) -> ToolOutput {
    let cut_short = cut_short(call, result.timed_out, result.cancelled);
    let is_error = result.error.is_some() || cut_short.is_some();
    let mut notes = vec![
        cut_short,
        exceeded(result.exceeded()),
        result.interpreter_restarted.then(|| {
            "The Python interpreter was restarted: its variables and imports are reset. Run again the \
             code that made those that you need.".into()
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
    if !timed_out {
        return cancelled.then(|| CANCELLED.into());
    }
    let limit = call.run.timeout.map(|it| format!(" after {}", humantime::format_duration(it)));
    let limit = limit.unwrap_or_default();
    Some(format!("Timed out{limit} and was stopped. If it needs longer, pass a larger timeout_ms."))
}

fn exceeded(limit: Limit) -> Option<String> {
    let (what, advice) = match limit {
        Limit::Unspecified => return None,
        Limit::Memory => ("memory", "Work on less data at a time, or stop other jobs."),
        Limit::Processes => ("processes", "Run fewer at once, or stop other jobs."),
        Limit::Disk => ("disk space", "Delete files that you no longer need."),
    };
    Some(format!("The sandbox ran out of {what}. {advice}"))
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
