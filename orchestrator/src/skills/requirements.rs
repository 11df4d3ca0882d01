//! Checks that a session's environment has what a pack requires.

use std::collections::BTreeSet;

use berth_api::sandbox::v1::{Network, NetworkMode};
use berth_api::v1::{Environment, Pack};
use berth_machine::features::web;
use berth_shared::egress::HostPolicy;
use berth_shared::spec::hosts;

/// The port of a required host that names none.
const HTTPS_PORT: u16 = 443;

/// Describes each unmet requirement. `secrets` names the variables that the session's vaults set.
pub fn unmet(pack: &Pack, environment: &Environment, secrets: &BTreeSet<String>) -> Vec<String> {
    let needs = pack.requirements.clone().unwrap_or_default();
    let network = environment.network.clone().unwrap_or_default();
    let setup = environment.setup.clone().unwrap_or_default();
    // Without these, a web tool that the pack enables would be silently disabled.
    let turns_on = |tool: &str| pack.builtin_tools.iter().any(|name| name == tool);
    let searches = needs.search_url || turns_on(web::SEARCH);
    let connects = needs.network || searches || turns_on(web::FETCH);

    let mut unmet = Vec::new();
    if connects && !matches!(network.mode(), NetworkMode::Limited | NetworkMode::Open) {
        unmet.push("a network (network.mode)".into());
    }
    if searches && environment.search_url.is_empty() {
        unmet.push("a search_url".into());
    }
    for host in needs.hosts.iter().filter(|host| !reaches(&network, host)) {
        unmet.push(format!("the host {host} (network.allowed_hosts)"));
    }
    for (list, needed, installed) in
        [("apt", &needs.apt, &setup.apt), ("pip", &needs.pip, &setup.pip)]
    {
        let installed = BTreeSet::from_iter(installed.iter().map(|entry| package(entry)));
        for name in needed.iter().filter(|name| !installed.contains(&package(name))) {
            unmet.push(format!("the package {name} (setup.{list})"));
        }
    }
    let is_set = |name: &String| environment.variables.contains_key(name) || secrets.contains(name);
    for name in needs.variables.iter().filter(|name| !is_set(name)) {
        unmet.push(format!("the variable {name} (variables, or a vault)"));
    }
    unmet
}

pub fn is_package_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.+".contains(c)
}

/// The normalised package name in an entry such as `Scikit_Learn[all]>=1.4`.
fn package(entry: &str) -> String {
    let entry = berth_shared::text::without_bom(entry);
    let name = String::from_iter(entry.trim().chars().take_while(|c| is_package_character(*c)));
    name.to_ascii_lowercase().replace(['_', '.'], "-")
}

pub(super) fn reaches(network: &Network, host: &str) -> bool {
    let policy = HostPolicy::new(network, &[]);
    network.mode() == NetworkMode::Open
        || hosts::host_and_port(host.trim())
            .is_some_and(|(host, port)| policy.check(&host, port.unwrap_or(HTTPS_PORT)).is_ok())
}

#[cfg(test)]
mod tests {
    use berth_api::sandbox::v1::Setup;
    use berth_api::v1::PackRequirements;

    use super::*;

    fn texts<const N: usize>(texts: [&str; N]) -> Vec<String> {
        texts.map(Into::into).into()
    }

    #[test]
    fn only_unmet_requirements_are_reported() {
        let needs = PackRequirements {
            network: true,
            hosts: texts(["API.example.com", "example.com", "db.test:5432", "db.test"]),
            apt: texts(["g++", "jq"]),
            pip: texts(["scikit-learn", "pandas", "jq"]),
            variables: texts(["REGION", "TOKEN", "OTHER"]),
            search_url: false,
        };
        let environment = Environment {
            network: Some(Network {
                mode: NetworkMode::Limited.into(),
                allowed_hosts: texts(["*.example.com", "db.test:5432"]),
                allow_package_managers: false,
            }),
            setup: Some(Setup {
                apt: texts(["g++=4:12", "jq"]),
                pip: texts(["Scikit_Learn[all]>=1.4", "pandas-stubs"]),
                ..Setup::default()
            }),
            variables: [("REGION".into(), "eu".into())].into(),
            ..Environment::default()
        };
        let pack = Pack { requirements: Some(needs), ..Pack::default() };
        assert_eq!(
            unmet(&pack, &environment, &["TOKEN".into()].into()),
            [
                "the host example.com (network.allowed_hosts)",
                "the host db.test (network.allowed_hosts)",
                "the package pandas (setup.pip)",
                "the package jq (setup.pip)",
                "the variable OTHER (variables, or a vault)",
            ]
        );
    }

    #[test]
    fn web_search_requires_a_network_and_a_search_url() {
        let needs = PackRequirements { hosts: texts(["a.test"]), ..PackRequirements::default() };
        let pack = Pack {
            builtin_tools: texts(["web_search"]),
            requirements: Some(needs),
            ..Pack::default()
        };
        let mut environment = Environment::default();
        assert_eq!(
            unmet(&pack, &environment, &BTreeSet::new()),
            ["a network (network.mode)", "a search_url", "the host a.test (network.allowed_hosts)"]
        );
        environment.network =
            Some(Network { mode: NetworkMode::Open.into(), ..Network::default() });
        assert_eq!(unmet(&pack, &environment, &BTreeSet::new()), ["a search_url"]);
    }
}
