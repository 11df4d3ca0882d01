//! Turns a create request into a checked spec, under the operator's policy.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::{Duration, SystemTime};

use berth_api::sandbox::v1::{
    Broker, CreateSandboxRequest, Network, NetworkMode, Resources, Setup,
};
use berth_shared::duration;
use berth_shared::egress::BoundHost;
use berth_shared::id::ClientId;
use berth_shared::spec::{self, at_most};
use berth_shared::status::invalid;
use tonic::Status;

use crate::egress::Route;
use crate::sandboxes::Spec;
use crate::sandboxes::{NewSandbox, Variables};

pub const MAX_LIFETIME: Duration = Duration::from_secs(3650 * 86_400);

const MAX_BROKER_HOSTS: usize = 16_384;
const MAX_SUBJECT_BYTES: usize = 256;
const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 1024;

/// The operator's defaults and limits for new sandboxes.
pub struct Policy {
    pub default_image: String,
    pub open_route: Route,
    /// The most that one sandbox may have.
    pub ceilings: Resources,
}

impl Policy {
    pub fn new_sandbox(&self, request: CreateSandboxRequest) -> Result<NewSandbox, Status> {
        let workdir = spec::workdir(&request.workdir)?;
        let names_workdir = !workdir.is_empty();
        let network = self.network(request.network)?;
        let spec = Spec {
            image: self.image(&request.image)?,
            setup: spec::setup(request.setup)?,
            resources: self.resources(request.resources)?,
            broker: self.broker(request.broker.unwrap_or_default(), &network)?,
            network,
            variables: spec::variables(request.variables)?,
            user: spec::user(&request.user)?,
            workdir: if workdir == spec::DEFAULT_WORKDIR { String::new() } else { workdir },
        };
        let names_image = !request.image.trim().is_empty() || spec.setup != Setup::default();
        let lifetime = duration::positive("lifetime", request.lifetime, MAX_LIFETIME)?;
        Ok(NewSandbox {
            spec,
            names_image,
            names_workdir,
            labels: labels(request.labels)?,
            lifetime_end: lifetime.map(|lifetime| SystemTime::now() + lifetime),
            snapshot_id: ClientId::optional("snapshot_id", &request.snapshot_id)?.map(Into::into),
            forked_from: None,
        })
    }

    pub fn image(&self, name: &str) -> Result<String, Status> {
        Ok(spec::image(if name.trim().is_empty() { &self.default_image } else { name })?)
    }

    /// The broker that a sandbox with this network gets, if any.
    pub fn broker(&self, broker: Broker, network: &Network) -> Result<Option<Broker>, Status> {
        if broker == Broker::default() {
            return Ok(None);
        }
        ClientId::parse("broker.name", &broker.name)?;
        at_most("broker.subject", broker.subject.len(), MAX_SUBJECT_BYTES, "bytes")?;
        at_most("broker.hosts", broker.hosts.len(), MAX_BROKER_HOSTS, "entries")?;
        for (index, host) in broker.hosts.iter().enumerate() {
            let parsed = host.parse::<BoundHost>();
            parsed.map_err(|error| invalid(format!("broker.hosts[{index}]"), error.to_string()))?;
        }
        if network.mode() != NetworkMode::Open || self.open_route == Route::Proxy {
            return Ok(Some(broker));
        }
        if broker.required {
            let problem = "secrets that are bound to hosts need the proxy, which this service's \
                           open network does not use; use the limited mode";
            return Err(invalid("broker", problem));
        }
        Ok(None)
    }

    fn resources(&self, requested: Option<Resources>) -> Result<Resources, Status> {
        let filled = spec::resources(requested)?;
        let requested = requested.unwrap_or_default();
        let ceiling = self.ceilings;
        check_ceiling("memory_bytes", "memory", requested.memory_bytes, ceiling.memory_bytes)?;
        check_ceiling("cpus", "cpus", requested.cpus, ceiling.cpus)?;
        check_ceiling("processes", "processes", requested.processes, ceiling.processes)?;
        check_ceiling("disk_bytes", "disk", requested.disk_bytes, ceiling.disk_bytes)?;
        // A default that exceeds a ceiling is lowered rather than refused, since the caller did not
        // ask for it.
        Ok(Resources {
            memory_bytes: filled.memory_bytes.min(ceiling.memory_bytes),
            cpus: filled.cpus.min(ceiling.cpus),
            processes: filled.processes.min(ceiling.processes),
            disk_bytes: filled.disk_bytes.min(ceiling.disk_bytes),
        })
    }

