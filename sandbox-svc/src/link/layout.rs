//! Resolves paths against a sandbox's work folder and home.

use berth_wire::message::Layout;
use berth_wire::{DEFAULT_HOME, DEFAULT_WORKDIR};

/// The layout of every sandbox that an older release created.
pub fn default_layout() -> Layout {
    Layout { workdir: DEFAULT_WORKDIR.into(), home: DEFAULT_HOME.into(), ..Layout::default() }
}

/// Makes a path absolute. An empty path means the work folder, and `~` the home directory.
pub fn absolute(layout: &Layout, path: &str) -> String {
    match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => format!("{}{rest}", layout.home),
        _ if path.starts_with('/') => path.into(),
        _ if path.is_empty() || path == "." => layout.workdir.clone(),
        _ => {
            let workdir = layout.workdir.trim_end_matches('/');
            format!("{workdir}/{}", path.strip_prefix("./").unwrap_or(path))
        }
    }
}
