//! Validates and normalizes the parts of a sandbox's specification.
//!
//! The sandbox service applies these checks when it creates a sandbox. The orchestrator applies
//! them when an environment is saved, so that an error is reported then and not at the first tool
//! call.

pub mod hosts;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use berth_api::sandbox::v1::{Network, NetworkMode, Resources, Setup};

use self::hosts::HostPattern;
use crate::invalid::{Invalid, invalid};
use crate::text::without_bom;

const DEFAULT_RESOURCES: Resources =
    Resources { memory_bytes: 1 << 30, cpus: 1.0, processes: 512, disk_bytes: 10 << 30 };

pub const DEFAULT_WORKDIR: &str = "/workspace";

const MAX_IMAGE_BYTES: usize = 512;
const MAX_USER_BYTES: usize = 128;
const MAX_WORKDIR_BYTES: usize = 1024;
const MAX_LIST_ENTRIES: usize = 1024;
const MAX_PACKAGE_BYTES: usize = 1024;

// The kernel passes a program at most 128 KiB in one argument or variable, and 2 MiB in all.
const MAX_SCRIPT_BYTES: usize = 100 << 10;
const MAX_VARIABLE_BYTES: usize = 100 << 10;
const MAX_ALL_VARIABLES_BYTES: usize = 512 << 10;

/// An empty name stays empty. The name becomes part of a URL in the engine's API, so it must not be
/// able to change that URL's path or query.
pub fn image(name: &str) -> Result<String, Invalid> {
    let name = name.trim();
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-:@".contains(c))
    };
    at_most("image", name.len(), MAX_IMAGE_BYTES, "bytes")?;
    if !name.is_empty() && !name.split('/').all(is_part) {
        return Err(invalid(
            "image",
            format!("{name:?} is not an image's name, such as python:3.13"),
        ));
    }
    Ok(name.into())
}

/// An empty name stays empty, and means the default user.
pub fn user(user: &str) -> Result<String, Invalid> {
    let user = user.trim();
    let is_name = |name: &str| {
        !name.is_empty()
            && !name.starts_with('-')
            && name.chars().all(|c| c.is_alphanumeric() || "._-@$".contains(c))
    };
    // To the kernel, the largest number means "leave the id as it is".
    let is_in_range = |name: &str| {
        !name.bytes().all(|byte| byte.is_ascii_digit())
            || name.parse::<u32>().is_ok_and(|id| id < u32::MAX)
    };
    at_most("user", user.len(), MAX_USER_BYTES, "bytes")?;
    if !user.is_empty() && !user.splitn(2, ':').all(|name| is_name(name) && is_in_range(name)) {
        return Err(invalid(
            "user",
            format!("{user:?} is not a name or uid, such as root or 1001"),
        ));
    }
    Ok(user.into())
}

/// An empty path stays empty, and means [`DEFAULT_WORKDIR`]. Extra slashes are removed.
pub fn workdir(path: &str) -> Result<String, Invalid> {
    let path = path.trim();
    at_most("workdir", path.len(), MAX_WORKDIR_BYTES, "bytes")?;
    if path.is_empty() {
        return Ok(String::new());
    }
    let names = Vec::from_iter(path.split('/').filter(|name| !matches!(*name, "" | ".")));
    if !path.starts_with('/') || names.contains(&"..") || path.contains(char::is_control) {
        return Err(invalid("workdir", format!("{path:?} is not an absolute path, such as /app")));
    }
    if let Some(top @ (&"proc" | &"sys" | &"dev" | &".berth")) = names.first() {
        return Err(invalid(
            "workdir",
            format!("files in /{top} are not kept; name another folder"),
        ));
    }
    Ok(format!("/{}", names.join("/")))
}

pub fn network(network: Option<Network>) -> Result<Network, Invalid> {
    let network = network.unwrap_or_default();
    let mode = match NetworkMode::try_from(network.mode) {
        Ok(NetworkMode::Unspecified) => NetworkMode::None,
        Ok(mode) => mode,
        Err(_) => {
            return Err(invalid("network.mode", format!("{} is not a mode", network.mode)));
        }
    };
    for (field, is_set) in [
        ("network.allowed_hosts", !network.allowed_hosts.is_empty()),
        ("network.allow_package_managers", network.allow_package_managers),
    ] {
        if is_set && mode != NetworkMode::Limited {
            return Err(invalid(field, "applies only to the limited mode; set network.mode"));
        }
    }
    at_most("network.allowed_hosts", network.allowed_hosts.len(), MAX_LIST_ENTRIES, "entries")?;
    for (index, host) in network.allowed_hosts.iter().enumerate() {
        host.parse::<HostPattern>().map_err(|error| {
            invalid(format!("network.allowed_hosts[{index}]"), format!("is {host:?}; {error}"))
        })?;
    }
    Ok(Network { mode: mode.into(), ..network })
}

pub fn setup(setup: Option<Setup>) -> Result<Setup, Invalid> {
    let Setup { apt, pip, script, npm, cargo, gem, go } = setup.unwrap_or_default();
    at_most("setup.script", script.len(), MAX_SCRIPT_BYTES, "bytes")?;
    no_nul("setup.script", &script)?;
    // A script saved on Windows must behave like the same script saved elsewhere.
    let script = without_bom(&script).replace("\r\n", "\n");
    let script = if script.trim().is_empty() { String::new() } else { script };
    Ok(Setup {
        apt: packages("setup.apt", &apt)?,
        pip: packages("setup.pip", &pip)?,
        npm: packages("setup.npm", &npm)?,
        cargo: packages("setup.cargo", &cargo)?,
        gem: packages("setup.gem", &gem)?,
        go: packages("setup.go", &go)?,
        script,
    })
}

