//! The Docker backend. No other part of the service talks to the engine.
//!
//! A sandbox is one container and two named volumes. All three carry this instance's name and the
//! sandbox's [`FilesId`] as labels, and listings filter on those, so other users of the engine are
//! left alone. Nothing is mounted from the host, so the engine may be on another machine.

mod container_spec;
mod containers;
mod error;
mod guests;
mod images;
mod limits;
mod networks;
mod volumes;

use std::collections::{HashMap, HashSet};

use bollard::Docker;
use bollard::errors::Error as DockerError;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use self::error::{EngineError, Result};
use super::{BackendSettings, ImageId, Inventory};
use crate::ids::FilesId;

/// The label on every container and volume that names the instance which owns it.
const INSTANCE: &str = "berth.instance";
/// The label on every container and volume that holds its [`FilesId`].
const FILES: &str = "berth.files";
/// The label on a container whose guest tracks its layer, and so can be started in it again.
const RESUMABLE: &str = "berth.resumable";

pub struct Engine {
    host: String,
    settings: BackendSettings,
    /// Created on first use, so that the service can start before the engine does.
    client: OnceCell<Docker>,
    /// Set once the engine has reported that it supports limits.
    can_limit: OnceCell<()>,
    /// The names and ids of images that their registries serve without credentials.
    known_public: Mutex<HashSet<(String, ImageId)>>,
}

impl Engine {
    pub fn new(settings: BackendSettings) -> Self {
        let host = std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        Self {
            host: host.unwrap_or_else(|| "unix:///var/run/docker.sock".into()),
            settings,
            client: OnceCell::new(),
            can_limit: OnceCell::new(),
            known_public: Mutex::default(),
        }
    }

    pub fn instance(&self) -> &str {
        &self.settings.instance
    }

    pub async fn inventory(&self) -> Result<Inventory> {
        // Volumes first, so that a container being created with its volumes is more likely to be
        // listed along with them.
        let files = self.files_with_volumes().await?;
        let containers = self.containers(None).await?.into_iter().map(|listed| listed.container);
        Ok(Inventory { containers: containers.collect(), files })
    }

    /// Succeeds if the engine answers and supports limits.
    pub async fn check(&self) -> Result<()> {
        self.checked(self.client().await?.ping().await)?;
        self.check_limit_support().await
    }

    async fn client(&self) -> Result<&Docker> {
        let connect = async || Docker::connect_with_host(&self.host)?.negotiate_version().await;
        self.checked(self.client.get_or_try_init(connect).await)
    }

    /// Converts the client's error to an [`EngineError`].
    fn checked<T>(&self, result: Result<T, DockerError>) -> Result<T> {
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

    /// Like [`Self::checked`], but "not found" becomes `None`.
    fn found<T>(&self, result: Result<T, DockerError>) -> Result<Option<T>> {
        match self.checked(result) {
            Err(error) if error.is_not_found() => Ok(None),
            result => result.map(Some),
        }
    }

    fn labels(&self, files: FilesId) -> HashMap<String, String> {
        HashMap::from([
            (INSTANCE.into(), self.instance().into()),
            (FILES.into(), files.to_string()),
        ])
    }

    /// A label filter for everything that this instance owns, or only what belongs to `files`.
    fn filter(&self, files: Option<FilesId>) -> Option<HashMap<String, Vec<String>>> {
        let mut labels = vec![format!("{INSTANCE}={}", self.instance())];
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
