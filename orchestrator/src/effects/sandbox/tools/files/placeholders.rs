//! Turns secret placeholders back into secrets in a `write` or `edit`. A placeholder is restored
//! only from the file being changed, so a secret never reaches a new place.

use berth_api::sandbox::v1::ReadFileRequest;
use berth_machine::features::placeholders;
use berth_machine::{CallEnd, ToolOutput};
use tonic::Code;

use crate::effects::sandbox::tools::{Call, execute};
use crate::fleet::CallError;

/// How far into a file to look for secrets. This is the largest file that `edit` accepts.
const MAX_FILE_BYTES: usize = 32 << 20;

/// Calls `send` with the placeholders in `texts` restored. `send` returns the tool result's text.
pub async fn restored<const N: usize, F>(
    call: &Call<'_>,
    path: &str,
    texts: [&str; N],
    send: impl FnOnce([String; N]) -> F,
) -> Result<CallEnd, CallError>
where
    F: Future<Output = Result<String, CallError>>,
{
    let ran = |report: String| CallEnd::Ran(ToolOutput::ok(report));
    if texts.iter().all(|text| placeholders::find(text).next().is_none()) {
        return send(texts.map(String::from)).await.map(ran);
    }
    let content = content(call, path).await?;
    let refusal = match call.job.secrets.mask.restore(texts, &String::from_utf8_lossy(&content)) {
        Ok(restored) => return send(restored).await.map(ran),
        Err(refusal) => CallEnd::not_run(refusal.to_string()),
    };
    if call.job.is_first {
        return Ok(refusal);
    }
    // An earlier driver may have made the call, which could have removed the secret from the file.
    // Cancel the execution first: sending it again then starts nothing, and only fetches the
    // earlier result if there is one.
    execute::kill(call).await?;
    match send(texts.map(String::from)).await {
        Ok(_) => Ok(ran(format!("Changed {path}."))),
        Err(CallError::Refused(status)) if status.code() == Code::Cancelled => Ok(refusal),
        Err(error) => Err(error),
    }
}

/// Empty if the file does not exist. These reads do not count towards [`Call::sent`].
async fn content(call: &Call<'_>, path: &str) -> Result<Vec<u8>, CallError> {
    let mut content = Vec::new();
    loop {
        let request = ReadFileRequest {
            sandbox_id: call.run.sandbox.sandbox_id.clone(),
            path: path.into(),
            offset: content.len() as i64,
            limit: 0,
        };
        let read = call.tools.sandboxes.call(
            call.job,
            &call.run.sandbox.node,
            request,
            |mut client, request| async move { client.read_file(request).await },
        );
        let piece = match read.await {
            Err(error) if is_missing(&error) => return Ok(Vec::new()),
            piece => piece?,
        };
        content.extend_from_slice(&piece.data);
        let has_ended = piece.data.is_empty() || content.len() as i64 >= piece.size_bytes;
        if has_ended || content.len() >= MAX_FILE_BYTES {
            return Ok(content);
        }
    }
}

/// Both are `NOT_FOUND`, but a missing sandbox has a reason and a missing file has none.
fn is_missing(error: &CallError) -> bool {
    error.reason().is_none()
        && matches!(error, CallError::Refused(status) if status.code() == Code::NotFound)
}
