//! Checks that the engine enforces a container's limits.
//!
//! An engine that lacks a control group does not fail a create. It drops the limit, with at most a
//! warning. Engines differ in where they admit that, so all three places are read.

use bollard::models::{HostConfig, SystemInfo, SystemInfoCgroupDriverEnum};

use super::{Engine, EngineError, Result};

impl Engine {
    /// Only a good answer is remembered, so a mended engine needs no restart of the service.
    pub(super) async fn check_limit_support(&self) -> Result<()> {
        let ask = async || refuse(unsupported(&self.checked(self.client().await?.info().await)?));
        self.can_limit.get_or_try_init(ask).await.copied()
    }

    /// For a container that has been created and not yet started.
    pub(super) async fn check_limits(
        &self,
        id: &str,
        asked: &HostConfig,
        warnings: Vec<String>,
    ) -> Result<()> {
        refuse(warnings.into_iter().filter(|warning| drops_a_limit(warning)).collect())?;
        let inspected = self.checked(self.client().await?.inspect_container(id, None).await)?;
        refuse(not_kept(asked, &inspected.host_config.unwrap_or_default()))
    }
}

fn refuse(problems: Vec<String>) -> Result<()> {
    if problems.is_empty() {
        Ok(())
    } else {
        Err(EngineError::LimitsDiscarded(problems.join("; ")))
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

/// The warning about swap accounting is not one: the limit on memory still holds, and a kernel
/// built without swap gives that warning too.
fn drops_a_limit(warning: &str) -> bool {
    let warning = warning.to_lowercase();
    let is_dropped = ["discard", "not support"].iter().any(|words| warning.contains(words));
    let is_ours =
        ["memory", "pids", "cpu", "cgroup", "limit"].iter().any(|word| warning.contains(word));
    is_dropped && is_ours && !warning.contains("swap")
}

fn not_kept(asked: &HostConfig, kept: &HostConfig) -> Vec<String> {
    let limits = [
        ("memory", asked.memory == kept.memory),
        ("processes", asked.pids_limit == kept.pids_limit),
        ("CPU", asked.cpu_quota == kept.cpu_quota && asked.cpu_period == kept.cpu_period),
    ];
    let lost = limits.into_iter().filter(|(_, is_kept)| !is_kept);
    lost.map(|(what, _)| format!("it did not keep the limit on {what}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_warning_that_drops_a_limit_counts() {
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
