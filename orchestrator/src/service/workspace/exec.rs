//! `Exec`: a client's command in a session's sandbox, with each byte of a secret in its output
//! replaced by `*`.

use std::sync::Arc;
use std::time::Duration;

use async_stream::try_stream;
use berth_api::v1::exec_response::Update;
use berth_api::v1::{ExecOutput, ExecRequest, ExecResponse, SessionState};
use futures::TryStreamExt;
use tokio::time::timeout;

use super::command;
use crate::ids::SessionKey;
use crate::secrets::{Flow, Mask};
use crate::service::{Caller, Result, Role, Service, Updates};
use crate::store::StoredSession;

/// The longest that a command waits for an upload to be saved.
const UPLOAD_WAIT: Duration = Duration::from_secs(10);

/// Appended to the error output, so that nobody mistakes masked output for the exact bytes.
const MASKED: &str = "\n[berth: secrets in this output were replaced by *; \
    for the exact bytes, write them to a file and download it with `berth cp`]\n";

pub async fn exec(
    service: &Service,
    caller: Caller,
    request: ExecRequest,
) -> Result<Updates<ExecResponse>> {
    let tenant = caller.authorize(Role::Run)?;
    let session = service.find_session(&tenant, &request.session_id).await?;
    wait_for_upload(service, &session).await?;
    let session = session.key;
    let mask = service.secrets.for_session(&session).await?.mask;
    let mut masker = OutputMasker { mask, stdout: Flow::default(), stderr: Flow::default() };
    let mut updates = command::run(service, session, request).await?;
    Ok(Box::pin(try_stream! {
        while let Some(update) = updates.try_next().await? {
            for update in masker.push(update) {
                yield ExecResponse { update: Some(update) };
            }
        }
    }))
}

pub(super) async fn wait_for_upload(service: &Service, session: &StoredSession) -> Result<()> {
    // During a turn, no checkpoint is taken.
    if session.summary.state() == SessionState::Running {
        return Ok(());
    }
    timeout(UPLOAD_WAIT, upload_saved(service, &session.key)).await.unwrap_or(Ok(()))
}

/// Completes once a checkpoint has the latest upload. A command that changed its files sooner would
/// leave nothing to compare them with.
async fn upload_saved(service: &Service, session: &SessionKey) -> Result<()> {
    let mut updates = service.store.bus().watch_session(&session.id, false);
    while service.store.checkpoints().is_saving_upload(&session.id).await? {
        service.while_serving(updates.next()).await?;
    }
    Ok(())
}

/// Masks both output streams. It buffers bytes that may be the start of a secret.
struct OutputMasker {
    mask: Arc<Mask>,
    stdout: Flow,
    stderr: Flow,
}

impl OutputMasker {
    /// Returns the updates that can be sent now.
    fn push(&mut self, update: Update) -> Vec<Update> {
        let Self { mask, stdout, stderr } = self;
        let (out, err, result) = match update {
            Update::Stdout(output) => (stdout.push(mask, &output.data), Vec::new(), None),
            Update::Stderr(output) => (Vec::new(), stderr.push(mask, &output.data), None),
            Update::Result(mut result) => {
                mask.stars(&mut result.stdout);
                mask.stars(&mut result.stderr);
                let out = stdout.finish(mask);
                let mut err = stderr.finish(mask);
                if stdout.has_masked() || stderr.has_masked() {
                    err.extend(MASKED.bytes());
                    result.stderr += MASKED;
                }
                (out, err, Some(result))
            }
        };
        let output = |data: Vec<u8>| (!data.is_empty()).then(|| ExecOutput { data: data.into() });
        [
            output(out).map(Update::Stdout),
            output(err).map(Update::Stderr),
            result.map(Update::Result),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}
