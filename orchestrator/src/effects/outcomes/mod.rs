//! Runs an outcome's checks where the agent cannot influence them.
//!
//! A temporary sandbox, the copy, starts from the outcome's baseline, including the home folder,
//! and receives only the agent's workspace. The ids of the copy and its executions are derived from
//! the effect, so the next driver re-attaches to them after a crash.

mod amend;
mod checks;

use std::sync::Arc;
use std::time::Duration;

use berth_api::sandbox::v1::{
    CreateSandboxRequest, DeleteSandboxRequest, DownloadRequest, ExecRequest, ExecResponse,
    GetSandboxRequest, UploadRequest,
};
use berth_api::v1::{Environment, Inspection};
use berth_machine::features::outcomes::{CopyTask, Origin, Work, WorkResult};
use berth_machine::tools::clip;
use berth_machine::{EffectResult, Location, SandboxFault};
use berth_shared::duration;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;
use tonic::Status;

use super::Job;
use super::sandbox::{SandboxClient, container_spec};
use crate::fleet::{CallError, Client, reason};
use crate::ids;
use crate::store::{self, Removal, RemovalTarget, Sessions};

const WORKSPACE: &str = "/workspace";
const HOME: &str = "/home/user";
const PREPARE_TIMEOUT: Duration = Duration::from_secs(600);
const DELETE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_OUTPUT_CHARACTERS: usize = 6_000;

/// Deletes a sandbox in the background.
pub type RemoveSandbox = Arc<dyn Fn(Removal) + Send + Sync>;

pub struct Outcomes {
    sandboxes: SandboxClient,
    sessions: Sessions,
    remove_sandbox: RemoveSandbox,
}

/// A running copy.
struct Copy<'a> {
    sandboxes: &'a SandboxClient,
    job: &'a Job,
    node: &'a str,
    id: &'a str,
    boot_id: String,
    /// The session's own sandbox.
    source: &'a Location,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    /// This node has no copy and will not create one, but another node might.
    #[error(transparent)]
    NodeUnavailable(CallError),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error(
        "the files that the outcome started from are no longer kept; \
         rewind to a turn that met its outcome, or start a new session"
    )]
    BaselineGone,
    #[error("the workspace could not be copied: {output}")]
    Script { output: String },
    #[error("the changed files could not be listed")]
    UnreadableChanges,
    #[error("the turn was stopped")]
    Cancelled,
}

impl Outcomes {
    pub fn new(
        sandboxes: &SandboxClient,
        sessions: &Sessions,
        remove_sandbox: RemoveSandbox,
    ) -> Self {
        Self { sandboxes: sandboxes.clone(), sessions: sessions.clone(), remove_sandbox }
    }

    pub async fn inspect(
        &self,
        job: &Job,
        inspect: Work,
        environment: Environment,
    ) -> EffectResult {
        let _running = self.remove_copy_if_session_is_deleted(job, &inspect);
        let create =
            |origin, time| Copy::create(&self.sandboxes, job, &inspect, origin, environment, time);
        let work = async {
            match &inspect.task {
                CopyTask::Check(origin, checks) => {
                    let time = checks.timeout * checks.commands.len() as u32;
                    checks::run(&create(origin, time).await?, checks).await
                }
                CopyTask::Amend { origin, files, snapshot_id } => {
                    let copy = create(origin, PREPARE_TIMEOUT).await?;
                    let changed_files = amend::run(&copy, files, snapshot_id).await?;
                    Ok(Inspection { changed_files, ..Default::default() })
                }
                CopyTask::Remove => {
                    self.remove_copy(job, &inspect).await;
                    Ok(Inspection::default())
                }
            }
        };
        match job.cancel.run_until_cancelled(work).await.unwrap_or(Err(Failure::Cancelled)) {
            Ok(inspection) => WorkResult(inspection).into(),
            Err(Failure::NodeUnavailable(error)) => {
                EffectResult::NotStarted(SandboxFault::Gone(error.to_string()))
            }
            Err(failure) => {
                WorkResult(Inspection { error: failure.to_string(), ..Default::default() }).into()
            }
        }
    }

    async fn remove_copy(&self, job: &Job, inspect: &Work) {
        let request = DeleteSandboxRequest { sandbox_id: inspect.sandbox_id.clone() };
        let deleted =
            self.sandboxes.call(job, &inspect.node, request, |mut client, request| async move {
                client.delete_sandbox(request).await
            });
        // If this fails, the copy is deleted when its lifetime ends.
        drop(tokio::time::timeout(DELETE_TIMEOUT, deleted).await);
    }

    /// A dropped effect leaves its copy for the next driver, but a deleted session will have none.
    /// The check is made when the returned guard is dropped.
    fn remove_copy_if_session_is_deleted(&self, job: &Job, inspect: &Work) -> oneshot::Sender<()> {
        let (guard, dropped) = oneshot::channel();
        let sessions = self.sessions.clone();
        let remove_sandbox = self.remove_sandbox.clone();
        let session = job.session.id.clone();
        let removal = Removal {
            tenant: job.session.tenant.clone(),
            name: inspect.sandbox_id.clone(),
            target: RemovalTarget::Sandbox { node: inspect.node.clone() },
        };
        tokio::spawn(async move {
            drop(dropped.await);
            if matches!(sessions.summary(&session).await, Err(store::Error::NoSession)) {
                remove_sandbox(removal);
            }
        });
        guard
    }
}

