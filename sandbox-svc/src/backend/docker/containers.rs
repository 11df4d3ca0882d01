//! Docker's container operations: create and start, attach, exec, rename, list and remove.

use std::io;
use std::pin::Pin;
use std::time::{Duration, SystemTime};

use bollard::container::LogOutput;
use bollard::errors::Error as DockerError;
use bollard::exec::StartExecResults;
use bollard::models::{ContainerSummary, ContainerSummaryStateEnum as State, ExecConfig};
use bollard::query_parameters::{
    AttachContainerOptions, CreateContainerOptions, ListContainersOptions, RemoveContainerOptions,
    RenameContainerOptions, StopContainerOptions, UploadToContainerOptions, WaitContainerOptions,
};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, future};
use tokio::io::AsyncWrite;

use super::container_spec::{self, ContainerSpec, Role, SPARE_SUFFIX};
use super::error::Result;
use super::{Engine, FILES, RESUMABLE};
use crate::backend::{Container, ContainerId};
use crate::ids::FilesId;

/// How much of a guest's error output is logged for one attachment.
const MAX_LOGGED_BYTES: usize = 4096;

/// How long to wait for a removal that someone else started.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);

/// A container in a listing, with the details that only this backend uses.
pub struct Listed {
    pub container: Container,
    /// Whether a guest can be started in it again.
    pub is_resumable: bool,
    /// The Docker network that it is on.
    pub network: Option<String>,
}

/// A container's standard output and input.
pub struct Attachment {
    pub output: BoxStream<'static, io::Result<Bytes>>,
    pub input: Pin<Box<dyn AsyncWrite + Send>>,
}

impl Engine {
    /// Creates a container, checks that the engine kept its limits, and starts it. After a failure
    /// the caller must remove whatever is labelled with `spec.files`.
    #[tracing::instrument(name = "start container", skip_all)]
    pub(super) async fn start_container(&self, spec: &ContainerSpec<'_>) -> Result<ContainerId> {
        if let Some(network) = spec.network {
            self.check_network(network).await?;
        }
        let docker = self.client().await?;
        let name = Some(container_spec::name(spec.files, spec.role));
        let options = CreateContainerOptions { name, ..Default::default() };
        self.check_limit_support().await?;
        let body = self.create_body(spec);
        let requested = body.host_config.clone().unwrap_or_default();
        let created = self.checked(docker.create_container(Some(options), body).await)?;
        let id = created.id;
        self.check_limits(&id, &requested, created.warnings).await?;
        let id = id.into();
        self.upload_and_start(&id, container_spec::extra_files(spec)).await?;
        Ok(id)
    }

    /// Stops a container if it is running, and starts it again. The guest is copied in anew, since
    /// root may have replaced it.
    pub(super) async fn restart_container(&self, container: &ContainerId) -> Result<()> {
        self.stop_container(container).await?;
        self.upload_and_start(container, container_spec::guest_files()).await
    }

    async fn upload_and_start(&self, container: &ContainerId, archive: Bytes) -> Result<()> {
        let docker = self.client().await?;
        let id = container.as_str();
        let root = UploadToContainerOptions { path: "/".into(), ..Default::default() };
        self.checked(
            docker.upload_to_container(id, Some(root), bollard::body_full(archive)).await,
        )?;
        self.checked(docker.start_container(id, None).await)
    }

    /// Kills a container and keeps it.
    async fn stop_container(&self, container: &ContainerId) -> Result<()> {
        let options = StopContainerOptions::default();
        let stopped = self.client().await?.stop_container(container.as_str(), Some(options)).await;
        self.found(stopped).map(drop)
    }

    pub async fn stop_containers_of(&self, files: FilesId) -> Result<()> {
        for listed in self.containers(Some(files)).await? {
            self.stop_container(&listed.container.id).await?;
        }
        Ok(())
    }

