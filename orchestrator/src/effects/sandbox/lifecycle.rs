//! Places, creates, wakes and parks a session's sandbox. Each is safe to run again after a crash.

use std::time::Duration;

use berth_api::sandbox::v1::{
    BootCause, CreateSandboxRequest, ExecRequest, FileInfo, FileType, ListFilesRequest,
    ParkSandboxRequest, RunPythonRequest, Sandbox, WakeSandboxRequest,
};
use berth_api::v1::{Environment, SandboxPlaced, SandboxReady, SessionCreated};
use berth_machine::{Checkpoint, EffectResult, Location, SandboxFault};
use tokio::time::{sleep, timeout};

use super::{SandboxClient, repository};
use crate::effects::{Job, retry};
use crate::fleet::{Away, CallError, DEPLOYMENT_LABEL, reason};
use crate::ids;
use crate::secrets::{self, Provisions, SecretLoader};

/// How long to wait for a node when nothing is lost by giving up on it.
const NODE_TIMEOUT: Duration = Duration::from_secs(5);
const NODE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The writable folder that is in memory, and so is lost when the container stops.
const MEMORY_FOLDER: &str = "/dev/shm";
const MAX_LISTED: i32 = 50;
const LISTING_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Lifecycle {
    sandboxes: SandboxClient,
    secrets: SecretLoader,
    deployment: String,
}

impl Lifecycle {
    pub fn new(sandboxes: &SandboxClient, secrets: &SecretLoader, deployment: String) -> Self {
        Self { sandboxes: sandboxes.clone(), secrets: secrets.clone(), deployment }
    }

    /// Chooses a node, which must be able to read `checkpoint` if there is one.
    pub async fn place(&self, checkpoint: Option<Checkpoint>) -> EffectResult {
        let store_id = checkpoint.as_ref().map(|checkpoint| checkpoint.snapshot_store_id.as_str());
        match self.sandboxes.fleet().place(store_id).await {
            Ok(node) => EffectResult::Placed(SandboxPlaced {
                node: node.instance,
                sandbox_id: ids::generate(),
                snapshot_store_id: node.snapshot_store_id,
                snapshot_id: checkpoint.unwrap_or_default().snapshot_id,
            }),
            Err(error) => EffectResult::NotStarted(SandboxFault::Broken(error.to_string())),
        }
    }

    pub async fn create(
        &self,
        job: &Job,
        placed: SandboxPlaced,
        environment: Environment,
        session: SessionCreated,
    ) -> EffectResult {
        let request = match self.create_request(job, &placed, environment, &session).await {
            Ok(request) => request,
            Err(fault) => return EffectResult::NotStarted(fault),
        };
        let created =
            self.sandboxes.call(job, &placed.node, request, |mut client, request| async move {
                client.create_sandbox(request).await
            });
        let error = tokio::select! {
            created = created => match created {
                Ok(response) => return started(response.sandbox),
                Err(error) => error,
            },
            () = self.should_place_again(&placed) => {
                CallError::Away(Away::NotAnswering { node: placed.node.clone() })
            }
        };
        if error.has_reason(reason::SNAPSHOT_NOT_FOUND) {
            return EffectResult::NotStarted(SandboxFault::Broken(format!(
                "the session's last checkpoint is not in the snapshot store; put the store's backup back, or rewind to another turn: {error}"
            )));
        }
        EffectResult::NotStarted(self.sandboxes.placement_fault(&placed, &error))
    }

    /// Describes the new sandbox, with the session's secrets and repositories.
    async fn create_request(
        &self,
        job: &Job,
        placed: &SandboxPlaced,
        environment: Environment,
        session: &SessionCreated,
    ) -> Result<CreateSandboxRequest, SandboxFault> {
        let provisions = self.secrets.provision(&job.session.id, &job.secrets, session).await;
        let Provisions { variables, broker } =
            provisions.map_err(|error| SandboxFault::Broken(error.to_string()))?;
        let mut request = CreateSandboxRequest {
            sandbox_id: placed.sandbox_id.clone(),
            snapshot_id: placed.snapshot_id.clone(),
            labels: [(DEPLOYMENT_LABEL.into(), self.deployment.clone())].into(),
            secrets: variables,
            broker: Some(broker),
            ..container_spec(environment)
        };
        let repositories = berth_shared::repository::cloned(session);
        // A checkpoint already holds them, with the work done on them.
        if !repositories.is_empty() && request.snapshot_id.is_empty() {
            let node = repository::Node {
                sandboxes: &self.sandboxes,
                secrets: &self.secrets,
                job,
                placed,
            };
            request.snapshot_id = repository::fetch(node, repositories, request.resources).await?;
        }
        Ok(request)
    }

    /// Completes when the chosen node is down and another could take the sandbox. The node holds
    /// nothing of the session yet, so there is no reason to wait for its full deadline.
    async fn should_place_again(&self, placed: &SandboxPlaced) {
        let fleet = self.sandboxes.fleet();
        while timeout(NODE_TIMEOUT, fleet.reach(&placed.node)).await.is_ok()
            || !fleet.has_migration_target(&placed.node, &placed.snapshot_store_id)
        {
            sleep(NODE_CHECK_INTERVAL).await;
        }
    }

