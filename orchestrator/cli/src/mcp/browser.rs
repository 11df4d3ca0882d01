//! Opens an address in the user's browser, if this machine has one.

use std::{env, process::Stdio};

use url::Url;

/// A failure is not reported, since the user has been shown the address.
pub fn open(url: &Url) {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
    let program = if let Some(chosen) = variable("BROWSER") {
        chosen
    } else if cfg!(target_os = "macos") {
        "open".into()
    } else if variable("DISPLAY").or(variable("WAYLAND_DISPLAY")).is_some() {
        "xdg-open".into()
    } else {
        return;
    };
    let mut command = tokio::process::Command::new(program);
    command.arg(url.as_str()).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    drop(command.spawn());
}
