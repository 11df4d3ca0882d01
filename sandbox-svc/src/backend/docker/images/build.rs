//! Builds an image by running a setup's steps in a container and committing the result.
//!
//! Docker's own builder is not used: it cannot limit processes or choose a runtime, and package
//! names would have to be quoted into a Dockerfile.

use std::time::Duration;

use bollard::models::ContainerConfig;
use bollard::query_parameters::CommitContainerOptions;
use tokio::time::{Instant, timeout_at};

use super::volumes::Listings;
use super::{BUILT_BY, BUILT_FOR, BUILT_ON, BUILT_REPOSITORY};
use crate::backend::docker::container_spec::{ContainerSpec, Role};
use crate::backend::docker::error::Result;
use crate::backend::docker::guests::ConnectError;
use crate::backend::docker::{Engine, FILES, INSTANCE, strings};
use crate::backend::error::StepFailure;
use crate::backend::{
    BackendError, BuildSpec, BuildStep, ContainerId, ImageId, Progress, ProgressSender, Variable,
};
use crate::link::{Link, Settings};

/// How much of a failed step's log goes into the error. `PrepareImage` streams all of it.
const LOG_TAIL_BYTES: usize = 1000;

/// The engine does not answer a commit until it has copied every file.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(3600);

impl Engine {
    pub async fn build_image<G>(
        &self,
        build: &BuildSpec<'_>,
        serve_proxy: Option<impl FnOnce(Link) -> G>,
        progress: &ProgressSender,
    ) -> Result<ImageId, BackendError> {
        let built = self.run_build(build, serve_proxy, progress).await;
        // If this fails, the sweep removes the container as an orphan.
        let _ = self.remove_containers_of(build.files).await;
        built
    }

    async fn run_build<G>(
        &self,
        build: &BuildSpec<'_>,
        serve_proxy: Option<impl FnOnce(Link) -> G>,
        progress: &ProgressSender,
    ) -> Result<ImageId, BackendError> {
        let BuildSpec { files, base, resources, network, .. } = *build;
        let spec = ContainerSpec {
            role: Role::Build,
            files,
            image: base,
            resources,
            network,
            has_new_volumes: false,
        };
        let container = self.start_container(&spec).await?;
        let _proxy = match serve_proxy {
            Some(serve) => Some(serve(self.connect_for_proxy(&container).await?)),
            None => None,
        };
        let deadline = Instant::now() + build.timeout;
        let volumes = self.list_volumes(&container, base).await?;
        for step in &build.steps {
            self.run_step(&container, build, step, &volumes, deadline, progress).await?;
        }
        let _ = progress.send(Progress::Step("commit"));
        Ok(self.commit(&container, build).await?)
    }

    async fn connect_for_proxy(&self, container: &ContainerId) -> Result<Link, BackendError> {
        let settings = Settings { proxy: true, ..Default::default() };
        self.connect(container, settings).await.map_err(|error| match error {
            ConnectError::Engine(error) => error.into(),
            ConnectError::Guest(cause) => BackendError::SetupFailed {
                step: "first",
                failure: StepFailure::DidNotStart,
                log: cause.to_string(),
            },
        })
    }

    async fn run_step(
        &self,
        container: &ContainerId,
        build: &BuildSpec<'_>,
        step: &BuildStep,
        volumes: &Listings,
        deadline: Instant,
        progress: &ProgressSender,
    ) -> Result<(), BackendError> {
        let _ = progress.send(Progress::Step(step.name));
        let assignment = |Variable { name, value }: &Variable| format!("{name}={value}");
        let variables = build.variables.iter().map(assignment).collect();
        let mut tail = Vec::new();
        let log = |output: &[u8]| {
            let _ = progress.send(Progress::Log(String::from_utf8_lossy(output).into()));
            tail.extend_from_slice(output);
            tail.drain(..tail.len().saturating_sub(LOG_TAIL_BYTES));
        };
        let running = async {
            match self.exec(container, step.command.clone(), variables, log).await? {
                0 => Ok(self
                    .changed_volume(container, volumes)
                    .await?
                    .map(StepFailure::ChangedVolume)),
                code => Ok::<_, BackendError>(Some(StepFailure::Exited(code))),
            }
        };
        let failure = match timeout_at(deadline, running).await {
            Ok(failure) => match failure? {
                None => return Ok(()),
                Some(failure) => failure,
            },
            Err(_) => StepFailure::TimedOut(build.timeout),
        };
        let log = String::from_utf8_lossy(&tail).into();
        Err(BackendError::SetupFailed { step: step.name, failure, log })
    }

    async fn commit(&self, container: &ContainerId, build: &BuildSpec<'_>) -> Result<ImageId> {
        let options = CommitContainerOptions {
            container: Some(container.as_str().into()),
            repo: Some(BUILT_REPOSITORY.into()),
            tag: Some(build.fingerprint.into()),
            pause: true,
            ..Default::default()
        };
        // A commit copies the container's labels, so ours are blanked. Otherwise a container that
        // someone else starts from the image would inherit them, and be removed as our orphan.
        let labels = [
            (INSTANCE, ""),
            (FILES, ""),
            (BUILT_BY, self.instance()),
            (BUILT_FOR, build.tenant),
            (BUILT_ON, build.base.as_str()),
        ];
        let labels = labels.map(|(name, value)| (name.into(), value.into())).into();
        // The container's entry point is the guest, which has deleted its own executable.
        let entrypoint = strings(["sh"]);
        let config = ContainerConfig { labels: Some(labels), entrypoint, ..Default::default() };
        let client = self.client().await?.clone().with_timeout(COMMIT_TIMEOUT);
        Ok(self.checked(client.commit_container(options, config).await)?.id.into())
    }
}