    pub async fn wake(&self, job: &Job, sandbox: Location) -> EffectResult {
        let request = match wake_request(&self.secrets, job, &sandbox.sandbox_id).await {
            Ok(request) => request,
            Err(fault) => return EffectResult::NotStarted(fault),
        };
        let woken =
            self.sandboxes.call(job, &sandbox.node, request, |mut client, request| async move {
                client.wake_sandbox(request).await
            });
        match woken.await.map(|response| response.sandbox) {
            Ok(Some(woken)) if woken.boot_cause() == BootCause::FilesLost => {
                EffectResult::NotStarted(files_lost())
            }
            Ok(woken) => started(woken),
            Err(error) => EffectResult::NotStarted(self.sandboxes.fault(&sandbox, &error)),
        }
    }

    pub async fn park(&self, job: &Job, sandbox: Location) -> EffectResult {
        // Listing would wake a sandbox that an earlier driver has parked.
        let lost_paths = if job.is_first {
            timeout(LISTING_TIMEOUT, self.files_in_memory(job, &sandbox)).await.unwrap_or_default()
        } else {
            Vec::new()
        };
        let request = ParkSandboxRequest {
            sandbox_id: sandbox.sandbox_id,
            lease: job.lease(),
            quarantine: false,
        };
        let parked =
            self.sandboxes.call(job, &sandbox.node, request, |mut client, request| async move {
                client.park_sandbox(request).await
            });
        let confirmed = match parked.await {
            Err(error) if !error.has_reason(reason::SANDBOX_NOT_FOUND) => {
                tracing::warn!(error = error.to_string(), "could not park");
                false
            }
            _ => true,
        };
        EffectResult::Parked { confirmed, lost_paths }
    }

    async fn files_in_memory(&self, job: &Job, sandbox: &Location) -> Vec<String> {
        let request = ListFilesRequest {
            sandbox_id: sandbox.sandbox_id.clone(),
            path: MEMORY_FOLDER.into(),
            page_size: MAX_LISTED,
            ..Default::default()
        };
        let listed =
            self.sandboxes.call(job, &sandbox.node, request, |mut client, request| async move {
                client.list_files(request).await
            });
        let name = |file: FileInfo| {
            let slash = if file.r#type() == FileType::Directory { "/" } else { "" };
            file.path + slash
        };
        listed.await.unwrap_or_default().files.into_iter().map(name).collect()
    }

    /// Ends a sub-agent's shell and interpreter in the sandbox that it shares, since a sandbox
    /// allows only a limited number of them.
    pub async fn leave(&self, job: &Job, sandbox: Location) -> EffectResult {
        let shell = ExecRequest {
            sandbox_id: sandbox.sandbox_id.clone(),
            shell: job.shell(),
            command: "exit".into(),
            take_over: true,
            ..Default::default()
        };
        let python = RunPythonRequest {
            sandbox_id: sandbox.sandbox_id,
            interpreter: job.shell(),
            code: "__import__('os')._exit(0)".into(),
            ..Default::default()
        };
        let shell =
            self.sandboxes.call(job, &sandbox.node, shell, |mut client, request| async move {
                client.exec(request).await
            });
        let python =
            self.sandboxes.call(job, &sandbox.node, python, |mut client, request| async move {
                client.run_python(request).await
            });
        EffectResult::Parked {
            confirmed: timeout(NODE_TIMEOUT, futures::future::join(shell, python)).await.is_ok(),
            lost_paths: Vec::new(),
        }
    }
}

/// The part of a create request that the environment decides.
pub fn container_spec(environment: Environment) -> CreateSandboxRequest {
    let Environment { image, resources, variables, network, setup, user, workdir, .. } =
        environment;
    CreateSandboxRequest {
        image,
        resources,
        variables,
        network,
        setup,
        user,
        workdir,
        ..Default::default()
    }
}

/// A request that wakes the session's sandbox with its current secrets.
pub async fn wake_request(
    loader: &SecretLoader,
    job: &Job,
    sandbox_id: &str,
) -> Result<WakeSandboxRequest, SandboxFault> {
    let load = || loader.wake_request(&job.session, sandbox_id);
    let request = retry::during_outage(load, secrets::Error::is_outage).await;
    request.map_err(|error| SandboxFault::Broken(error.to_string()))
}

/// Reported as gone, so that the session restores its files from the last checkpoint.
pub(super) fn files_lost() -> SandboxFault {
    SandboxFault::Gone("the sandbox's volumes were removed".into())
}

fn started(sandbox: Option<Sandbox>) -> EffectResult {
    let Sandbox { boot_id, container_lost, setup_rebuilt, .. } = sandbox.unwrap_or_default();
    EffectResult::Started(SandboxReady { boot_id, container_lost, setup_rebuilt })
}
