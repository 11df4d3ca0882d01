//! Clones the repository that a session starts from.
//!
//! A temporary sandbox does the cloning. Only it gets the token, and it can reach only the
//! repository's host. The session's sandbox then starts from a snapshot of its files, which the
//! session keeps as a checkpoint to compare with. A temporary sandbox that a crash leaves expires.

use std::time::Duration;

use berth_api::sandbox::v1::{
    CheckSnapshotRequest, ComposeSnapshotRequest, CreateSandboxRequest, DeleteSandboxRequest,
    DeleteSnapshotRequest, ExecRequest, GetSandboxRequest, Network, NetworkMode, Resources,
    SnapshotSandboxRequest, WrittenFile,
};
use berth_api::v1::{Repository, SandboxPlaced};
use berth_machine::SandboxFault;
use berth_shared::duration;
use tokio::sync::oneshot;
use tonic::{Request, Response, Status};
use url::Url;

use super::SandboxClient;
use crate::effects::Job;
use crate::fleet::{self, Client};
use crate::ids;

const SCRIPT: &str = include_str!("clone.sh");
const CLONE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const LIFETIME: Duration = Duration::from_secs(60 * 60);
/// The user name that GitHub expects with a token. GitLab and Gitea accept any.
const DEFAULT_USER: &str = "x-access-token";

struct Node<'a> {
    sandboxes: &'a SandboxClient,
    job: &'a Job,
    placed: &'a SandboxPlaced,
}

/// Returns the id of the snapshot to start from, which is empty if the sandbox already exists.
pub async fn fetch(
    sandboxes: &SandboxClient,
    job: &Job,
    placed: &SandboxPlaced,
    repository: &Repository,
    resources: Option<Resources>,
) -> Result<String, SandboxFault> {
    let node = Node { sandboxes, job, placed };
    let get = GetSandboxRequest { sandbox_id: placed.sandbox_id.clone() };
    if !job.is_first
        && node
            .call(get, |mut client, get| async move { client.get_sandbox(get).await })
            .await
            .is_ok()
    {
        return Ok(String::new());
    }
    let snapshot_id = ids::clone_snapshot(&placed.sandbox_id);
    let check = CheckSnapshotRequest { snapshot_id: snapshot_id.clone() };
    let is_cloned = |mut client: Client, check| async move { client.check_snapshot(check).await };
    if !job.is_first && node.call(check, is_cloned).await.is_ok() {
        return Ok(snapshot_id);
    }
    let id = format!("clone-{}", ids::generate());
    let (done, finished) = oneshot::channel::<()>();
    // A separate task deletes the sandbox and its snapshot, so that it happens even if this effect is dropped.
    let fleet = sandboxes.fleet().clone();
    let instance = placed.node.clone();
    let tenant = job.session.tenant.clone();
    let delete = DeleteSandboxRequest { sandbox_id: id.clone() };
    let discard = DeleteSnapshotRequest { snapshot_id: id.clone() };
    let removal = tokio::spawn(async move {
        drop(finished.await);
        let deleted = fleet.call(&instance, |mut client| {
            let request = fleet::request(&tenant, delete.clone());
            async move { client.delete_sandbox(request).await }
        });
        drop(deleted.await);
        let discarded = fleet.call(&instance, |mut client| {
            let request = fleet::request(&tenant, discard.clone());
            async move { client.delete_snapshot(request).await }
        });
        drop(discarded.await);
    });
    let cloned = node.clone_into_snapshot(&id, repository, resources).await;
    drop(done);
    if cloned.is_ok() {
        // The session's sandbox may need the capacity that this frees.
        drop(removal.await);
    }
    cloned.map(|()| snapshot_id)
}

impl Node<'_> {
    async fn clone_into_snapshot(
        &self,
        id: &str,
        Repository { url, r#ref, token_secret }: &Repository,
        resources: Option<Resources>,
    ) -> Result<(), SandboxFault> {
        let failed = |cause: &str| SandboxFault::Broken(format!("could not clone {url}: {cause}"));
        let token = self.job.secrets.repository_token(url, token_secret);
        let token = token.map_err(|problem| failed(&format!("token_secret {problem}")))?;
        if token.contains('\n') {
            return Err(failed("its token has more than one line"));
        }
        let address = Url::parse(url).map_err(|error| failed(&error.to_string()))?;
        let (host, port) =
            address.host_str().zip(address.port_or_known_default()).unwrap_or_default();
        let user = Some(address.username()).filter(|user| !user.is_empty()).unwrap_or(DEFAULT_USER);

        let lifetime = Some(duration::to_proto(LIFETIME));
        let network = Network {
            mode: NetworkMode::Limited.into(),
            allowed_hosts: vec![format!("{host}:{port}")],
            allow_package_managers: false,
        };
        let create = CreateSandboxRequest {
            sandbox_id: id.into(),
            network: Some(network),
            resources,
            lifetime,
            ..Default::default()
        };
        self.call(create, |mut client, create| async move { client.create_sandbox(create).await })
            .await?;

        let exec = ExecRequest {
            sandbox_id: id.into(),
            execution_id: id.into(),
            command: format!("(\n{SCRIPT})"),
            stdin: format!("{address}\n{}\n{user}\n{token}\n", r#ref).into(),
            timeout: Some(duration::to_proto(CLONE_TIMEOUT)),
            ..Default::default()
        };
        let result =
            self.call(exec, |mut client, exec| async move { client.exec(exec).await }).await?;
        if result.timed_out {
            return Err(failed(&format!(
                "it took over {}",
                humantime::format_duration(CLONE_TIMEOUT)
            )));
        }
        if result.exit_code != 0 {
            return Err(failed(&format!(
                "{}. Check the repository's url, ref and token_secret; a private address also needs the sandbox service's --allow-private-range",
                result.stderr.trim()
            )));
        }

        let save = SnapshotSandboxRequest {
            sandbox_id: id.into(),
            snapshot_id: id.into(),
            lifetime,
            ..Default::default()
        };
        self.call(save, |mut client, save| async move { client.snapshot_sandbox(save).await })
            .await?;
        // This sandbox's home must not replace what the session's image has there.
        let trim = ComposeSnapshotRequest {
            snapshot_id: ids::clone_snapshot(&self.placed.sandbox_id),
            source_snapshot_id: id.into(),
            files: vec![WrittenFile { path: ".".into(), ..Default::default() }],
            ..Default::default()
        };
        self.call(trim, |mut client, trim| async move { client.compose_snapshot(trim).await })
            .await
            .map(drop)
    }

    async fn call<M: Clone, T, F>(
        &self,
        message: M,
        rpc: impl Fn(Client, Request<M>) -> F,
    ) -> Result<T, SandboxFault>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let answer = self.sandboxes.call(self.job, &self.placed.node, message, rpc).await;
        answer.map_err(|error| self.sandboxes.placement_fault(self.placed, &error))
    }
}
