//! Runs an outcome's checks out of the agent's reach.
//!
//! A throwaway sandbox starts from the outcome's baseline, home included, and is given only the
//! agent's workspace. Its name and its executions' come from the effect, so a successor re-attaches
//! to them.

mod amend;
mod checks;

use std::time::Duration;

use berth_api::sandbox::v1::{
    CreateSandboxRequest, DeleteSandboxRequest, DownloadRequest, ExecRequest, ExecResponse,
    GetSandboxRequest, UploadRequest,
};
use berth_api::v1::{Environment, Inspection};
use berth_machine::tools::clip;
use berth_machine::{CopyTask, Inspect, Location, Origin, Outcome, SandboxFault};
use berth_shared::duration;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;
use tonic::Status;

use super::Job;
use crate::fleet::{CallError, Client, reason};
use crate::ids;
use crate::store::{self, Remnant, Removal};

const WORKSPACE: &str = "/workspace";
const HOME: &str = "/home/user";
const PREPARE_TIMEOUT: Duration = Duration::from_secs(600);
const DELETE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_OUTPUT_CHARACTERS: usize = 6_000;

/// A running copy.
struct Copy<'a> {
    job: &'a Job,
    node: &'a str,
    id: &'a str,
    boot_id: String,
    source: &'a Location,
}

enum Failure {
    /// The node has no copy and will make none, but another might.
    TurnedAway(String),
    Other(String),
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        Self::Other(error.message())
    }
}

pub async fn run(job: Job, inspect: Inspect, environment: Environment) -> Outcome {
    let (_running, dropped) = oneshot::channel();
    tokio::spawn(remove_if_deleted(&job, &inspect.node, &inspect.sandbox_id, dropped));
    let work = async {
        match &inspect.task {
            CopyTask::Check(origin, checks) => {
                let time = checks.timeout * checks.commands.len() as u32;
                let copy = Copy::create(&job, &inspect, origin, environment, time).await?;
                checks::run(&copy, checks).await
            }
            CopyTask::Amend { origin, files, snapshot_id } => {
                let copy =
                    Copy::create(&job, &inspect, origin, environment, PREPARE_TIMEOUT).await?;
                let changed_files = amend::run(&copy, files, snapshot_id).await?;
                Ok(Inspection { changed_files, ..Default::default() })
            }
            CopyTask::Remove => {
                remove(&job, &inspect).await;
                Ok(Inspection::default())
            }
        }
    };
    let stopped = || Err(Failure::Other("the turn was stopped".into()));
    match job.cancel.run_until_cancelled(work).await.unwrap_or_else(stopped) {
        Ok(inspection) => Outcome::Inspected(inspection),
        Err(Failure::TurnedAway(error)) => Outcome::NotStarted(SandboxFault::Gone(error)),
        Err(Failure::Other(error)) => {
            Outcome::Inspected(Inspection { error, ..Default::default() })
        }
    }
}

async fn remove(job: &Job, inspect: &Inspect) {
    let delete = DeleteSandboxRequest { sandbox_id: inspect.sandbox_id.clone() };
    let deleted = job.call(&inspect.node, delete, |mut client, delete| async move {
        client.delete_sandbox(delete).await
    });
    // If this fails, the copy's lifetime ends it.
    drop(tokio::time::timeout(DELETE_TIMEOUT, deleted).await);
}

/// A dropped effect leaves its copy for a successor, and a deleted session has none.
fn remove_if_deleted(
    job: &Job,
    node: &str,
    id: &str,
    dropped: oneshot::Receiver<()>,
) -> impl Future<Output = ()> + use<> {
    let (runtime, session) = (job.runtime.clone(), job.session.clone());
    let removal = Removal {
        tenant: session.tenant,
        name: id.into(),
        remnant: Remnant::Sandbox { node: node.into() },
    };
    async move {
        drop(dropped.await);
        if matches!(runtime.store.summary(&session.id).await, Err(store::Error::NoSession)) {
            runtime.remove(vec![removal]).await;
        }
    }
}

