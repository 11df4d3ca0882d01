//! Runs an outcome's checks out of the agent's reach.
//!
//! A throwaway sandbox starts from the files as they were when the turn began, home included, and
//! is given only the agent's workspace. Its name and its executions' come from the effect, so a
//! successor re-attaches to them.

use std::time::Duration;

use berth_api::sandbox::v1::{
    CreateSandboxRequest, DeleteSandboxRequest, DownloadRequest, ExecRequest, ExecResponse,
    UploadRequest,
};
use berth_api::v1::{CheckResult, Environment, Inspection};
use berth_machine::tools::clip;
use berth_machine::{Inspect, Outcome};
use berth_shared::duration;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;
use tonic::Status;

use super::Job;
use crate::fleet::{CallError, Client};
use crate::ids;
use crate::store::{self, Remnant, Removal};

const SCRIPT: &str = include_str!("inspection.sh");
const HOME: &str = "/home/user";
const PREPARE_TIMEOUT: Duration = Duration::from_secs(600);
const DELETE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_OUTPUT_CHARACTERS: usize = 6_000;

struct Copy<'a> {
    job: &'a Job,
    inspect: &'a Inspect,
    id: String,
}

pub async fn run(job: Job, inspect: Inspect, environment: Environment) -> Outcome {
    let copy =
        Copy { job: &job, inspect: &inspect, id: format!("check-{}-{}", job.session.id, job.id.0) };
    let (_running, dropped) = oneshot::channel();
    tokio::spawn(remove_if_deleted(&job, &inspect.source.node, &copy.id, dropped));
    let found = match job.cancel.run_until_cancelled(copy.inspect(environment)).await {
        Some(found) => found.map_err(|error| error.message()),
        None => Err("the turn was stopped".into()),
    };
    let delete = DeleteSandboxRequest { sandbox_id: copy.id };
    let deleted = job.call(&inspect.source.node, delete, |mut client, delete| async move {
        client.delete_sandbox(delete).await
    });
    // If this fails, the copy's lifetime ends it.
    drop(tokio::time::timeout(DELETE_TIMEOUT, deleted).await);
    Outcome::Inspected(found.unwrap_or_else(|error| Inspection { error, ..Default::default() }))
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

impl Copy<'_> {
    async fn inspect(&self, environment: Environment) -> Result<Inspection, CallError> {
        let Inspect { source, baseline, checks, protected_paths, timeout, wants_changes } =
            self.inspect;
        let create = CreateSandboxRequest {
            sandbox_id: self.id.clone(),
            snapshot_id: baseline.clone().unwrap_or_default().snapshot_id,
            lifetime: Some(duration::to_proto(
                2 * PREPARE_TIMEOUT + *timeout * checks.len() as u32,
            )),
            ..super::sandboxes::blueprint(environment)
        };
        let created = self.job.call(&source.node, create, |mut client, create| async move {
            client.create_sandbox(create).await
        });
        let boot_id = created.await?.sandbox.unwrap_or_default().boot_id;

        // Each try has a folder of its own, so that none writes where an earlier one's script reads.
        let folder =
            self.job.runtime.fleet.call(&source.node, |client| self.copy_workspace(client)).await?;
        let lines = [
            format!("{HOME}/.{}", self.id),
            format!("{folder}/workspace"),
            wants_changes.to_string(),
        ];
        let stdin: String =
            lines.iter().chain(protected_paths).map(|line| format!("{line}\n")).collect();
        let prepare = ExecRequest {
            command: format!("(\n{SCRIPT})"),
            stdin: stdin.into(),
            ..Default::default()
        };
        let prepared = self.exec("prepare".into(), &boot_id, PREPARE_TIMEOUT, prepare).await?;
        if !passed(&prepared) {
            let error = format!("the workspace could not be copied: {}", output(prepared));
            return Ok(Inspection { error, ..Default::default() });
        }

        let mut inspection = Inspection { changes: prepared.stdout, ..Default::default() };
        for (index, command) in checks.iter().enumerate() {
            let check = ExecRequest { command: command.clone(), ..Default::default() };
            let result = self.exec(format!("check-{index}"), &boot_id, *timeout, check).await?;
            let passed = passed(&result);
            inspection.checks.push(CheckResult {
                command: command.clone(),
                passed,
                output: output(result),
            });
            if !passed {
                break;
            }
        }
        Ok(inspection)
    }

    /// Returns the folder that it went into.
    async fn copy_workspace(&self, mut client: Client) -> Result<String, Status> {
        let sandbox_id = self.inspect.source.sandbox_id.clone();
        let download = DownloadRequest { sandbox_id, path: "/workspace".into(), archive: true };
        let mut pieces = client.download(self.job.request(download)).await?.into_inner();
        let path = format!("{HOME}/.work-{}", ids::mint());
        let first = UploadRequest {
            sandbox_id: self.id.clone(),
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
        let uploaded = client.upload(self.job.request(stream::iter([first]).chain(rest))).await;
        broken.try_recv().unwrap_or(Ok(())).and(uploaded).map(|_| path)
    }

    /// In a fresh shell.
    async fn exec(
        &self,
        execution_id: String,
        boot_id: &str,
        timeout: Duration,
        request: ExecRequest,
    ) -> Result<ExecResponse, CallError> {
        let request = ExecRequest {
            sandbox_id: self.id.clone(),
            execution_id,
            boot_id: boot_id.into(),
            timeout: Some(duration::to_proto(timeout)),
            restart: true,
            ..request
        };
        self.job
            .call(&self.inspect.source.node, request, |mut client, request| async move {
                client.exec(request).await
            })
            .await
    }
}

fn passed(result: &ExecResponse) -> bool {
    result.exit_code == 0 && !result.timed_out && !result.cancelled
}

fn output(result: ExecResponse) -> String {
    let ending = if result.timed_out {
        "[It timed out.]".into()
    } else {
        format!("[Exit code {}.]", result.exit_code)
    };
    clip(format!("{}{}{ending}", result.stdout, result.stderr), MAX_OUTPUT_CHARACTERS)
}
