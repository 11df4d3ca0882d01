//! Fetches the repository that a session starts from.
//!
//! A throwaway sandbox does the cloning. It alone gets the token, and reaches only the repository's
//! host; the session's sandbox starts from a snapshot of its files. Each try has ids of its own,
//! and whatever a crash leaves of one expires.

use std::time::Duration;

use berth_api::sandbox::v1::{
    CreateSandboxRequest, DeleteSandboxRequest, ExecRequest, GetSandboxRequest, Network,
    NetworkMode, Resources, SnapshotSandboxRequest,
};
use berth_api::v1::{Repository, SandboxPlaced};
use berth_machine::SandboxFault;
use berth_shared::duration;
use tokio::sync::oneshot;
use tonic::{Request, Response, Status};
use url::Url;

use crate::fleet::Client;
use crate::ids;
use crate::runtime::Job;

const SCRIPT: &str = include_str!("clone.sh");
const CLONE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const LIFETIME: Duration = Duration::from_secs(60 * 60);
/// What GitHub expects beside a token. GitLab and Gitea take any name.
const DEFAULT_USER: &str = "x-access-token";

struct Node<'a> {
    job: &'a Job,
    placed: &'a SandboxPlaced,
}

/// Returns the snapshot to start from, or no id if the sandbox has been created already.
pub async fn fetch(
    job: &Job,
    placed: &SandboxPlaced,
    repository: &Repository,
    resources: Option<Resources>,
) -> Result<String, SandboxFault> {
    let node = Node { job, placed };
    let get = GetSandboxRequest { sandbox_id: placed.sandbox_id.clone() };
    if !job.is_first
        && node
            .call(get, |mut client, get| async move { client.get_sandbox(get).await })
            .await
            .is_ok()
    {
        return Ok(String::new());
    }
    let id = format!("clone-{}", ids::mint());
    let (done, over) = oneshot::channel::<()>();
    // In a task of its own, so that it happens even if this effect is dropped.
    let (runtime, instance, tenant) =
        (job.runtime.clone(), placed.node.clone(), job.session.tenant.clone());
    let delete = DeleteSandboxRequest { sandbox_id: id.clone() };
    let removal = tokio::spawn(async move {
        let _ended_either_way = over.await;
        let deleted = runtime.fleet.call(&instance, |mut client| {
            let request = crate::fleet::request(&tenant, delete.clone());
            async move { client.delete_sandbox(request).await }
        });
        drop(deleted.await);
    });
    let cloned = node.clone_into_snapshot(&id, repository, resources).await;
    drop(done);
    if cloned.is_ok() {
        // The session's sandbox may need the room.
        drop(removal.await);
    }
    cloned.map(|()| id)
}

impl Node<'_> {
    async fn clone_into_snapshot(
        &self,
        id: &str,
        Repository { url, r#ref, token_secret }: &Repository,
        resources: Option<Resources>,
    ) -> Result<(), SandboxFault> {
        let failed = |cause: &str| SandboxFault::Broken(format!("could not clone {url}: {cause}"));
        let token = self.job.secrets().repository_token(url, token_secret);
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
        let answer = self.job.call(&self.placed.node, message, rpc).await;
        answer.map_err(|error| self.job.placement_fault(self.placed, &error))
    }
}