/// Sorted, so that the order in which they are listed does not cause another build.
fn packages(field: &str, names: &[String]) -> Result<Vec<String>, Invalid> {
    at_most(field, names.len(), MAX_LIST_ENTRIES, "entries")?;
    let mut packages = Vec::new();
    for (index, name) in names.iter().enumerate() {
        let field = format!("{field}[{index}]");
        // The first name may be the first line of a file that starts with a byte order mark.
        let name = without_bom(name).trim();
        at_most(&field, name.len(), MAX_PACKAGE_BYTES, "bytes")?;
        if name.is_empty() || name.starts_with('-') || name.contains(char::is_control) {
            return Err(invalid(
                field,
                format!("{name:?} is not one package; for options, use setup.script"),
            ));
        }
        packages.push(name.to_owned());
    }
    packages.sort();
    packages.dedup();
    Ok(packages)
}

pub fn resources(requested: Option<Resources>) -> Result<Resources, Invalid> {
    fn choose<T: Copy + Default + Display + PartialOrd>(
        name: &str,
        requested: T,
        default: T,
        range: RangeInclusive<T>,
    ) -> Result<T, Invalid> {
        let value = if requested == T::default() { default } else { requested };
        range.contains(&value).then_some(value).ok_or_else(|| {
            let advice = format!("use {} to {}, or 0 for {default}", range.start(), range.end());
            invalid(format!("resources.{name}"), format!("is {value}; {advice}"))
        })
    }
    let requested = requested.unwrap_or_default();
    let default = DEFAULT_RESOURCES;
    Ok(Resources {
        memory_bytes: choose(
            "memory_bytes",
            requested.memory_bytes,
            default.memory_bytes,
            32 << 20..=1 << 44,
        )?,
        cpus: choose("cpus", requested.cpus, default.cpus, 0.01..=1024.0)?,
        processes: choose("processes", requested.processes, default.processes, 16..=1 << 20)?,
        disk_bytes: choose(
            "disk_bytes",
            requested.disk_bytes,
            default.disk_bytes,
            1 << 20..=1 << 48,
        )?,
    })
}

pub fn variables(variables: BTreeMap<String, String>) -> Result<BTreeMap<String, String>, Invalid> {
    at_most("variables", variables.len(), MAX_LIST_ENTRIES, "entries")?;
    let mut total = 0;
    for (name, value) in &variables {
        let field = format!("variables[{name:?}]");
        if name.is_empty()
            || name.contains(|c: char| c == '=' || c.is_control() || c.is_whitespace())
        {
            return Err(invalid(field, "is not a variable's name, such as API_URL"));
        }
        no_nul(&field, value)?;
        at_most(&field, name.len() + value.len(), MAX_VARIABLE_BYTES, "bytes")?;
        total += name.len() + value.len();
    }
    at_most("variables", total, MAX_ALL_VARIABLES_BYTES, "bytes")?;
    Ok(variables)
}

pub fn at_most(field: &str, count: usize, limit: usize, unit: &str) -> Result<(), Invalid> {
    if count > limit {
        return Err(invalid(field, format!("has {count} {unit}; use at most {limit}")));
    }
    Ok(())
}

fn no_nul(field: &str, text: &str) -> Result<(), Invalid> {
    if text.contains('\0') {
        return Err(invalid(
            field,
            "contains a NUL, which no program can be given; is it UTF-16 text?",
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setup_saved_on_windows_is_normalized() {
        let typed = |pip: [&str; 2], script: &str| {
            setup(Some(Setup {
                pip: pip.map(Into::into).into(),
                script: script.into(),
                ..Default::default()
            }))
        };
        let windows = typed(["six\r", "attrs"], "\u{feff}cd /\r\nls\r\n");
        assert_eq!(windows.unwrap(), typed(["attrs", "six"], "cd /\nls\n").unwrap());
    }

    #[test]
    fn a_user_and_a_work_folder_are_normalized_or_refused() {
        assert_eq!(user(" 1001:staff\r\n").unwrap(), "1001:staff");
        for name in ["a b", "a:", ":1", "a:b:c", "-1", "4294967295", "99999999999", "a\nb"] {
            assert!(user(name).is_err(), "{name}");
        }
        assert_eq!(workdir("//srv/./my app/\n").unwrap(), "/srv/my app");
        assert_eq!(workdir("/").unwrap(), "/");
        for path in ["app", "~/app", "/a/../b", "/dev/shm", "/a\nb", r"C:\app"] {
            assert!(workdir(path).is_err(), "{path}");
        }
    }

    #[test]
    fn an_image_name_cannot_change_the_rest_of_a_url() {
        assert!(image("registry.test:5000/a/b_c:1.0@sha256:00").is_ok());
        for name in ["../containers/x", "a/../b", "a?b", "a#b", "a%2f", "/a", "a//b", "a b"] {
            assert!(image(name).is_err(), "{name}");
        }
    }
}
