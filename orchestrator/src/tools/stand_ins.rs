//! Puts secrets back in place of their stand-ins, in a `write` or `edit` of the file that holds them.

use berth_api::sandbox::v1::ReadFileRequest;
use berth_machine::{CallEnd, ToolOutput, stand_in};
use tonic::Code;

use super::{Call, execute};
use crate::fleet::CallError;

/// How far into a file secrets are looked for, which is as much as `edit` takes.
const MAX_FILE_BYTES: usize = 32 << 20;

/// Has `send` make the call with `texts` restored. It returns the result's text.
pub async fn restored<const N: usize, F>(
    call: &Call,
    path: &str,
    texts: [&str; N],
    send: impl FnOnce([String; N]) -> F,
) -> Result<CallEnd, CallError>
where
    F: Future<Output = Result<String, CallError>>,
{
    let ran = |report: String| CallEnd::Ran(ToolOutput::ok(report));
    if texts.iter().all(|text| stand_in::find(text).next().is_none()) {
        return send(texts.map(String::from)).await.map(ran);
    }
    let content = content(call, path).await?;
    let refusal = match call.job.secrets().mask.restore(texts, &String::from_utf8_lossy(&content)) {
        Ok(restored) => return send(restored).await.map(ran),
        Err(refusal) => CallEnd::not_run(refusal),
    };
    if call.job.is_first {
        return Ok(refusal);
    }
    // An earlier driver may have made the call, and so taken the secret out of the file. After a
    // cancel, sending it again starts nothing and only fetches any earlier result.
    execute::kill(call).await?;
    match send(texts.map(String::from)).await {
        Ok(_) => Ok(ran(format!("Changed {path}."))),
        Err(CallError::Refused(status)) if status.code() == Code::Cancelled => Ok(refusal),
        Err(error) => Err(error),
    }
}

/// Empty if there is no such file. These reads do not count as sendings of the call.
async fn content(call: &Call, path: &str) -> Result<Vec<u8>, CallError> {
    let mut content = Vec::new();
    loop {
        let request = ReadFileRequest {
            sandbox_id: call.run.sandbox.sandbox_id.clone(),
            path: path.into(),
            offset: content.len() as i64,
            limit: 0,
        };
        let read =
            call.job.call(&call.run.sandbox.node, request, |mut client, request| async move {
                client.read_file(request).await
            });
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

/// A missing sandbox has a reason, and a missing file has none.
fn is_missing(error: &CallError) -> bool {
    error.reason().is_none()
        && matches!(error, CallError::Refused(status) if status.code() == Code::NotFound)
}
