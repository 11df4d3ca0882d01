//! The configuration that a container is created with. Every setting that confines one is here.

use std::io;
use std::sync::LazyLock;

use berth_api::sandbox::v1::Resources;
use berth_tree::GUEST_FOLDER;
use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountType,
    MountVolumeOptions,
};
use bytes::Bytes;

use super::{Engine, RESUMABLE, strings, volumes};
use crate::backend::ImageId;
use crate::ids::FilesId;
use crate::link;

const GUEST_PATH: &str = "/.berth/guest";
const HOSTNAME: &str = "sandbox";
const CPU_PERIOD_MICROSECONDS: i64 = 100_000;
pub(super) const SPARE_SUFFIX: &str = "-spare";

/// The capabilities that package managers need.
const BUILD_CAPABILITIES: [&str; 8] =
    ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETFCAP", "SETGID", "SETUID"];

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Belongs to no sandbox yet. Its name says so, which lets a later run of the service delete
    /// its volumes without a quarantine.
    Spare,
    Sandbox,
    /// Runs an environment's setup as root. It has no volumes, and its guest only serves the
    /// proxy.
    Build,
}

pub struct ContainerSpec<'a> {
    pub role: Role,
    pub files: FilesId,
    pub image: &'a ImageId,
    pub resources: Resources,
    /// The Docker network to join. Without one the container has only its loopback.
    pub network: Option<&'a str>,
    /// Whether to fill the volumes from the image. The engine would refill any that is empty, even
    /// one that the user has emptied.
    pub has_new_volumes: bool,
}

impl ContainerSpec<'_> {
    /// Whether the engine's network setup is skipped. A build needs the hosts file that the engine
    /// mounts, because one that we wrote would end up in the image.
    fn skips_network(&self) -> bool {
        self.network.is_none() && self.role != Role::Build
    }
}

/// The container's name. The engine keeps names unique, so two containers never share a sandbox's
/// volumes.
pub(super) fn name(files: FilesId, role: Role) -> String {
    format!("berth-{files}{}", if role == Role::Spare { SPARE_SUFFIX } else { "" })
}

impl Engine {
    pub(super) fn create_body(&self, spec: &ContainerSpec<'_>) -> ContainerCreateBody {
        let ContainerSpec { files, resources, network, .. } = *spec;
        let (entrypoint, capabilities, mounts) = match spec.role {
            Role::Build => (
                strings([GUEST_PATH, berth_wire::SET_UP_ARGUMENT]),
                &BUILD_CAPABILITIES[..],
                Vec::new(),
            ),
            Role::Spare | Role::Sandbox => {
                (strings([GUEST_PATH]), &link::CAPABILITIES[..], self.mounts(spec))
            }
        };
        let mut labels = self.labels(files);
        labels.insert(RESUMABLE.into(), "true".into());
        ContainerCreateBody {
            image: Some(spec.image.as_str().into()),
            labels: Some(labels),
            hostname: Some(HOSTNAME.into()),
            entrypoint,
            cmd: strings([]),
            user: Some("0:0".into()),
            working_dir: Some("/".into()),
            healthcheck: Some(HealthConfig { test: strings(["NONE"]), ..Default::default() }),
            // The guest ignores SIGTERM, so `docker stop` would wait for its whole timeout.
            stop_signal: Some("SIGKILL".into()),
            // Keep standard input open between attachments, so the guest survives a restart of the
            // service.
            open_stdin: Some(true),
            stdin_once: Some(false),
            // Skipping the engine's network setup more than halves the time to start.
            network_disabled: Some(spec.skips_network()),
            host_config: Some(HostConfig {
                network_mode: Some(network.unwrap_or("none").into()),
                runtime: self.settings.runtime.clone(),
                cap_drop: strings(["ALL"]),
                cap_add: Some(capabilities.iter().map(|name| name.to_string()).collect()),
                security_opt: strings(["no-new-privileges"]),
                memory: Some(resources.memory_bytes),
                memory_swap: Some(resources.memory_bytes),
                shm_size: Some(resources.memory_bytes / 2),
                // Unlike NanoCpus, a quota may exceed the machine, so a sandbox fits on any node.
                cpu_period: Some(CPU_PERIOD_MICROSECONDS),
                cpu_quota: Some((resources.cpus * CPU_PERIOD_MICROSECONDS as f64) as i64),
                pids_limit: Some(resources.processes.into()),
                init: Some(false),
                // Any other log driver would copy all of the guest's traffic to disk.
                log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
                mounts: Some(mounts),
                ..Default::default()
            }),
            ..Default::default()
        }
    }

    /// The engine creates these volumes along with the container, unless they exist.
    fn mounts(&self, spec: &ContainerSpec<'_>) -> Vec<Mount> {
        let files = spec.files;
        let mount = |(name, target): (String, &str)| Mount {
            typ: Some(MountType::VOLUME),
            source: Some(name),
            target: Some(target.into()),
            volume_options: Some(MountVolumeOptions {
                no_copy: Some(!spec.has_new_volumes),
                labels: Some(self.labels(files)),
                ..Default::default()
            }),
            ..Default::default()
        };
        volumes::names(files).into_iter().zip(berth_tree::VOLUMES).map(mount).collect()
    }
}

const GUEST: (&str, u32, &[u8]) = (GUEST_PATH, 0o755, link::GUEST_BINARY);

/// A tar archive of the guest alone.
pub(super) fn guest_files() -> Bytes {
    static ARCHIVE: LazyLock<Bytes> = LazyLock::new(|| archive(&[GUEST]));
    ARCHIVE.clone()
}

/// A tar archive of the files that are copied into a new container before it starts.
pub(super) fn extra_files(spec: &ContainerSpec<'_>) -> Bytes {
    // With networking disabled the engine writes no hosts file, and `localhost` would not resolve.
    static WITHOUT_NETWORK: LazyLock<Bytes> = LazyLock::new(|| {
        let hosts = format!("127.0.0.1\tlocalhost\n::1\tlocalhost\n127.0.1.1\t{HOSTNAME}\n");
        archive(&[GUEST, ("/etc/hosts", 0o644, hosts.as_bytes())])
    });
    if spec.skips_network() { WITHOUT_NETWORK.clone() } else { guest_files() }
}

fn archive(files: &[(&str, u32, &[u8])]) -> Bytes {
    let mut builder = tar::Builder::new(Vec::new());
    // This entry replaces whatever else has the folder's name, such as a link that root left.
    let mut folder = tar::Header::new_gnu();
    folder.set_entry_type(tar::EntryType::Directory);
    folder.set_mode(0o755);
    folder.set_size(0);
    builder.append_data(&mut folder, &GUEST_FOLDER[1..], io::empty()).expect("writing to memory");
    for &(path, mode, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(mode);
        header.set_size(content.len() as u64);
        builder.append_data(&mut header, &path[1..], content).expect("writing to memory");
    }
    builder.into_inner().expect("writing to memory").into()
}
