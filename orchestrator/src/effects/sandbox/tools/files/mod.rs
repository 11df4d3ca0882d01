//! The file tools.

mod placeholders;
mod read;

use berth_api::sandbox::v1::{
    EditFileRequest, GlobRequest, GrepMatch, GrepRequest, WriteFileRequest,
};
use berth_machine::tools::files::FileCall;
use berth_machine::{CallEnd, ToolOutput};

use super::Call;
use crate::fleet::CallError;

/// The mark that the sandbox puts where it has truncated a long line.
const CUT: char = '…';

pub async fn run(call: &Call<'_>, file_call: &FileCall) -> Result<CallEnd, CallError> {
    let output = match file_call {
        FileCall::Read { file_path, view_range } => read::file(call, file_path, *view_range).await,
        FileCall::Write { file_path, content } => return write(call, file_path, content).await,
        FileCall::Edit { file_path, old_string, new_string, replace_all } => {
            return edit(call, file_path, old_string, new_string, replace_all.unwrap_or(false))
                .await;
        }
        FileCall::Glob { pattern, path } => {
            glob(call, pattern, path.clone().unwrap_or_default()).await
        }
        FileCall::Grep { pattern, path } => {
            grep(call, pattern, path.clone().unwrap_or_default()).await
        }
    };
    output.map(CallEnd::Ran)
}

async fn write(call: &Call<'_>, path: &str, content: &str) -> Result<CallEnd, CallError> {
    placeholders::restored(call, path, [content], |[content]| async move {
        let report = format!("Wrote {} bytes to {path}.", content.len());
        let request = WriteFileRequest {
            sandbox_id: call.run.sandbox.sandbox_id.clone(),
            execution_id: call.run.execution_id.clone(),
            boot_id: call.run.boot_id.clone(),
            lease: call.job.lease(),
            path: path.into(),
            data: content.into(),
            ..Default::default()
        };
        call.send(request, |mut client, request| async move { client.write_file(request).await })
            .await?;
        Ok(report)
    })
    .await
}

async fn edit(
    call: &Call<'_>,
    path: &str,
    old: &str,
    new: &str,
    replace_all: bool,
) -> Result<CallEnd, CallError> {
    placeholders::restored(call, path, [old, new], |[old_text, new_text]| async move {
        let request = EditFileRequest {
            sandbox_id: call.run.sandbox.sandbox_id.clone(),
            execution_id: call.run.execution_id.clone(),
            boot_id: call.run.boot_id.clone(),
            lease: call.job.lease(),
            path: path.into(),
            old_text,
            new_text,
            replace_all,
        };
        let edited = call
            .send(request, |mut client, request| async move { client.edit_file(request).await })
            .await?;
        Ok(format!("Replaced {} occurrence(s) in {path}.", edited.into_inner().replacements))
    })
    .await
}

async fn glob(call: &Call<'_>, pattern: &str, path: String) -> Result<ToolOutput, CallError> {
    let request = GlobRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        pattern: pattern.into(),
        path,
    };
    let found = call
        .send(request, |mut client, request| async move { client.glob(request).await })
        .await?
        .into_inner();
    Ok(listing(found.paths, found.truncated))
}

async fn grep(call: &Call<'_>, pattern: &str, path: String) -> Result<ToolOutput, CallError> {
    let request = GrepRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        pattern: pattern.into(),
        path,
    };
    let found = call
        .send(request, |mut client, request| async move { client.grep(request).await })
        .await?
        .into_inner();
    let place = |found: &GrepMatch| format!("{}:{}:", found.path, found.line_number);
    let exact = found.matches.iter().map(|found| place(found) + &found.line);
    let mut output = listing(exact.collect(), found.truncated);
    // Neighbouring lines are masked together, since a secret may span them.
    let neighbours = found.matches.chunk_by(|one, next| {
        one.path == next.path && one.line_number.saturating_add(1) == next.line_number
    });
    let mut shown = Vec::new();
    for matches in neighbours {
        let lines = Vec::from_iter(matches.iter().map(|found| found.line.as_str()));
        let masked = call.job.secrets.mask.lines(&lines, CUT);
        shown.extend(matches.iter().zip(masked).map(|(found, line)| place(found) + &line));
    }
    call.set_masked_text(&mut output, listing(shown, found.truncated).text);
    Ok(output)
}

fn listing(mut lines: Vec<String>, truncated: bool) -> ToolOutput {
    if truncated {
        lines.push("[There are more matches; narrow the search.]".into());
    }
    ToolOutput::ok(if lines.is_empty() { "[No matches.]".into() } else { lines.join("\n") })
}
