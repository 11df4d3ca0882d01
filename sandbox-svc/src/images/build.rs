//! Runs an environment's set-up in a container and commits the result.
//!
//! The engine's own builder is not used: it cannot limit processes or choose a runtime, and
//! package names would have to be quoted into a Dockerfile.

use berth_api::sandbox::v1::prepare_image_response::Update;
use berth_api::sandbox::v1::{Network, NetworkMode, Resources, Setup};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::DropGuard;

use super::{ImageError, Images, Progress};
use crate::egress::is_proxy_variable;
use crate::engine::{Blueprint, Role};
use crate::ids::Key;
use crate::link::{Link, LinkError, Settings};

const LIMITS: Resources =
    Resources { memory_bytes: 4 << 30, cpus: 4.0, processes: 2048, disk_bytes: 0 };

/// What a set-up may reach, whatever its sandbox may.
static NETWORK: Network = Network { mode: NetworkMode::Open as i32, allowed_hosts: Vec::new() };

/// How much of a failing step's log fits in an error. `PrepareImage` streams all of it.
const LOG_TAIL_BYTES: usize = 1000;

const VARIABLES: [&str; 2] = ["DEBIAN_FRONTEND=noninteractive", "PIP_BREAK_SYSTEM_PACKAGES=1"];

// What the user wrote arrives as these scripts' arguments, never as part of their text.
const APT: &str = r#"apt-get update && apt-get install --yes --no-install-recommends -- "$@" &&
    rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb"#;
const PIP: &str = r#"python3 -m pip install --no-cache-dir -- "$@""#;
const SCRIPT: &str = r#"exec "$(command -v bash || command -v sh)" -e -c "$1" script"#;

impl Images {
    #[tracing::instrument(name = "build image", skip_all, fields(tag))]
    pub(super) async fn build(
        &self,
        tenant: &str,
        base_id: &str,
        setup: &Setup,
        tag: &str,
        progress: &Progress,
    ) -> Result<String, ImageError> {
        let _slot = self.build_slots.acquire().await;
        let hold = self.holds.mint();
        let built = async {
            let blueprint = Blueprint {
                role: Role::Build,
                files: hold.files,
                image_id: base_id,
                resources: LIMITS,
                network: self.settings.build_egress.network_to_join(&self.engine, &NETWORK).await?,
                runtime: self.settings.runtime.as_deref(),
            };
            let container = self.engine.start(&blueprint).await?;
            let _proxy = self.start_proxy(tenant, &container).await?;
            let deadline = Instant::now() + self.settings.build_timeout;
            let script = Vec::from_iter((!setup.script.is_empty()).then(|| setup.script.clone()));
            let steps =
                [("apt", APT, &setup.apt), ("pip", PIP, &setup.pip), ("script", SCRIPT, &script)];
            for (step, program, arguments) in steps.into_iter().filter(|step| !step.2.is_empty()) {
                let command = ["sh", "-c", program, step].map(String::from);
                let command = [&command[..], arguments].concat();
                self.run_step(&container, step, command, deadline, progress).await?;
            }
            let _ = progress.send(Update::Step("commit".into()));
            Ok(self.engine.commit(&container, tag, tenant).await?)
        };
        let built: Result<String, ImageError> = built.await;
        // If this fails, the sweep takes the container for an orphan.
        let _ = self.engine.remove_containers_of(hold.files).await;
        let outcome = if built.is_ok() { "built" } else { "failed" };
        tracing::info!(tenant, tag, outcome, "ran an environment's set-up");
        metrics::counter!("berth_sandbox_builds_total", "outcome" => outcome).increment(1);
        built
    }

    /// Serves the container's connections until the result is dropped.
    async fn start_proxy(
        &self,
        tenant: &str,
        container: &str,
    ) -> Result<Option<DropGuard>, ImageError> {
        let egress = &self.settings.build_egress;
        if !egress.uses_proxy(&NETWORK) {
            return Ok(None);
        }
        let attachment = self.engine.attach(container).await?;
        let settings = Settings { proxy: true, ..Default::default() };
        let link = tokio::select! {
            biased;
            link = Link::connect(attachment.output, attachment.input, settings) => link,
            () = self.engine.stopped(container) => Err(LinkError::Lost),
        };
        let link = link.map_err(|cause| ImageError::Setup {
            step: "first",
            outcome: "did not start: the image must be for Linux and for this processor".into(),
            log: cause.to_string(),
        })?;
        let owner = Key { tenant: tenant.into(), id: "(set-up)".into() };
        Ok(egress.serve(owner, &NETWORK, link))
    }

    fn step_variables(&self) -> Vec<String> {
        let mut variables =
            [&VARIABLES.map(String::from)[..], &self.settings.build_variables].concat();
        if self.settings.build_egress.uses_proxy(&NETWORK) {
            // A proxy that the operator named there is the upstream of ours.
            variables.retain(|pair| !is_proxy_variable(pair));
            variables.extend(
                berth_wire::proxy_variables().map(|(name, value)| format!("{name}={value}")),
            );
        }
        variables
    }

    async fn run_step(
        &self,
        container: &str,
        step: &'static str,
        command: Vec<String>,
        deadline: Instant,
        progress: &Progress,
    ) -> Result<(), ImageError> {
        let _ = progress.send(Update::Step(step.into()));
        let mut tail = Vec::new();
        let running = self.engine.run(container, command, self.step_variables(), |output| {
            let _ = progress.send(Update::Log(String::from_utf8_lossy(output).into()));
            tail.extend_from_slice(output);
            tail.drain(..tail.len().saturating_sub(LOG_TAIL_BYTES));
        });
        let outcome = match timeout_at(deadline, running).await {
            Ok(exit_code) => match exit_code? {
                0 => return Ok(()),
                code => format!("exited with status {code}"),
            },
            Err(_) => {
                let limit = humantime::format_duration(self.settings.build_timeout);
                format!("ran past --build-timeout ({limit})")
            }
        };
        Err(ImageError::Setup { step, outcome, log: String::from_utf8_lossy(&tail).into() })
    }
}
