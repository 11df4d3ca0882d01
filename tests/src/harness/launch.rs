//! A builder that starts a service with chosen flags, environment variables, ports and directory.

use std::{
    collections::BTreeMap,
    fmt::Display,
    path::{Path, PathBuf},
    process::Command,
};

use berth_shared::client::Credentials;
use tempfile::TempDir;

use super::{Port, Process, Service, binary, programs::isolated, unique_name};

pub struct Launch {
    program: PathBuf,
    pub(super) flags: BTreeMap<String, Option<String>>,
    pub(super) variables: BTreeMap<String, String>,
    pub(super) credentials: Credentials,
    pub(super) port: Port,
    pub(super) monitor_port: Port,
    pub(super) directory: TempDir,
    /// A port on which nothing listens.
    closed_port: Port,
}

impl Launch {
    /// `berth-sandbox serve`, as an instance of its own, with no warm pool unless one is asked for.
    pub fn sandbox() -> Self {
        let launch = Self::new("berth-sandbox");
        let data = launch.directory.path().display().to_string();
        launch
            .flag("data-dir", data)
            .flag("instance", unique_name())
            .flag("warm", 0)
            .env("BERTH_PULL", "never")
    }

    /// `berth serve` on SQLite, using `sandbox`.
    pub fn orchestrator(sandbox: &Service) -> Self {
        Self::orchestrator_alone().flag("sandbox", sandbox.url())
    }

    /// `berth serve` on SQLite, whose sandbox service is down unless the test names one.
    pub fn orchestrator_alone() -> Self {
        let launch = Self::new("berth");
        let database = format!("sqlite://{}/berth.db", launch.directory.path().display());
        let nowhere = format!("http://{}", launch.closed_port.address());
        launch.flag("database", database).env("BERTH_SANDBOX", nowhere)
    }

    fn new(name: &str) -> Self {
        let (port, monitor_port) = (Port::reserve(), Port::reserve());
        let (listen, monitor_listen) = (port.address(), monitor_port.address());
        Self {
            program: binary(name),
            flags: BTreeMap::new(),
            variables: BTreeMap::new(),
            credentials: Credentials::default(),
            port,
            monitor_port,
            directory: TempDir::new().expect("a temporary directory"),
            closed_port: Port::reserve(),
        }
        .flag("listen", listen)
        .flag("monitor-listen", monitor_listen)
    }

    /// Sets `--name=value`, in place of any earlier value.
    pub fn flag(mut self, name: &str, value: impl Display) -> Self {
        self.flags.insert(name.to_owned(), Some(value.to_string()));
        self
    }

    pub fn switch(mut self, name: &str) -> Self {
        self.flags.insert(name.to_owned(), None);
        self
    }

    /// Leaves out a flag that the harness would pass.
    pub fn without(mut self, name: &str) -> Self {
        self.flags.remove(name);
        self
    }

    pub fn env(mut self, name: &str, value: impl Display) -> Self {
        self.variables.insert(name.to_owned(), value.to_string());
        self
    }

    pub fn envs(self, all: impl IntoIterator<Item = (impl AsRef<str>, impl Display)>) -> Self {
        all.into_iter().fold(self, |launch, (name, value)| launch.env(name.as_ref(), value))
    }

    /// The credentials that the test's own clients present to the service.
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.credentials = credentials;
        self
    }

    /// Runs this copy of the binary, not the one that cargo built.
    pub fn program(mut self, path: &Path) -> Self {
        self.program = path.to_owned();
        self
    }

    /// Returns once the service reports that it is serving.
    pub async fn start(self) -> Service {
        Service::start(self).await
    }

    /// Starts a service that must refuse to start, and returns its output.
    pub async fn refusal(self) -> String {
        let mut process = Process::spawn(&mut self.command());
        assert!(!process.wait().await.success(), "start-up failed with status 0");
        process.logs()
    }

    pub(super) fn command(&self) -> Command {
        let flags = self.flags.iter().map(|(name, value)| match value {
            Some(value) => format!("--{name}={value}"),
            None => format!("--{name}"),
        });
        let mut command = self.without_arguments();
        command.arg("serve").args(flags);
        command
    }

    pub(super) fn without_arguments(&self) -> Command {
        let mut command = isolated(&self.program);
        command.envs(&self.variables).current_dir(&self.directory);
        command
    }
}
