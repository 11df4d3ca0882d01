//! Starts, finds, attaches to and removes containers.

use std::io;
use std::pin::Pin;
use std::time::{Duration, SystemTime};

use bollard::container::LogOutput;
use bollard::errors::Error as DockerError;
use bollard::exec::StartExecResults;
use bollard::models::{ContainerSummary, ContainerSummaryStateEnum, ExecConfig};
use bollard::query_parameters::{
    AttachContainerOptions, CreateContainerOptions, ListContainersOptions, RemoveContainerOptions,
    RenameContainerOptions, UploadToContainerOptions, WaitContainerOptions,
};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, future};
use tokio::io::AsyncWrite;

use super::blueprint::{self, Blueprint, Role, SPARE_SUFFIX};
use super::{Engine, FILES, Result};
use crate::ids::FilesId;

/// How much of a guest's error output is logged for one attachment.
const MAX_LOGGED_BYTES: usize = 4096;

/// One of this instance's containers.
#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub id: String,
    pub files: Option<FilesId>,
    /// Whether it is still named as one that no user has had.
    pub spare: bool,
    pub running: bool,
    /// The Docker network that it is on.
    pub network: Option<String>,
    pub created: SystemTime,
}

/// A container's standard output and input.
pub struct Attachment {
    pub output: BoxStream<'static, io::Result<Bytes>>,
    pub input: Pin<Box<dyn AsyncWrite + Send>>,
}

impl Engine {
    /// Creates a container, starts it if the engine has kept its limits, and returns its id. On
    /// failure the caller removes what is labelled with the blueprint's files.
    #[tracing::instrument(name = "start container", skip_all)]
    pub async fn start(&self, blueprint: &Blueprint<'_>) -> Result<String> {
        let docker = self.client().await?;
        let name = Some(blueprint::name(blueprint.files, blueprint.role));
        let options = CreateContainerOptions { name, ..Default::default() };
        self.check_limit_support().await?;
        let description = self.describe(blueprint);
        let asked = description.host_config.clone().unwrap_or_default();
        let created = self.checked(docker.create_container(Some(options), description).await)?;
        let id = created.id;
        self.check_limits(&id, &asked, created.warnings).await?;
        let root = UploadToContainerOptions { path: "/".into(), ..Default::default() };
        let archive = bollard::body_full(blueprint::additions(blueprint));
        self.checked(docker.upload_to_container(&id, Some(root), archive).await)?;
        self.checked(docker.start_container(&id, None).await)?;
        Ok(id)
    }

    pub async fn attach(&self, id: &str) -> Result<Attachment> {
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
        let mut allowance = MAX_LOGGED_BYTES;
        let output = attached.output.filter_map(move |frame| {
            future::ready(match frame {
                Ok(LogOutput::StdErr { mut message }) => {
                    message.truncate(allowance);
                    allowance -= message.len();
                    if !message.is_empty() {
                        let said = String::from_utf8_lossy(&message);
                        tracing::warn!(container, ?said, "a guest reported an error");
                    }
                    None
                }
                Ok(frame) => Some(Ok(frame.into_bytes())),
                Err(error) => Some(Err(io::Error::other(error))),
            })
        });
        Ok(Attachment { output: output.boxed(), input: attached.input })
    }

    /// Resolves once the container has stopped or gone. If the engine cannot tell, it never does.
    pub async fn stopped(&self, id: &str) {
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
    pub async fn run(
        &self,
        id: &str,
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
        let exec = self.checked(docker.create_exec(id, config).await)?.id;
        if let StartExecResults::Attached { mut output, .. } =
            self.checked(docker.start_exec(&exec, None).await)?
        {
            while let Some(frame) = output.next().await {
                on_output(self.checked(frame)?.as_ref());
            }
        }
        Ok(self.checked(docker.inspect_exec(&exec).await)?.exit_code.unwrap_or(-1))
    }

    /// Drops the mark of a spare from a container's name.
    pub async fn mark_used(&self, id: &str, files: FilesId) -> Result<()> {
        let options = RenameContainerOptions { name: blueprint::name(files, Role::Sandbox) };
        self.found(self.client().await?.rename_container(id, options).await).map(drop)
    }

    /// This instance's containers, or only those of `files`.
    pub async fn containers(&self, files: Option<FilesId>) -> Result<Vec<Container>> {
        let filters = self.filter(files);
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let listed = self.checked(self.client().await?.list_containers(Some(options)).await)?;
        Ok(listed.into_iter().filter_map(summarise).collect())
    }

    /// Kills and removes a container, and returns once it has gone. Named volumes stay.
    #[tracing::instrument(name = "remove container", skip_all)]
    pub async fn remove_container(&self, id: &str) -> Result<()> {
        let docker = self.client().await?;
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        let remove = async || self.found(docker.remove_container(id, Some(options.clone())).await);
        match remove().await {
            // Somebody else is removing it, such as the run of the service before this one.
            Err(error) if error.is_conflict() => {
                let removed = WaitContainerOptions { condition: "removed".into() };
                let mut waiting = docker.wait_container(id, Some(removed));
                let _ = tokio::time::timeout(Duration::from_secs(30), waiting.next()).await;
                match remove().await {
                    // The engine announces a removal just before it forgets the container.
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
        for container in self.containers(Some(files)).await? {
            self.remove_container(&container.id).await?;
        }
        Ok(())
    }
}

fn summarise(summary: ContainerSummary) -> Option<Container> {
    let labels = summary.labels?;
    // The engine rounds down to the second, which would make a container look older than it is.
    let created = Duration::from_secs(summary.created?.unsigned_abs() + 1);
    Some(Container {
        id: summary.id?,
        files: labels.get(FILES).and_then(|files| FilesId::parse(files)),
        spare: summary.names.iter().flatten().any(|name| name.ends_with(SPARE_SUFFIX)),
        network: summary
            .host_config
            .and_then(|host| host.network_mode)
            .filter(|name| name != "none"),
        running: summary.state == Some(ContainerSummaryStateEnum::RUNNING),
        created: SystemTime::UNIX_EPOCH + created,
    })
}
