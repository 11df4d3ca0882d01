//! Checks that the engine enforces a container's limits.
//!
//! An engine that lacks a control group still creates the container. It drops the limit, with at
//! most a warning. Engines report this in different places, so all three are checked: the system
//! information, the warnings from the create call, and the created container.

use bollard::models::{HostConfig, SystemInfo, SystemInfoCgroupDriverEnum};

use super::Engine;
use super::error::{EngineError, Result};

impl Engine {
    /// Only success is cached, so the service needs no restart after the engine is fixed.
    pub(super) async fn check_limit_support(&self) -> Result<()> {
        let ask =
            async || fail_if_any(unsupported(&self.checked(self.client().await?.info().await)?));
        self.can_limit.get_or_try_init(ask).await.copied()
    }

    /// Checks a container that has been created but not yet started.
    pub(super) async fn check_limits(
        &self,
        id: &str,
        requested: &HostConfig,
        warnings: Vec<String>,
    ) -> Result<()> {
        fail_if_any(warnings.into_iter().filter(|warning| drops_a_limit(warning)).collect())?;
        let inspected = self.checked(self.client().await?.inspect_container(id, None).await)?;
        fail_if_any(not_kept(requested, &inspected.host_config.unwrap_or_default()))
    }
}

fn fail_if_any(problems: Vec<String>) -> Result<()> {
    if problems.is_empty() {
        Ok(())
    } else {
        Err(EngineError::LimitsDiscarded { evidence: problems })
    }
}

fn unsupported(info: &SystemInfo) -> Vec<String> {
    if info.cgroup_driver == Some(SystemInfoCgroupDriverEnum::NONE) {
        return vec!["it runs without control groups".into()];
    }
    [("memory", info.memory_limit), ("processes", info.pids_limit), ("CPU", info.cpu_cfs_quota)]
        .into_iter()
        .filter(|(_, supported)| *supported == Some(false))
        .map(|(what, _)| format!("it reports no support for a limit on {what}"))
        .collect()
}

/// Whether a warning says that a limit was dropped. The one about swap accounting does not count:
/// the memory limit still holds, and a kernel built without swap gives it too.
fn drops_a_limit(warning: &str) -> bool {
    let warning = warning.to_lowercase();
    let is_dropped = ["discard", "not support"].iter().any(|words| warning.contains(words));
    let is_ours =
        ["memory", "pids", "cpu", "cgroup", "limit"].iter().any(|word| warning.contains(word));
    is_dropped && is_ours && !warning.contains("swap")
}

fn not_kept(requested: &HostConfig, kept: &HostConfig) -> Vec<String> {
    let limits = [
        ("memory", requested.memory == kept.memory),
        ("processes", requested.pids_limit == kept.pids_limit),
        ("CPU", requested.cpu_quota == kept.cpu_quota && requested.cpu_period == kept.cpu_period),
    ];
    let lost = limits.into_iter().filter(|(_, is_kept)| !is_kept);
    lost.map(|(what, _)| format!("it did not keep the limit on {what}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_warnings_about_dropped_limits_are_errors() {
        let lacks = |what: &str, result: &str| {
            drops_a_limit(&format!(
                "Your kernel does not support {what} or the cgroup is not mounted. {result}"
            ))
        };
        assert!(lacks("memory limit capabilities", "Limitation discarded."));
        assert!(lacks("PIDs limit capabilities", "PIDs limit discarded."));
        assert!(lacks("CPU CFS scheduler", "CPU period/quota discarded."));
        assert!(!lacks("swap limit capabilities", "Memory limited without swap."));
        assert!(!drops_a_limit("IPv4 forwarding is disabled. Networking will not work."));
    }
}
