//! Keeps the guest out of reach of the user's programs, even those that run as root, and lets its
//! threads act as the user.
//!
//! The C library changes the ids of every thread at once, so changing those of one thread needs raw
//! system calls.

#![allow(unsafe_code, reason = "raw system calls")]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use nix::libc::{self, c_long};
use nix::sys::prctl;
use nix::unistd::{Gid, setresgid};

use crate::container;

const UNCHANGED: u32 = u32::MAX;
const CAP_SETPCAP: libc::c_ulong = 8;
const LAST_SIGNAL: libc::c_int = 64;
/// With this, the C library changes the ids of every thread.
const SIGSETXID: libc::c_int = 33;
/// Any group but root's would do.
const SAVED_GROUP: u32 = 65_533;

/// Must be called before any thread is started.
pub fn protect() -> io::Result<()> {
    // A process may change another's resource limits only if all of that one's ids equal its own,
    // and none can equal ids that differ from each other.
    setresgid(Gid::from_raw(0), Gid::from_raw(0), Gid::from_raw(SAVED_GROUP))?;
    // The guest keeps this capability, and its children cannot have it. The kernel lets no process
    // trace, inspect or reschedule one that has a capability which it lacks.
    // SAFETY: the call takes integers and touches no memory.
    if unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_SETPCAP, 0, 0, 0) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // The kernel discards a fatal signal to PID 1 only if it is not blocked at that moment, and the
    // C library blocks them all while it starts a thread.
    set_signal_actions(libc::SIG_IGN);
    Ok(prctl::set_dumpable(false)?)
}

/// A child inherits ignored signals, so it calls this before it runs a program.
pub fn stop_ignoring_signals() {
    set_signal_actions(libc::SIG_DFL);
}

/// Leaves out the two that the guest handles. The C library's call would refuse its reserved ones.
fn set_signal_actions(action: libc::sighandler_t) {
    // The kernel's `sigaction`: a handler, flags, a restorer and a mask.
    let action = [action, 0, 0, 0];
    let no_old_action = std::ptr::null_mut::<libc::c_void>();
    for signal in (1..=LAST_SIGNAL).filter(|it| ![libc::SIGCHLD, SIGSETXID].contains(it)) {
        // SAFETY: the call only reads `action`, which names no function.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, &action, no_old_action, size_of::<u64>())
        };
    }
}

/// The guest's rank when memory runs out. Root can raise it, and nothing can forbid that.
pub struct OomScore {
    file: File,
    original: Vec<u8>,
}

impl OomScore {
    /// `None` under a runtime that has no such file.
    pub fn open() -> Option<Self> {
        const PATH: &str = "/proc/self/oom_score_adj";
        let file = File::options().write(true).open(PATH).ok()?;
        Some(Self { file, original: std::fs::read(PATH).ok()? })
    }

    pub fn restore(&self) {
        let _ = self.file.write_at(&self.original, 0);
    }
}

/// Gives this thread the user's file permissions. Its real id stays root's.
pub fn become_user_on_this_thread() {
    let user = container::user();
    set_ids(libc::SYS_setresgid, UNCHANGED, user.gid);
    set_ids(libc::SYS_setresuid, UNCHANGED, user.uid);
}

/// Runs `action` with the user's real ids, which `prlimit` requires of its caller. During that time
/// the user can send signals to the guest.
pub fn with_real_ids_of_user<T>(action: impl FnOnce() -> T) -> T {
    let user = container::user();
    set_ids(libc::SYS_setresgid, user.gid, UNCHANGED);
    set_ids(libc::SYS_setresuid, user.uid, UNCHANGED);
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
