//! Starts the user's programs, and reaps every process that ends up as the guest's child.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use berth_wire::WORKSPACE;
use nix::fcntl::OFlag;
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::unistd::{self, Gid, Pid, Uid};
use tokio::sync::watch;

use crate::{Guest, account};

#[derive(Default)]
pub struct Children(RefCell<HashMap<Pid, watch::Sender<Option<i32>>>>);

pub struct Child {
    pub pid: Pid,
    exit_code: watch::Receiver<Option<i32>>,
}

/// A command that runs as the user, in its own Unix session, with its standard streams on
/// /dev/null.
#[allow(unsafe_code, reason = "the steps between fork and exec")]
pub fn user_command(guest: &Guest, program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(guest.environment.variables());
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let drop_privileges = || {
        // When memory runs out, the kernel must kill the user's processes before the guest.
        let score = nix::fcntl::open(c"/proc/self/oom_score_adj", OFlag::O_WRONLY, Mode::empty());
        let _ = score.and_then(|score| unistd::write(score, b"1000"));
        unistd::setsid()?;
        unistd::setgid(Gid::from_raw(account::ID))?;
        unistd::setuid(Uid::from_raw(account::ID))?;
        // Ignore failure: the user may have removed their own access to the workspace, and needs a
        // shell to restore it.
        let _ = unistd::chdir(WORKSPACE);
        Ok(())
    };
    // SAFETY: the closure makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(drop_privileges) };
    command
}

impl Children {
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let pid = Pid::from_raw(command.spawn()?.id().cast_signed());
        let (sender, exit_code) = watch::channel(None);
        self.0.borrow_mut().insert(pid, sender);
        Ok(Child { pid, exit_code })
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.0.borrow().contains_key(&pid)
    }

    pub async fn reap(&self, mut child_changed: tokio::signal::unix::Signal) {
        while child_changed.recv().await.is_some() {
            self.reap_now();
        }
    }

    pub fn reap_now(&self) {
        while let Some((pid, exit_code)) = next_exited() {
            if let Some(waiter) = self.0.borrow_mut().remove(&pid) {
                waiter.send_replace(Some(exit_code));
            }
        }
    }
}

#[allow(unsafe_code, reason = "nix's waitpid loses a child that a real-time signal killed")]
fn next_exited() -> Option<(Pid, i32)> {
    let mut status = 0;
    // SAFETY: `status` is valid for the call to write to.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    let exit_code = if libc::WIFSIGNALED(status) {
        128 + libc::WTERMSIG(status)
    } else {
        libc::WEXITSTATUS(status)
    };
    (pid > 0).then_some((Pid::from_raw(pid), exit_code))
}

impl Child {
    pub fn is_alive(&self) -> bool {
        self.exit_code.borrow().is_none()
    }

    /// Its exit status, or 128 plus the signal that killed it.
    pub async fn exited(&self) -> i32 {
        let mut exit_code = self.exit_code.clone();
        exit_code.wait_for(Option::is_some).await.ok().and_then(|code| *code).unwrap_or_default()
    }

    pub fn signal(&self, signal: Signal) {
        if self.is_alive() {
            let _ = kill(self.pid, signal);
        }
    }
}
