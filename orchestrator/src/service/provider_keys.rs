//! Checks a secret that is a tenant's key for a model provider.

use berth_provider::Providers;

use super::checks::Checked;
use super::error::invalid;
use crate::store::Label;

/// No error quotes `provider`, which may be a key that was put in the wrong field.
pub(super) fn check(providers: &Providers, provider: &str, value: &str, label: &Label) -> Checked {
    const ONLY: &str = "cannot be set for a provider's key, which goes only to its provider";
    let known = Vec::from_iter(providers.list().into_keys());
    if !known.contains(&provider) {
        let problem = format!("must end in one of this server's providers: {}", known.join(", "));
        return Err(invalid("name", problem));
    }
    if label.variable {
        return Err(invalid("variable", ONLY));
    }
    if !label.hosts.is_empty() {
        return Err(invalid("hosts", ONLY));
    }
    if !label.repository_host.is_empty() {
        return Err(invalid("repository_host", ONLY));
    }
    if !value.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(invalid("value", "must be the key alone: one line of ASCII, with no spaces"));
    }
    Ok(())
}
