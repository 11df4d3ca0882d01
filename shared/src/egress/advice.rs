//! Tells the model, and the user who reads along, how a blocked request could be allowed.

use berth_api::sandbox::v1::BlockedRequest;

use super::registries::is_registry;
use crate::spec::hosts::canonical;

pub fn advice(BlockedRequest { host, port, private }: &BlockedRequest) -> String {
    let server = if matches!(port, 80 | 443) { host.clone() } else { format!("{host}:{port}") };
    if *private {
        return format!(
            "Blocked: {server} is a private address. Do not retry. Only the operator can allow \
             it, with `--allow-private-range` (BERTH_ALLOW_PRIVATE_RANGE)."
        );
    }
    let flag = match u16::try_from(*port) {
        Ok(port) if is_registry(&canonical(host), port) => "--network packages".into(),
        _ => format!("--allow-host {server}"),
    };
    format!(
        "Blocked: this session's network does not reach {server}. Do not retry. Work without it, \
         or tell the user to start a new session with `berth run {flag}`, beside any other network \
         flags."
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_names_the_narrowest_flag() {
        for (host, port, private, flag) in [
            ("PyPI.org", 443, false, "`berth run --network packages`"),
            ("pypi.org", 8443, false, "`berth run --allow-host pypi.org:8443`"),
            ("github.com", 443, false, "`berth run --allow-host github.com`"),
            ("db.test", 80, true, "`--allow-private-range`"),
        ] {
            let advice = advice(&BlockedRequest { host: host.into(), port, private });
            assert!(advice.contains(flag) && advice.contains(host), "{advice}");
        }
    }
}
