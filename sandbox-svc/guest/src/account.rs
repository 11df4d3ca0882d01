//! The sandbox's user account, and the ways in which the guest acts as that user.
//!
//! The C library changes the ids of every thread at once, so changing those of one thread needs raw
//! system calls.

#![allow(unsafe_code, reason = "raw system calls that take only integers")]

use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, chown};

use berth_wire::{HOME, WORKSPACE};
use nix::libc::{self, c_long};
use nix::sys::stat::{Mode, umask};

/// Both the user's id and the group's.
pub const ID: u32 = 1000;
const NAME: &str = "user";
const UNCHANGED: u32 = u32::MAX;

/// Gives the user a name, a workspace and a home.
pub fn prepare() -> io::Result<()> {
    umask(Mode::from_bits_truncate(0o022));
    nix::unistd::setgroups(&[])?;
    for directory in [WORKSPACE, HOME] {
        fs::create_dir_all(directory)?;
        chown(directory, Some(ID), Some(ID))?;
    }
    // The kernel checks a file's ACL only if its group has permissions. On fuse-overlayfs, checking
    // the ACL of `/` costs a call to the daemon for every absolute path that the user opens.
    let _ = fs::set_permissions("/", Permissions::from_mode(0o705));
    // Ignore failures: a user without a name is inconvenient, but no reason to refuse an image with
    // an unusual /etc.
    let _ = add_entry("/etc/passwd", &format!("{NAME}:x:{ID}:{ID}::{HOME}:/bin/sh"));
    let _ = add_entry("/etc/group", &format!("{NAME}:x:{ID}:"));
    Ok(())
}

/// The image's own name for the user, if it has one.
pub fn name() -> String {
    name_in(&fs::read_to_string("/etc/passwd").unwrap_or_default()).unwrap_or(NAME).to_owned()
}

fn name_in(table: &str) -> Option<&str> {
    let id = ID.to_string();
    table.lines().find(|line| line.split(':').nth(2) == Some(&id))?.split(':').next()
}

fn add_entry(path: &str, entry: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().read(true).append(true).create(true).open(path)?;
    let table = io::read_to_string(&file)?;
    if name_in(&table).is_some() {
        return Ok(());
    }
    let separator = if table.is_empty() || table.ends_with('\n') { "" } else { "\n" };
    writeln!(file, "{separator}{entry}")
}

/// Gives this thread the user's file permissions and no capabilities. Its real id stays root, so
/// the user cannot signal or trace it.
pub fn become_user_on_this_thread() {
    set_ids(libc::SYS_setresgid, UNCHANGED, ID);
    set_ids(libc::SYS_setresuid, UNCHANGED, ID);
}

/// Runs `action` with the user's real ids, which `prlimit` requires of its caller. During that time
/// the user can send signals to the guest.
pub fn with_real_ids_of_user<T>(action: impl FnOnce() -> T) -> T {
    set_ids(libc::SYS_setresgid, ID, UNCHANGED);
    set_ids(libc::SYS_setresuid, ID, UNCHANGED);
    let result = action();
    set_ids(libc::SYS_setresuid, 0, UNCHANGED);
    set_ids(libc::SYS_setresgid, 0, UNCHANGED);
    result
}

fn set_ids(call: c_long, real: u32, effective: u32) {
    // SAFETY: both calls take three integers and touch no memory.
    if unsafe { libc::syscall(call, real, effective, UNCHANGED) } != 0 {
        // Continuing with the wrong ids would do the user's work as root.
        eprintln!("berth-guest: cannot change ids: {}", io::Error::last_os_error());
        std::process::exit(1);
    }
}
