//! Clones the repositories that a session starts from.
//!
//! A temporary sandbox does the cloning, since the session's image may lack git and its network may
//! be closed. The session's sandbox then starts from a snapshot of its files, which the session keeps
//! as a checkpoint to compare with. A temporary sandbox that a crash leaves expires.

use std::time::Duration;

use berth_api::sandbox::v1::{
    Broker, CheckSnapshotRequest, ComposeSnapshotRequest, CreateSandboxRequest,
    DeleteSandboxRequest, DeleteSnapshotRequest, ExecRequest, GetSandboxRequest, Network,
    NetworkMode, Resources, SnapshotSandboxRequest, WakeSandboxRequest, WrittenFile,
};
use berth_api::v1::{Repository, SandboxPlaced};
use berth_machine::SandboxFault;
use berth_shared::duration;
use berth_shared::egress::authority;
use tokio::sync::oneshot;
use tonic::{Request, Response, Status};
use url::Url;

use super::SandboxClient;
use crate::effects::Job;
use crate::fleet::{self, Client};
use crate::ids::{self, SubjectId};
use crate::secrets::{Origin, SecretLoader};

const SCRIPT: &str = include_str!("clone.sh");
const CLONE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const LIFETIME: Duration = Duration::from_secs(50 * 60);
const DEFAULT_AUTHOR: (&str, &str) = ("Berth", "berth@localhost");

/// The node that a session's sandbox is about to be created on.
pub struct Node<'a> {
    pub sandboxes: &'a SandboxClient,
    pub secrets: &'a SecretLoader,
    pub job: &'a Job,
    pub placed: &'a SandboxPlaced,
}

/// Returns the id of the snapshot to start from, which is empty if the sandbox already exists.
pub async fn fetch(
    node: Node<'_>,
    repositories: &[Repository],
    resources: Option<Resources>,
) -> Result<String, SandboxFault> {
    let Node { sandboxes, job, placed, .. } = node;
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
    let cloned = node.clone_into_snapshot(&id, repositories, resources).await;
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
        repositories: &[Repository],
        resources: Option<Resources>,
    ) -> Result<(), SandboxFault> {
        let lifetime =
            Some(duration::to_proto(LIFETIME + CLONE_TIMEOUT * repositories.len() as u32));
        let origins = repositories.iter().filter_map(|repository| Origin::of(&repository.url));
        let network = Network {
            mode: NetworkMode::Limited.into(),
            allowed_hosts: origins.map(|it| authority(&it.host, it.port)).collect(),
            allow_package_managers: false,
        };
        let create = CreateSandboxRequest {
            sandbox_id: id.into(),
            network: Some(network),
            broker: repositories.first().map(|first| self.broker(0, first)),
            resources,
            lifetime,
            ..Default::default()
        };
        self.call(create, |mut client, create| async move { client.create_sandbox(create).await })
            .await?;
        for (index, repository) in repositories.iter().enumerate() {
            self.clone_one(id, index, repository).await?;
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

    async fn clone_one(
        &self,
        id: &str,
        index: usize,
        repository: &Repository,
    ) -> Result<(), SandboxFault> {
        let url = &repository.url;
        let failed = |cause: &str| SandboxFault::Broken(format!("could not clone {url}: {cause}"));
        let token = self.job.secrets.check_repository_token(url, &repository.token_secret);
        token.map_err(|problem| failed(&format!("token_secret {problem}")))?;
        let address = Url::parse(url).map_err(|error| failed(&error.to_string()))?;
        if index > 0 {
            let broker = Some(self.broker(index, repository));
            let wake = WakeSandboxRequest { sandbox_id: id.into(), broker, ..Default::default() };
            self.call(wake, |mut client, wake| async move { client.wake_sandbox(wake).await })
                .await?;
        }
        let exec = ExecRequest {
            sandbox_id: id.into(),
            execution_id: format!("clone-{index}"),
            command: format!("(\n{SCRIPT})"),
            stdin: settings(&address, repository).into(),
            timeout: Some(duration::to_proto(CLONE_TIMEOUT)),
            ..Default::default()
        };
        let result =
            self.call(exec, |mut client, exec| async move { client.exec(exec).await }).await?;
        if result.timed_out {
            let limit = humantime::format_duration(CLONE_TIMEOUT);
            return Err(failed(&format!("it took over {limit}; set a depth")));
        }
        if result.exit_code != 0 {
            let cause = result.stderr.trim();
            let advice = if cause.contains("CONNECT") || cause.contains("private address") {
                "A private address needs the sandbox service's --allow-private-range"
            } else {
                "Check the repository's url, ref and token_secret"
            };
            return Err(failed(&format!("{cause}. {advice}")));
        }
        Ok(())
    }

    fn broker(&self, index: usize, repository: &Repository) -> Broker {
        let subject = SubjectId { session: self.job.session.id.clone(), cloning: Some(index) };
        self.secrets.broker(subject, Origin::of(&repository.url).map(|origin| origin.text()))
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

/// The script's input.
fn settings(address: &Url, repository: &Repository) -> String {
    let (name, email) =
        berth_shared::repository::author(&repository.author).unwrap_or(DEFAULT_AUTHOR);
    let depth = if repository.depth > 0 { repository.depth.to_string() } else { String::new() };
    let [submodules, lfs] =
        [repository.skip_submodules, repository.skip_lfs].map(|skip| if skip { "" } else { "yes" });
    let Repository { r#ref, path, .. } = repository;
    [address.as_str(), r#ref, path, &depth, name, email, submodules, lfs, ""].join("\n")
}
