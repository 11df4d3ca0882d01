//! The Docker engine. Nothing else in the service speaks to it, and no path is shared with it.

mod blueprint;
mod containers;
mod images;
mod limits;
mod networks;
mod volumes;

use std::collections::HashMap;

use bollard::Docker;
use bollard::errors::Error as DockerError;
use tokio::sync::OnceCell;

pub use blueprint::{Blueprint, Role};
pub use containers::Container;
pub use images::Image;

use crate::ids::FilesId;

/// On every container and volume: the instance that owns it.
const INSTANCE: &str = "berth.instance";
/// On every container and volume: its [`FilesId`].
const FILES: &str = "berth.files";

#[derive(Clone, Debug, thiserror::Error)]
pub enum EngineError {
    #[error(
        "the Docker engine at {host} does not answer ({cause}); \
         start it, or point DOCKER_HOST at one that this user may reach"
    )]
    Unreachable { host: String, cause: String },
    #[error("the Docker engine refused: {message}")]
    Refused { status: u16, message: String },
    #[error(
        "the Docker engine does not enforce a container's limits ({0}), so no sandbox is started \
         on it; enable the kernel's memory, pids and cpu control groups, and for a rootless engine \
         delegate them to its user"
    )]
    LimitsDiscarded(String),
    #[error(
        "a container on the Docker network '{network}' would reach {subnet}, which \
         --allow-private-range does not cover; allow that range, or leave out --open-network and \
         --build-network to use the proxy"
    )]
    NetworkNotAllowed { network: String, subnet: ipnet::IpNet },
}

impl EngineError {
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::Refused { status: 404, .. })
    }

    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused { status: 409, .. })
    }
}

type Result<T> = std::result::Result<T, EngineError>;

pub struct Engine {
    host: String,
    instance: String,
    /// Made at the first use, so that the service can start before the engine does.
    client: OnceCell<Docker>,
    /// Set once the engine has said that it can limit containers.
    can_limit: OnceCell<()>,
}

impl Engine {
    pub fn new(instance: String) -> Self {
        let host = std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        let host = host.unwrap_or_else(|| "unix:///var/run/docker.sock".into());
        Self { host, instance, client: OnceCell::new(), can_limit: OnceCell::new() }
    }

    pub fn instance(&self) -> &str {
        &self.instance
    }

    /// Whether the engine answers, and can limit containers.
    pub async fn check(&self) -> Result<()> {
        self.checked(self.client().await?.ping().await)?;
        self.check_limit_support().await
    }

    async fn client(&self) -> Result<&Docker> {
        let connect = async || Docker::connect_with_host(&self.host)?.negotiate_version().await;
        self.checked(self.client.get_or_try_init(connect).await)
    }

    fn checked<T>(&self, result: std::result::Result<T, DockerError>) -> Result<T> {
        result.map_err(|error| match error {
            DockerError::DockerResponseServerError { status_code, message } => {
                EngineError::Refused { status: status_code, message }
            }
            DockerError::DockerStreamError { error } => {
                EngineError::Refused { status: 500, message: error }
            }
            other => EngineError::Unreachable {
                host: self.host.clone(),
                cause: anyhow::Error::new(other).root_cause().to_string(),
            },
        })
    }

    /// Like [`Self::checked`], for a call whose object need not exist.
    fn found<T>(&self, result: std::result::Result<T, DockerError>) -> Result<Option<T>> {
        match self.checked(result) {
            Err(error) if error.is_not_found() => Ok(None),
            result => result.map(Some),
        }
    }

    fn labels(&self, files: FilesId) -> HashMap<String, String> {
        HashMap::from([(INSTANCE.into(), self.instance.clone()), (FILES.into(), files.to_string())])
    }

    /// Selects what this instance owns, or only what belongs to `files`.
    fn filter(&self, files: Option<FilesId>) -> Option<HashMap<String, Vec<String>>> {
        let mut labels = vec![format!("{INSTANCE}={}", self.instance)];
        labels.extend(files.map(|files| format!("{FILES}={files}")));
        labelled(labels)
    }
}

fn labelled(labels: Vec<String>) -> Option<HashMap<String, Vec<String>>> {
    Some(HashMap::from([("label".into(), labels)]))
}

fn strings<const N: usize>(items: [&str; N]) -> Option<Vec<String>> {
    Some(items.map(String::from).into())
}
