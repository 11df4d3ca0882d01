//! The arguments and results of [`Backend`](super::Backend).

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use berth_api::sandbox::v1::Resources;
use ipnet::IpNet;
use tokio::sync::broadcast;

use super::Grant;
use crate::ids::FilesId;
use crate::link::Link;

pub struct BackendSettings {
    /// Marks what this service owns. No other service on the platform may use the same name.
    pub instance: String,
    /// The OCI runtime, if not the platform's default.
    pub runtime: Option<String>,
    /// A container joins a named network only if all of that network's addresses are in these.
    pub allowed_ranges: Vec<IpNet>,
    pub images: ImagePolicy,
}

/// The operator's rules on which images tenants may use, and where they come from.
pub struct ImagePolicy {
    /// Every tenant may use this image.
    pub default_image: String,
    pub grants: Vec<Grant>,
    pub may_pull: bool,
    pub registry_auth_file: Option<PathBuf>,
}

/// Identifies an image's content. Unlike a tag, it never comes to mean another image.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ImageId(String);

impl ImageId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for ImageId {
    fn from(id: String) -> Self {
        Self(id)
    }
}

#[derive(Clone, PartialEq)]
pub struct ContainerId(String);

impl ContainerId {
    pub(super) fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for ContainerId {
    fn from(id: String) -> Self {
        Self(id)
    }
}

impl fmt::Debug for ContainerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What is fixed when a sandbox's container starts.
pub struct SandboxSpec<'a> {
    pub files: FilesId,
    pub image: &'a ImageId,
    /// The name that the user gave for the image, for error messages.
    pub image_name: &'a str,
    pub resources: Resources,
    /// The operator's network to join. Without one the container has only its loopback.
    pub network: Option<&'a str>,
}

/// A running container and the connection to its guest.
pub struct Guest {
    pub container: ContainerId,
    pub link: Link,
    /// The operator's network that it is on.
    pub network: Option<String>,
}

/// Names the content of an image, before any setup, in a way that other nodes understand.
/// Snapshots store this message, so its tags are permanent.
#[derive(Clone, PartialEq, prost::Message)]
pub struct ImageDigests {
    #[prost(string, tag = "1")]
    pub id: String,
    /// Each `NAME@DIGEST` that it can be pulled by.
    #[prost(string, repeated, tag = "2")]
    pub pullable: Vec<String>,
}

impl ImageDigests {
    pub fn name(&self) -> &str {
        self.pullable.first().unwrap_or(&self.id)
    }

    /// Engines with different image stores give one image different ids.
    pub fn is_same(&self, other: &Self) -> bool {
        self.id == other.id || self.pullable.iter().any(|name| other.pullable.contains(name))
    }
}

/// What exists on the platform under this instance's name.
#[derive(Default)]
pub struct Inventory {
    pub containers: Vec<Container>,
    /// The files that exist in whole or in part, with or without a container.
    pub files: BTreeSet<FilesId>,
}

/// One of this instance's containers, running or not.
#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub id: ContainerId,
    pub files: Option<FilesId>,
    /// Whether it was started as a spare and has not been marked as used.
    pub spare: bool,
    pub running: bool,
    pub created: SystemTime,
}

/// Whether a sandbox's files still exist. Someone may have deleted them outside the service.
#[derive(Clone, Copy, PartialEq)]
pub enum FilesStatus {
    Intact,
    PartlyMissing,
    Missing,
}

/// An environment's setup, ready to run.
pub struct BuildSpec<'a> {
    /// Marks the build's container in the [`Inventory`]. A build has no files of its own.
    pub files: FilesId,
    /// The only tenant that may use the result.
    pub tenant: &'a str,
    /// A hash of the build's inputs, by which the result is found again.
    pub fingerprint: &'a str,
    pub base: &'a ImageId,
    pub resources: Resources,
    /// As in [`SandboxSpec::network`].
    pub network: Option<&'a str>,
    pub steps: Vec<BuildStep>,
    /// Set for every step, and not kept in the image.
    pub variables: Vec<Variable>,
    /// The limit for all steps together.
    pub timeout: Duration,
}

/// A program that a build runs as root.
pub struct BuildStep {
    pub name: &'static str,
    pub command: Vec<String>,
}

/// News of an image that is being prepared.
#[derive(Clone)]
pub enum Progress {
    /// The step with this name has begun.
    Step(&'static str),
    Log(String),
}

pub type ProgressSender = broadcast::Sender<Progress>;

/// An environment variable, written `NAME=VALUE`.
#[derive(Clone)]
pub struct Variable {
    pub name: String,
    pub value: String,
}

#[derive(Debug, thiserror::Error)]
#[error("expected NAME=VALUE")]
pub struct InvalidVariable;

impl Variable {
    pub fn new(name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { name: name.into(), value: value.into() }
    }
}

impl FromStr for Variable {
    type Err = InvalidVariable;

    fn from_str(text: &str) -> Result<Self, InvalidVariable> {
        match text.split_once('=') {
            Some((name, value)) if !name.is_empty() => Ok(Self::new(name, value)),
            _ => Err(InvalidVariable),
        }
    }
}
