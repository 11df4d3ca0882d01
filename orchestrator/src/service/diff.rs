//! A session's work on its repository, as a patch.

use std::time::Duration;

use async_stream::try_stream;
use berth_api::v1::exec_response::Update;
use berth_api::v1::{ExecOutput, ExecRequest, GetDiffRequest, GetDiffResponse};
use berth_shared::duration;
use berth_shared::status::with_reason;
use futures::TryStreamExt;
use tonic::Code;

use super::{Api, Result, Updates, sessions, workspace};
use crate::secrets::{self, Secrets};
use crate::service::access::Caller;

const SCRIPT: &str = include_str!("diff.sh");
const TIMEOUT: Duration = Duration::from_secs(10 * 60);

pub async fn get(
    api: &Api,
    caller: Caller,
    GetDiffRequest { session_id }: GetDiffRequest,
) -> Result<Updates<GetDiffResponse>> {
    let session = sessions::find(api, &caller.tenant, &session_id).await?.key;
    if secrets::created(&api.runtime, &session.id).await?.repository.is_none() {
        let message =
            "session_id: the session did not start from a repository; download its files instead";
        return Err(with_reason(Code::FailedPrecondition, "NO_REPOSITORY", message));
    }
    let mask = Secrets::of(&api.runtime, &session).await?.mask;
    let (command, timeout) = (format!("(\n{SCRIPT})"), Some(duration::to_proto(TIMEOUT)));
    let exec = ExecRequest { session_id, command, timeout, ..Default::default() };
    let mut updates = workspace::exec(api, caller, exec).await?;
    Ok(Box::pin(try_stream! {
        let (mut sent, mut errors, mut is_whole) = (0, String::new(), false);
        while let Some(response) = updates.try_next().await? {
            match response.update {
                Some(Update::Stdout(ExecOutput { data })) => {
                    sent += data.len();
                    yield GetDiffResponse { data };
                }
                Some(Update::Result(result)) => {
                    let size = result.stderr.lines().last().and_then(|size| size.trim().parse().ok());
                    (is_whole, errors) = (result.exit_code == 0 && size == Some(sent), result.stderr);
                }
                Some(Update::Stderr(_)) | None => {}
            }
        }
        if !is_whole {
            mask.text(&mut errors);
            let message = format!("git made no whole patch: {}. The sandbox needs git, and the workspace its .git folder", errors.trim());
            Err(with_reason(Code::FailedPrecondition, "DIFF_FAILED", message))?;
        }
    }))
}