impl<'a> Copy<'a> {
    /// `time` is how long the copy is needed after it has its files.
    async fn create(
        sandboxes: &'a SandboxClient,
        job: &'a Job,
        Work { node, sandbox_id, .. }: &'a Work,
        origin: &'a Origin,
        environment: Environment,
        time: Duration,
    ) -> Result<Self, Failure> {
        let request = CreateSandboxRequest {
            sandbox_id: sandbox_id.clone(),
            snapshot_id: origin.baseline.clone().unwrap_or_default().snapshot_id,
            lifetime: Some(duration::to_proto(2 * PREPARE_TIMEOUT + time)),
            ..container_spec(environment)
        };
        let create =
            |mut client: Client, request| async move { client.create_sandbox(request).await };
        let created = if origin.may_park {
            sandboxes.call(job, node, request, create).await
        } else {
            let attempt = |client| create(client, job.request(request.clone()));
            sandboxes.fleet().call(node, attempt).await.map(tonic::Response::into_inner)
        };
        let sandbox = match created {
            Ok(created) => created.sandbox,
            // No earlier driver can have started a check on this node.
            Err(error @ CallError::Away(_)) if job.is_first => {
                return Err(Failure::NodeUnavailable(error));
            }
            Err(error) if error.is_full_or_closed() => {
                // A copy that already exists may be running a check, which must finish there.
                let get = GetSandboxRequest { sandbox_id: sandbox_id.clone() };
                let found = sandboxes.call(job, node, get, |mut client, request| async move {
                    client.get_sandbox(request).await
                });
                match found.await {
                    Err(absent) if absent.has_reason(reason::SANDBOX_NOT_FOUND) => {
                        return Err(Failure::NodeUnavailable(error));
                    }
                    found => found?.sandbox,
                }
            }
            Err(error) if error.has_reason(reason::SNAPSHOT_NOT_FOUND) => {
                return Err(Failure::BaselineGone);
            }
            Err(error) => return Err(error.into()),
        };
        let boot_id = sandbox.unwrap_or_default().boot_id;
        Ok(Self { sandboxes, job, node, id: sandbox_id, boot_id, source: &origin.source })
    }

    /// Copies a folder from the session's sandbox, and returns its path in the copy. Each attempt
    /// uses a new path, so that it cannot overwrite what an earlier attempt's script is reading.
    async fn fetch(&self, folder: &str) -> Result<String, CallError> {
        let fleet = self.sandboxes.fleet();
        let attempt =
            |from: Client| fleet.call(self.node, move |to| self.pipe(folder, from.clone(), to));
        // Either node may be unreachable, and each has its own deadline.
        let parent =
            fleet.call(&self.source.node, |from| async { Ok(attempt(from).await) }).await??;
        Ok(format!("{parent}/{}", folder.rsplit('/').next().unwrap_or_default()))
    }

    async fn pipe(&self, folder: &str, mut from: Client, mut to: Client) -> Result<String, Status> {
        let sandbox_id = self.source.sandbox_id.clone();
        let download = DownloadRequest {
            sandbox_id,
            path: folder.into(),
            archive: true,
            blank_unreadable: true,
        };
        let mut pieces = from.download(self.job.request(download)).await?.into_inner();
        let path = format!("{HOME}/.work-{}", ids::generate());
        let first = UploadRequest {
            sandbox_id: self.id.into(),
            path: path.clone(),
            archive: true,
            ..Default::default()
        };
        let (report_end, mut download_end) = oneshot::channel();
        let rest = async_stream::stream! {
            loop {
                match pieces.try_next().await {
                    Ok(Some(piece)) => yield UploadRequest { data: piece.data, ..Default::default() },
                    ended => break drop(report_end.send(ended.map(drop))),
                }
            }
        };
        let uploaded = to.upload(self.job.request(stream::iter([first]).chain(rest))).await;
        download_end.try_recv().unwrap_or(Ok(())).and(uploaded).map(|_| path)
    }

    /// Runs a script with `lines` as its input, and returns its output.
    async fn script(
        &self,
        execution_id: &str,
        script: &str,
        lines: &[String],
    ) -> Result<String, Failure> {
        let stdin: String = lines.iter().map(|line| format!("{line}\n")).collect();
        let command = format!("(\n{script})");
        let request = ExecRequest { command, stdin: stdin.into(), ..Default::default() };
        let result = self.exec(execution_id.into(), PREPARE_TIMEOUT, request).await?;
        if passed(&result) {
            return Ok(result.stdout);
        }
        let output = self.output(ExecResponse { stdout: String::new(), ..result });
        Err(Failure::Script { output })
    }

    /// Runs a command in a fresh shell.
    async fn exec(
        &self,
        execution_id: String,
        timeout: Duration,
        request: ExecRequest,
    ) -> Result<ExecResponse, CallError> {
        let request = ExecRequest {
            sandbox_id: self.id.into(),
            execution_id,
            boot_id: self.boot_id.clone(),
            timeout: Some(duration::to_proto(timeout)),
            restart: true,
            ..request
        };
        self.sandboxes
            .call(self.job, self.node, request, |mut client, request| async move {
                client.exec(request).await
            })
            .await
    }

    fn output(&self, mut result: ExecResponse) -> String {
        for text in [&mut result.stdout, &mut result.stderr] {
            super::terminal::render(&self.job.secrets.mask, text);
        }
        let ending = if result.timed_out {
            "[It timed out.]".into()
        } else {
            format!("[Exit code {}.]", result.exit_code)
        };
        let mut output = format!("{}{}{ending}", result.stdout, result.stderr);
        // Mask before truncating: a secret that is cut in two would not be recognised.
        self.job.secrets.mask.text(&mut output);
        clip(output, MAX_OUTPUT_CHARACTERS)
    }
}

fn passed(result: &ExecResponse) -> bool {
    result.exit_code == 0 && !result.timed_out && !result.cancelled
}
