//! Checks the directory that one command is to run in.

use std::io;
use std::path::Path;

use berth_wire::message::Fault;

use crate::blocking::as_user;

/// Refuses a directory that the user cannot enter. An empty one means the shell's, and passes.
pub async fn check_cwd(cwd: &str) -> Result<(), Fault> {
    if cwd.is_empty() {
        return Ok(());
    }
    let cwd = cwd.to_owned();
    as_user(move || {
        // Looking up `.` in it needs what entering it needs.
        Path::new(&cwd).join(".").metadata().map(drop).map_err(|error| cannot_enter(&cwd, &error))
    })
    .await
}

pub fn cannot_enter(cwd: &str, error: &io::Error) -> Fault {
    let create = if error.kind() == io::ErrorKind::NotFound { "create it, or " } else { "" };
    Fault::invalid("cwd", format!("cannot enter {cwd}: {error}; {create}name another folder"))
}
