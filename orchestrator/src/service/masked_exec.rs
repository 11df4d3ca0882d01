//! A client's command in a session's sandbox, with the secrets in its output turned to stars.

use async_stream::try_stream;
use berth_api::v1::exec_response::Update;
use berth_api::v1::{ExecOutput, ExecRequest, ExecResponse};
use futures::TryStreamExt;

use super::{Api, Result, Updates, sessions, workspace};
use crate::secrets::{Flow, Secrets};
use crate::service::access::Caller;

/// Ends the error output, so that nobody takes a masked stream for the command's exact bytes.
const MASKED: &str = "\n[berth: secrets in this output were replaced by *; \
    for the exact bytes, write them to a file and download it with `berth cp`]\n";

pub async fn run(api: &Api, caller: Caller, request: ExecRequest) -> Result<Updates<ExecResponse>> {
    let session = sessions::find(api, &caller.tenant, &request.session_id).await?.key;
    let mask = Secrets::of(&api.runtime, &session).await?.mask;
    let mut responses = workspace::exec(api, caller, request).await?;
    let (mut stdout, mut stderr) = (Flow::default(), Flow::default());
    let output = |data: Vec<u8>| ExecOutput { data: data.into() };
    Ok(Box::pin(try_stream! {
        while let Some(response) = responses.try_next().await? {
            let updates = match response.update {
                Some(Update::Stdout(more)) => vec![Update::Stdout(output(stdout.push(&mask, &more.data)))],
                Some(Update::Stderr(more)) => vec![Update::Stderr(output(stderr.push(&mask, &more.data)))],
                Some(Update::Result(mut result)) => {
                    mask.stars(&mut result.stdout);
                    mask.stars(&mut result.stderr);
                    let (last_out, mut last_err) = (stdout.finish(&mask), stderr.finish(&mask));
                    if stdout.has_masked() || stderr.has_masked() {
                        last_err.extend(MASKED.bytes());
                        result.stderr += MASKED;
                    }
                    vec![Update::Stdout(output(last_out)), Update::Stderr(output(last_err)), Update::Result(result)]
                }
                None => continue,
            };
            for update in updates {
                if !matches!(&update, Update::Stdout(more) | Update::Stderr(more) if more.data.is_empty()) {
                    yield ExecResponse { update: Some(update) };
                }
            }
        }
    }))
}