    fn network(&self, network: Option<Network>) -> Result<Network, Status> {
        let network = spec::network(network)?;
        if network.mode() == NetworkMode::Open && self.open_route == Route::None {
            return Err(invalid(
                "network.mode",
                "this service offers no open network; use limited",
            ));
        }
        Ok(network)
    }
}

/// Checks variables, and reports a problem under `field` rather than `variables`.
pub fn variables(field: &str, values: Variables) -> Result<Variables, Status> {
    spec::variables(values)
        .map_err(|error| invalid(error.field.replacen("variables", field, 1), error.problem))
}

fn check_ceiling<T: Display + PartialOrd>(
    field: &str,
    flag: &str,
    requested: T,
    ceiling: T,
) -> Result<(), Status> {
    if requested > ceiling {
        let problem =
            format!("is {requested}; this service allows {ceiling} (--max-sandbox-{flag})");
        return Err(invalid(format!("resources.{field}"), problem));
    }
    Ok(())
}

fn labels(labels: BTreeMap<String, String>) -> Result<BTreeMap<String, String>, Status> {
    at_most("labels", labels.len(), MAX_LABELS, "entries")?;
    for (name, value) in &labels {
        at_most(&format!("labels[{name:?}]"), name.len() + value.len(), MAX_LABEL_BYTES, "bytes")?;
    }
    Ok(labels)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(change: impl FnOnce(&mut CreateSandboxRequest)) -> Result<Spec, String> {
        let mut request = CreateSandboxRequest::default();
        change(&mut request);
        let ceilings = spec::resources(None).unwrap();
        let policy =
            Policy { default_image: "berth-base".into(), open_route: Route::None, ceilings };
        policy
            .new_sandbox(request)
            .map(|new| new.spec)
            .map_err(|error| berth_shared::status::field(&error).unwrap())
    }

    #[test]
    fn explicit_defaults_give_the_same_spec() {
        let explicit = check(|request| {
            request.image = "berth-base\n".into();
            request.workdir = "/workspace/".into();
            request.resources = spec::resources(None).ok();
            request.network.get_or_insert_default().set_mode(NetworkMode::None);
            request.setup.get_or_insert_default().script = " \r\n".into();
        });
        assert_eq!(explicit, check(|_| {}));
    }

    #[test]
    fn each_error_names_its_field() {
        type Change = fn(&mut CreateSandboxRequest);
        let cases: [(&str, Change); 12] = [
            ("user", |r| r.user = "a b".into()),
            ("workdir", |r| r.workdir = "app".into()),
            ("resources.cpus", |r| r.resources.get_or_insert_default().cpus = f64::NAN),
            ("resources.memory_bytes", |r| r.resources.get_or_insert_default().memory_bytes = 512),
            ("resources.processes", |r| r.resources.get_or_insert_default().processes = -1),
            ("network.mode", |r| r.network.get_or_insert_default().mode = 9),
            ("network.mode", |r| r.network.get_or_insert_default().set_mode(NetworkMode::Open)),
            ("network.allowed_hosts", |r| {
                r.network.get_or_insert_default().allowed_hosts.push("a.test".into())
            }),
            ("setup.apt[0]", |r| r.setup.get_or_insert_default().apt.push("-o=x".into())),
            ("setup.script", |r| r.setup.get_or_insert_default().script = "l\0s\0".into()),
            ("variables[\"A=B\"]", |r| drop(r.variables.insert("A=B".into(), String::new()))),
            ("labels", |r| {
                r.labels = (0..=MAX_LABELS).map(|n| (n.to_string(), String::new())).collect()
            }),
        ];
        for (field, change) in cases {
            assert_eq!(check(change), Err(field.into()));
        }
    }
}