    pub(super) async fn attach(&self, container: &ContainerId) -> Result<Attachment> {
        let id = container.as_str();
        let options = AttachContainerOptions {
            stream: true,
            stdin: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let attached =
            self.checked(self.client().await?.attach_container(id, Some(options)).await)?;
        let container = id.to_owned();
        let mut log_budget = MAX_LOGGED_BYTES;
        let output = attached.output.filter_map(move |frame| {
            future::ready(match frame {
                Ok(LogOutput::StdErr { mut message }) => {
                    message.truncate(log_budget);
                    log_budget -= message.len();
                    if !message.is_empty() {
                        let error = String::from_utf8_lossy(&message);
                        tracing::warn!(container, ?error, "a guest reported an error");
                    }
                    None
                }
                Ok(frame) => Some(Ok(frame.into_bytes())),
                Err(error) => Some(Err(io::Error::other(error))),
            })
        });
        Ok(Attachment { output: output.boxed(), input: attached.input })
    }

    /// Resolves once the container has stopped or been removed. If the engine cannot say, it never
    /// resolves.
    pub(super) async fn stopped(&self, container: &ContainerId) {
        let id = container.as_str();
        let options = WaitContainerOptions { condition: "not-running".into() };
        if let Ok(docker) = self.client().await
            && let Some(
                Ok(_)
                | Err(DockerError::DockerContainerWaitError { .. })
                | Err(DockerError::DockerResponseServerError { status_code: 404, .. }),
            ) = docker.wait_container(id, Some(options)).next().await
        {
            return;
        }
        future::pending().await
    }

    /// Runs a program as root, passes on its output, and returns its exit code.
    pub(super) async fn exec(
        &self,
        container: &ContainerId,
        command: Vec<String>,
        variables: Vec<String>,
        mut on_output: impl FnMut(&[u8]),
    ) -> Result<i64> {
        let docker = self.client().await?;
        let config = ExecConfig {
            cmd: Some(command),
            env: Some(variables),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let exec = self.checked(docker.create_exec(container.as_str(), config).await)?.id;
        if let StartExecResults::Attached { mut output, .. } =
            self.checked(docker.start_exec(&exec, None).await)?
        {
            while let Some(frame) = output.next().await {
                on_output(self.checked(frame)?.as_ref());
            }
        }
        Ok(self.checked(docker.inspect_exec(&exec).await)?.exit_code.unwrap_or(-1))
    }

    /// Renames a spare's container to a sandbox's. Labels cannot be changed, so the name carries
    /// this fact.
    pub async fn mark_used(&self, container: &ContainerId, files: FilesId) -> Result<()> {
        let options = RenameContainerOptions { name: container_spec::name(files, Role::Sandbox) };
        let renamed = self.client().await?.rename_container(container.as_str(), options).await;
        self.found(renamed).map(drop)
    }

    /// This instance's containers, or only those of `files`.
    pub(super) async fn containers(&self, files: Option<FilesId>) -> Result<Vec<Listed>> {
        let filters = self.filter(files);
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let listed = self.checked(self.client().await?.list_containers(Some(options)).await)?;
        Ok(listed.into_iter().filter_map(from_summary).collect())
    }

    /// Kills and removes a container, and returns once it is gone. Its named volumes are kept.
    #[tracing::instrument(name = "remove container", skip_all)]
    pub async fn remove_container(&self, container: &ContainerId) -> Result<()> {
        let id = container.as_str();
        let docker = self.client().await?;
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        let remove = async || self.found(docker.remove_container(id, Some(options.clone())).await);
        match remove().await {
            // Someone else is already removing it, such as the previous run of the service.
            Err(error) if error.is_conflict() => {
                let removed = WaitContainerOptions { condition: "removed".into() };
                let mut waiting = docker.wait_container(id, Some(removed));
                let _ = tokio::time::timeout(REMOVAL_TIMEOUT, waiting.next()).await;
                match remove().await {
                    // The engine announces a removal just before it completes, so check again.
                    Err(error) if error.is_conflict() => self
                        .found(docker.inspect_container(id, None).await)?
                        .map_or(Ok(()), |_| Err(error)),
                    result => result.map(drop),
                }
            }
            result => result.map(drop),
        }
    }

    pub async fn remove_containers_of(&self, files: FilesId) -> Result<()> {
        for listed in self.containers(Some(files)).await? {
            self.remove_container(&listed.container.id).await?;
        }
        Ok(())
    }
}

fn from_summary(summary: ContainerSummary) -> Option<Listed> {
    let labels = summary.labels?;
    // The engine rounds down to the second, which would make a container look older than it is.
    let created = Duration::from_secs(summary.created?.unsigned_abs() + 1);
    let container = Container {
        id: summary.id?.into(),
        files: labels.get(FILES).and_then(|files| FilesId::parse(files)),
        spare: summary.names.iter().flatten().any(|name| name.ends_with(SPARE_SUFFIX)),
        running: summary.state == Some(State::RUNNING),
        created: SystemTime::UNIX_EPOCH + created,
    };
    let network = summary.host_config.and_then(|host| host.network_mode);
    Some(Listed {
        container,
        is_resumable: labels.contains_key(RESUMABLE)
            && !matches!(summary.state, Some(State::DEAD | State::REMOVING)),
        network: network.filter(|name| name != "none"),
    })
}
