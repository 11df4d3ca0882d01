//! Spawns the user's programs, and reaps every process that ends up as the guest's child.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::process::Command;

use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::sync::watch;

#[derive(Default)]
pub struct Children(RefCell<HashMap<Pid, watch::Sender<Option<i32>>>>);

pub struct Child {
    pub pid: Pid,
    exit_code: watch::Receiver<Option<i32>>,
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
