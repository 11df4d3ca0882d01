//! Runs an outcome's checks where the agent cannot influence them.
//!
//! A temporary sandbox, the copy, has the files that the agent left, with the home and the protected
//! paths put back from the outcome's baseline. That and the list of changes are worked out from
//! snapshots, so they depend on no program that the agent could have replaced. The ids of the copy,
//! its snapshots and its executions are derived from the effect, so the next driver re-attaches to
//! them after a crash.

mod amend;
mod changes;
mod checks;
mod copy;

use std::sync::Arc;
use std::time::Duration;

use berth_api::sandbox::v1::{DeleteSandboxRequest, DeleteSnapshotRequest};
use berth_api::v1::{Environment, Inspection};
use berth_machine::features::outcomes::{CopyTask, Work, WorkResult};
use berth_machine::{EffectResult, SandboxFault};
use futures::future;
use tokio::sync::oneshot;

use self::copy::Copy;
use super::Job;
use super::sandbox::SandboxClient;
use crate::fleet::{CallError, reason};
use crate::store::{self, Removal, RemovalTarget, Sessions};

/// How long it may take to make the copy, for the purpose of giving it a lifetime.
const PREPARE_TIME: Duration = Duration::from_secs(1200);
const DELETE_TIMEOUT: Duration = Duration::from_secs(30);

/// Deletes a sandbox or a snapshot in the background.
pub type RemoveSandbox = Arc<dyn Fn(Removal) + Send + Sync>;

pub struct Outcomes {
    sandboxes: SandboxClient,
    sessions: Sessions,
    remove: RemoveSandbox,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    /// This node has no copy and will not create one, but another node might.
    #[error(transparent)]
    NodeUnavailable(CallError),
    #[error(transparent)]
    Call(CallError),
    #[error(
        "the files that the outcome started from are no longer kept; \
         rewind to a turn that met its outcome, or start a new session"
    )]
    BaselineGone,
    #[error("the protected path {path} leads through the link {link}; name its real path")]
    ProtectedLink { path: String, link: String },
    #[error("the protected path {0} is the work folder; name what is in it")]
    ProtectedWorkdir(String),
    #[error("the turn was stopped")]
    Cancelled,
}

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        if error.has_reason(reason::SNAPSHOT_NOT_FOUND) {
            Self::BaselineGone
        } else {
            Self::Call(error)
        }
    }
}

impl Outcomes {
    pub fn new(sandboxes: &SandboxClient, sessions: &Sessions, remove: RemoveSandbox) -> Self {
        Self { sandboxes: sandboxes.clone(), sessions: sessions.clone(), remove }
    }

    pub async fn inspect(
        &self,
        job: &Job,
        inspect: Work,
        environment: Environment,
    ) -> EffectResult {
        let _running = self.remove_copy_if_session_is_deleted(job, &inspect);
        let copy = |origin| Copy {
            sandboxes: &self.sandboxes,
            job,
            node: &inspect.node,
            id: &inspect.sandbox_id,
            origin,
        };
        let work = async {
            match &inspect.task {
                CopyTask::Check(origin, checks) => {
                    checks::run(&copy(origin), checks, environment).await
                }
                CopyTask::Amend { origin, files, snapshot_id } => {
                    let changed_files = amend::run(&copy(origin), files, snapshot_id).await?;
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
                snapshot_removals(job, &inspect).into_iter().for_each(&*self.remove);
                EffectResult::NotStarted(SandboxFault::Gone(error.to_string()))
            }
            Err(failure) => {
                WorkResult(Inspection { error: failure.to_string(), ..Default::default() }).into()
            }
        }
    }

    async fn remove_copy(&self, job: &Job, Work { node, sandbox_id, .. }: &Work) {
        let request = DeleteSandboxRequest { sandbox_id: sandbox_id.clone() };
        let sandbox = self.sandboxes.call(job, node, request, |mut client, request| async move {
            client.delete_sandbox(request).await
        });
        let snapshots = copy::snapshot_ids(sandbox_id).map(|snapshot_id| {
            self.sandboxes.call(
                job,
                node,
                DeleteSnapshotRequest { snapshot_id },
                |mut client, request| async move { client.delete_snapshot(request).await },
            )
        });
        // Whatever this fails to delete goes when its lifetime ends.
        drop(
            tokio::time::timeout(
                DELETE_TIMEOUT,
                future::join(sandbox, future::join_all(snapshots)),
            )
            .await,
        );
    }

    /// A dropped effect leaves its copy for the next driver, but a deleted session will have none.
    /// The check is made when the returned guard is dropped.
    fn remove_copy_if_session_is_deleted(&self, job: &Job, inspect: &Work) -> oneshot::Sender<()> {
        let (guard, dropped) = oneshot::channel();
        let sessions = self.sessions.clone();
        let remove = self.remove.clone();
        let session = job.session.id.clone();
        let mut removals = snapshot_removals(job, inspect);
        removals.push(Removal {
            tenant: job.session.tenant.clone(),
            name: inspect.sandbox_id.clone(),
            target: RemovalTarget::Sandbox { node: inspect.node.clone() },
        });
        tokio::spawn(async move {
            drop(dropped.await);
            if matches!(sessions.summary(&session).await, Err(store::Error::NoSession)) {
                removals.into_iter().for_each(&*remove);
            }
        });
        guard
    }
}

fn snapshot_removals(job: &Job, inspect: &Work) -> Vec<Removal> {
    let (CopyTask::Check(origin, _) | CopyTask::Amend { origin, .. }) = &inspect.task else {
        return Vec::new();
    };
    let removal = |name| Removal {
        tenant: job.session.tenant.clone(),
        name,
        target: RemovalTarget::Snapshot { store_id: origin.source.snapshot_store_id.clone() },
    };
    copy::snapshot_ids(&inspect.sandbox_id).map(removal).into()
}
