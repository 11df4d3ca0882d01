//! The patch of a session whose clone is in no snapshot, as for those that 0.1.0 cloned. Git makes
//! it, in the session's sandbox. The stream fails if the patch is incomplete.

use std::time::Duration;

use async_stream::try_stream;
use berth_api::v1::exec_response::Update;
use berth_api::v1::{ExecOutput, ExecRequest, GetDiffResponse};
use berth_shared::duration;
use futures::TryStreamExt;

use crate::ids::SessionKey;
use crate::service::workspace::command;
use crate::service::{Error, Result, Service, Updates};

const SCRIPT: &str = include_str!("git.sh");
const TIMEOUT: Duration = Duration::from_secs(10 * 60);

pub async fn diff(service: &Service, session: SessionKey) -> Result<Updates<GetDiffResponse>> {
    let mask = service.secrets.for_session(&session).await?.mask;
    let script = ExecRequest {
        command: format!("(\n{SCRIPT})"),
        timeout: Some(duration::to_proto(TIMEOUT)),
        ..Default::default()
    };
    let mut updates = command::run(service, session, script).await?;
    Ok(Box::pin(try_stream! {
        let mut sent = 0;
        while let Some(update) = updates.try_next().await? {
            match update {
                Update::Stdout(ExecOutput { data }) => {
                    sent += data.len();
                    yield GetDiffResponse { data, left_out: Vec::new() };
                }
                Update::Stderr(_) => {}
                Update::Result(mut result) => {
                    if result.exit_code != 0 || reported_size(&result.stderr) != Some(sent) {
                        mask.text(&mut result.stderr);
                        Err(Error::DiffFailed(result.stderr.trim().into()))?;
                    }
                }
            }
        }
    }))
}

/// The size of the patch, which the script prints as the last line of its error output.
fn reported_size(stderr: &str) -> Option<usize> {
    stderr.lines().last()?.trim().parse().ok()
}
