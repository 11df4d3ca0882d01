//! Turns an environment's setup (packages and a script) into a build.
//!
//! What the user wrote is passed to each step as arguments, never as part of a script's text, so
//! it needs no quoting.

use berth_api::sandbox::v1::{Network, NetworkMode, Resources, Setup};

use super::Images;
use crate::backend::{BackendError, BuildSpec, BuildStep, ImageId, ProgressSender, Variable};
use crate::egress::is_proxy_variable;
use crate::ids::Key;

const LIMITS: Resources =
    Resources { memory_bytes: 4 << 30, cpus: 4.0, processes: 2048, disk_bytes: 0 };

/// A setup gets the open network mode, whatever mode its sandboxes have.
static NETWORK: Network = Network {
    mode: NetworkMode::Open as i32,
    allowed_hosts: Vec::new(),
    allow_package_managers: false,
};

const APT: &str = r#"apt-get update && apt-get install --yes --no-install-recommends -- "$@" &&
    rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb"#;
const PIP: &str = r#"python3 -m pip install --no-cache-dir -- "$@""#;
/// Defines `need PROGRAM PACKAGE...`, which installs Debian's packages unless the image has the program.
const NEED: &str = r#"need() {
    command -v "$1" >/dev/null && return
    command -v apt-get >/dev/null ||
        { echo "the image has no $1, and no apt-get to install it with" >&2; return 1; }
    shift
    apt-get update && apt-get install --yes --no-install-recommends ca-certificates "$@" &&
        rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
}"#;
const NPM: &str = r#"need npm npm && npm install --global --cache /tmp/npm-cache -- "$@" &&
    rm -rf /tmp/npm-cache"#;
const CARGO: &str = r#"need cargo cargo gcc libc6-dev && cargo install --root /usr/local -- "$@""#;
const GEM: &str = r#"need gem ruby ruby-dev gcc libc6-dev make && gem install --no-document "$@""#;
const GO: &str = r#"need go golang-go && for package; do
    case $package in *@*) ;; *) package=$package@latest ;; esac
    GOBIN=/usr/local/bin go install "$package" || exit
done"#;
const SCRIPT: &str = r#"mkdir -p /workspace /home/user 2>/dev/null
    exec "$(command -v bash || command -v sh)" -e -c "$1" script"#;

impl Images {
    #[tracing::instrument(name = "build image", skip_all, fields(tag = fingerprint))]
    pub(super) async fn build(
        &self,
        tenant: &str,
        base: &ImageId,
        setup: &Setup,
        fingerprint: &str,
        progress: &ProgressSender,
    ) -> Result<ImageId, BackendError> {
        let _slot = self.build_slots.acquire().await;
        let hold = self.holds.hold_new();
        let egress = &self.settings.egress;
        let spec = BuildSpec {
            files: hold.files,
            tenant,
            fingerprint,
            base,
            resources: LIMITS,
            network: egress.named_network(&NETWORK),
            steps: steps(setup),
            variables: self.step_variables(),
            timeout: self.settings.timeout,
        };
        let owner = Key { tenant: tenant.into(), id: "(set-up)".into() };
        let serve_proxy = |link| egress.serve(owner, &NETWORK, Box::new(|| None), link);
        let serve_proxy = egress.uses_proxy(&NETWORK).then_some(serve_proxy);
        let built = self.backend.build_image(&spec, serve_proxy, progress).await;

        let outcome = if built.is_ok() { "built" } else { "failed" };
        tracing::info!(tenant, tag = fingerprint, outcome, "ran an environment's set-up");
        metrics::counter!("berth_sandbox_builds_total", "outcome" => outcome).increment(1);
        built
    }

    fn step_variables(&self) -> Vec<Variable> {
        let mut variables = vec![
            Variable::new("DEBIAN_FRONTEND", "noninteractive"),
            Variable::new("PIP_BREAK_SYSTEM_PACKAGES", "1"),
        ];
        let mut mirrors = self.settings.egress.mirror_variables(&NETWORK);
        mirrors.retain(|name, _| self.settings.variables.iter().all(|own| own.name != *name));
        variables.extend(mirrors.iter().map(|(name, value)| Variable::new(name, value)));
        variables.extend_from_slice(&self.settings.variables);
        if self.settings.egress.uses_proxy(&NETWORK) {
            // The steps use our proxy, which forwards to any that the operator's variables name.
            variables.retain(|variable| !is_proxy_variable(&variable.name));
            variables.extend(
                berth_wire::proxy_variables().map(|(name, value)| Variable::new(name, value)),
            );
        }
        variables
    }
}

fn steps(setup: &Setup) -> Vec<BuildStep> {
    let script = if setup.script.is_empty() { &[] } else { std::slice::from_ref(&setup.script) };
    let all = [
        ("apt", APT.to_owned(), &setup.apt[..]),
        ("pip", PIP.into(), &setup.pip),
        ("npm", format!("{NEED}\n{NPM}"), &setup.npm),
        ("cargo", format!("{NEED}\n{CARGO}"), &setup.cargo),
        ("gem", format!("{NEED}\n{GEM}"), &setup.gem),
        ("go", format!("{NEED}\n{GO}"), &setup.go),
        ("script", SCRIPT.into(), script),
    ];
    let mut steps = Vec::new();
    for (name, program, arguments) in all {
        if !arguments.is_empty() {
            let shell = ["sh", "-c", &program, name].map(String::from);
            steps.push(BuildStep { name, command: [&shell[..], arguments].concat() });
        }
    }
    steps
}
