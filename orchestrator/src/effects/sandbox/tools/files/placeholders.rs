//! Turns secret placeholders back into secrets in a `write` or `edit`. A placeholder is restored
//! only from the file being changed, so a secret never reaches a new place.

use berth_machine::features::placeholders;
use berth_machine::{CallEnd, ToolOutput};
use tonic::Code;

use super::inspect;
use crate::effects::sandbox::tools::{Call, execute};
use crate::fleet::CallError;

/// Calls `send` with the placeholders in `texts` restored. `send` returns the tool result's text.
pub async fn restored<F>(
    call: &Call<'_>,
    path: &str,
    texts: &[&str],
    send: impl FnOnce(Vec<String>) -> F,
) -> Result<CallEnd, CallError>
where
    F: Future<Output = Result<String, CallError>>,
{
    let ran = |report: String| CallEnd::Ran(ToolOutput::ok(report));
    let unchanged = || Vec::from_iter(texts.iter().copied().map(String::from));
    if texts.iter().all(|text| placeholders::find(text).next().is_none()) {
        return send(unchanged()).await.map(ran);
    }
    let content = inspect::text(call, path).await?;
    let refusal = match call.job.secrets.mask.restore(texts, &content) {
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
    match send(unchanged()).await {
        Ok(_) => Ok(ran(format!("Changed {path}."))),
        Err(CallError::Refused(status)) if status.code() == Code::Cancelled => Ok(refusal),
        Err(error) => Err(error),
    }
}
