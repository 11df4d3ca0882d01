//! `write`, `edit`, `glob` and `grep`.

use berth_api::sandbox::v1::{EditFileRequest, GlobRequest, GrepRequest, WriteFileRequest};
use berth_machine::ToolOutput;

use super::Call;
use crate::fleet::CallError;

pub async fn write(call: &Call, path: &str, content: &str) -> Result<ToolOutput, CallError> {
    let request = WriteFileRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.run.execution_id.clone(),
        boot_id: call.run.boot_id.clone(),
        lease: call.job.lease(),
        path: path.into(),
        data: content.to_owned().into(),
        ..Default::default()
    };
    call.send(request, |mut client, request| async move { client.write_file(request).await })
        .await?;
    Ok(ToolOutput::ok(format!("Wrote {} bytes to {path}.", content.len())))
}

pub async fn edit(
    call: &Call,
    path: &str,
    old: &str,
    new: &str,
    replace_all: bool,
) -> Result<ToolOutput, CallError> {
    let request = EditFileRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        execution_id: call.run.execution_id.clone(),
        boot_id: call.run.boot_id.clone(),
        lease: call.job.lease(),
        path: path.into(),
        old_text: old.into(),
        new_text: new.into(),
        replace_all,
    };
    let edited = call
        .send(request, |mut client, request| async move { client.edit_file(request).await })
        .await?;
    Ok(ToolOutput::ok(format!(
        "Replaced {} occurrence(s) in {path}.",
        edited.into_inner().replacements
    )))
}

pub async fn glob(call: &Call, pattern: &str, path: String) -> Result<ToolOutput, CallError> {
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

pub async fn grep(call: &Call, pattern: &str, path: String) -> Result<ToolOutput, CallError> {
    let request = GrepRequest {
        sandbox_id: call.run.sandbox.sandbox_id.clone(),
        pattern: pattern.into(),
        path,
    };
    let found = call
        .send(request, |mut client, request| async move { client.grep(request).await })
        .await?
        .into_inner();
    let lines = found
        .matches
        .into_iter()
        .map(|found| format!("{}:{}:{}", found.path, found.line_number, found.line));
    Ok(listing(lines.collect(), found.truncated))
}

fn listing(mut lines: Vec<String>, truncated: bool) -> ToolOutput {
    if truncated {
        lines.push("[There are more matches; narrow the search.]".into());
    }
    ToolOutput::ok(if lines.is_empty() { "[No matches.]".into() } else { lines.join("\n") })
}