impl<'a> Copy<'a> {
    /// `time` is how long it is needed, once it has its files.
    async fn create(
        job: &'a Job,
        Inspect { node, sandbox_id, .. }: &'a Inspect,
        origin: &'a Origin,
        environment: Environment,
        time: Duration,
    ) -> Result<Self, Failure> {
        let request = CreateSandboxRequest {
            sandbox_id: sandbox_id.clone(),
            snapshot_id: origin.baseline.clone().unwrap_or_default().snapshot_id,
            lifetime: Some(duration::to_proto(2 * PREPARE_TIMEOUT + time)),
            ..super::sandboxes::blueprint(environment)
        };
        let create =
            |mut client: Client, request| async move { client.create_sandbox(request).await };
        let created = if origin.may_park {
            job.call(node, request, create).await
        } else {
            let attempt = |client| create(client, job.request(request.clone()));
            job.runtime.fleet.call(node, attempt).await.map(tonic::Response::into_inner)
        };
        let sandbox = match created {
            Ok(created) => created.sandbox,
            // No earlier driver can have run a check there.
            Err(CallError::Away(error)) if job.is_first => return Err(Failure::TurnedAway(error)),
            Err(error) if error.is_full_or_closed() => {
                // One that is there already may be running a check, and must be the one to finish.
                let get = GetSandboxRequest { sandbox_id: sandbox_id.clone() };
                let found =
                    job.call(
                        node,
                        get,
                        |mut client, get| async move { client.get_sandbox(get).await },
                    );
                match found.await {
                    Err(absent)
                        if absent.reason().as_deref() == Some(reason::SANDBOX_NOT_FOUND) =>
                    {
                        return Err(Failure::TurnedAway(error.message()));
                    }
                    found => found?.sandbox,
                }
            }
            Err(error) if error.reason().as_deref() == Some(reason::SNAPSHOT_NOT_FOUND) => {
                return Err(Failure::Other(
                    "the files that the outcome started from are no longer kept; \
                     rewind to a turn that met its outcome, or start a new session"
                        .into(),
                ));
            }
            Err(error) => return Err(error.into()),
        };
        let boot_id = sandbox.unwrap_or_default().boot_id;
        Ok(Self { job, node, id: sandbox_id, boot_id, source: &origin.source })
    }

    /// Copies a folder of the session's sandbox, and returns where it went. Each try has a place of
    /// its own, so that none writes where an earlier one's script reads.
    async fn fetch(&self, folder: &str) -> Result<String, CallError> {
        let fleet = &self.job.runtime.fleet;
        let attempt =
            |from: Client| fleet.call(self.node, move |to| self.pipe(folder, from.clone(), to));
        // Either node may be away, and each has its own deadline.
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
        let path = format!("{HOME}/.work-{}", ids::mint());
        let first = UploadRequest {
            sandbox_id: self.id.into(),
            path: path.clone(),
            archive: true,
            ..Default::default()
        };
        let (broke, mut broken) = oneshot::channel();
        let rest = async_stream::stream! {
            loop {
                match pieces.try_next().await {
                    Ok(Some(piece)) => yield UploadRequest { data: piece.data, ..Default::default() },
                    ended => break drop(broke.send(ended.map(drop))),
                }
            }
        };
        let uploaded = to.upload(self.job.request(stream::iter([first]).chain(rest))).await;
        broken.try_recv().unwrap_or(Ok(())).and(uploaded).map(|_| path)
    }

    /// Runs one of our scripts, which reads `lines`, and returns what it printed.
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
        Err(Failure::Other(format!("the workspace could not be copied: {output}")))
    }

    /// In a fresh shell.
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
        self.job
            .call(
                self.node,
                request,
                |mut client, request| async move { client.exec(request).await },
            )
            .await
    }

    fn output(&self, result: ExecResponse) -> String {
        let ending = if result.timed_out {
            "[It timed out.]".into()
        } else {
            format!("[Exit code {}.]", result.exit_code)
        };
        let mut output = format!("{}{}{ending}", result.stdout, result.stderr);
        // A secret that the cut went through would no longer be recognised.
        self.job.secrets().mask.text(&mut output);
        clip(output, MAX_OUTPUT_CHARACTERS)
    }
}

fn passed(result: &ExecResponse) -> bool {
    result.exit_code == 0 && !result.timed_out && !result.cancelled
}
