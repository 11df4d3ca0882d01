//! Writes a session's files into its sandbox, as the sandbox's user, and removes those that were
//! taken back. One file's failure does not stop the others.

use async_stream::stream;
use berth_api::sandbox::v1::{RemoveFileRequest, StatFileRequest, UploadRequest};
use berth_api::v1::{FileResource, ResourcesMounted};
use berth_machine::features::resources::{Change, Work, WorkResult, fallback, moved_note};
use berth_machine::{EffectResult, Location};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use tokio::sync::oneshot;
use tonic::{Code, Status};

use super::SandboxClient;
use crate::effects::Job;
use crate::fleet::{CallError, Client};
use crate::store::{self, Files};

const MAX_REPORTED_ERRORS: usize = 10;

pub struct Mounts {
    sandboxes: SandboxClient,
    files: Files,
}

struct Target<'a> {
    mounts: &'a Mounts,
    job: &'a Job,
    sandbox: Location,
}

impl Mounts {
    pub fn new(sandboxes: &SandboxClient, files: &Files) -> Self {
        Self { sandboxes: sandboxes.clone(), files: files.clone() }
    }

    pub async fn perform(&self, job: &Job, Work { sandbox, changes }: Work) -> EffectResult {
        let target = Target { mounts: self, job, sandbox };
        let (mut moved, mut errors) = (Vec::new(), Vec::new());
        for change in &changes {
            let (path, result) = match change {
                Change::Remove { path } => (path, target.remove(path).await.map(|()| None)),
                Change::Write { path, file, keep_existing } => {
                    (path, target.place(path, file, *keep_existing).await)
                }
            };
            match result {
                Ok(note) => moved.extend(note),
                Err(error) => {
                    errors.push(format!("{path}: {error}"));
                    // The others would each wait as long for the node.
                    if matches!(error, CallError::Away(_)) {
                        break;
                    }
                }
            }
        }
        errors.truncate(MAX_REPORTED_ERRORS);
        WorkResult(ResourcesMounted { error: errors.join("\n"), moved }).into()
    }
}

impl Target<'_> {
    /// Returns a note for the model if the file had to go elsewhere.
    async fn place(
        &self,
        path: &str,
        file: &FileResource,
        keep_existing: bool,
    ) -> Result<Option<String>, CallError> {
        let other = fallback(path);
        if keep_existing && (self.exists(path).await? || self.exists(&other).await?) {
            return Ok(None);
        }
        match self.write(path, file).await {
            Err(CallError::Refused(status)) if is_forbidden(&status) => {
                self.write(&other, file).await?;
                Ok(Some(moved_note(path)))
            }
            written => written.map(|()| None),
        }
    }

    async fn exists(&self, path: &str) -> Result<bool, CallError> {
        let request =
            StatFileRequest { sandbox_id: self.sandbox.sandbox_id.clone(), path: path.into() };
        let stat = |mut client: Client, request| async move { client.stat_file(request).await };
        match self.mounts.sandboxes.call(self.job, &self.sandbox.node, request, stat).await {
            Err(CallError::Refused(status)) if is_absent(&status) || is_forbidden(&status) => {
                Ok(false)
            }
            found => found.map(|_| true),
        }
    }

    async fn remove(&self, path: &str) -> Result<(), CallError> {
        let sandbox_id = self.sandbox.sandbox_id.clone();
        let request = RemoveFileRequest { sandbox_id, path: path.into(), ..Default::default() };
        let remove = |mut client: Client, request| async move { client.remove_file(request).await };
        match self.mounts.sandboxes.call(self.job, &self.sandbox.node, request, remove).await {
            Err(CallError::Refused(status)) if is_absent(&status) || is_forbidden(&status) => {
                Ok(())
            }
            removed => removed.map(drop),
        }
    }

    async fn write(&self, path: &str, file: &FileResource) -> Result<(), CallError> {
        let upload = |mut client: Client| {
            let sandbox_id = self.sandbox.sandbox_id.clone();
            let header = UploadRequest { sandbox_id, path: path.into(), ..Default::default() };
            let chunks = self.mounts.files.read(&file.content_id, file.size_bytes);
            let (report_failure, failure) = oneshot::channel();
            let request = self.job.request(messages(header, chunks, report_failure));
            async move {
                tokio::select! {
                    uploaded = client.upload(request) => uploaded,
                    Ok(error) = failure => Err(Status::data_loss(error.to_string())),
                }
            }
        };
        self.mounts.sandboxes.fleet().call(&self.sandbox.node, upload).await.map(drop)
    }
}

/// If the store fails, this reports it and never ends, since a part would then look like the whole.
fn messages(
    header: UploadRequest,
    mut chunks: BoxStream<'static, store::Result<Bytes>>,
    report_failure: oneshot::Sender<store::Error>,
) -> impl Stream<Item = UploadRequest> + Send + 'static {
    stream! {
        yield header;
        loop {
            match chunks.next().await {
                Some(Ok(data)) => yield UploadRequest { data, ..Default::default() },
                Some(Err(error)) => break drop(report_failure.send(error)),
                None => return,
            }
        }
        std::future::pending::<()>().await;
    }
}

fn is_absent(status: &Status) -> bool {
    status.code() == Code::NotFound
        && berth_shared::status::reason(status).as_deref()
            != Some(berth_shared::reason::SANDBOX_NOT_FOUND)
}

fn is_forbidden(status: &Status) -> bool {
    status.code() == Code::PermissionDenied
}
