//! Sees a process that has an execution to itself through to its end.

use std::io;
use std::os::unix::fs::fchown;
use std::process::Command;

use nix::sys::signal::Signal;
use tokio::net::unix::pipe;

use super::Child;
use super::family::Family;
use crate::account::Account;
use crate::execution::{Capture, Execution};

/// Captures its output, kills its family if the execution is stopped, and returns its exit status.
pub async fn supervise(execution: &Execution, child: &Child, capture: Capture) -> i32 {
    let family = Family::under(child.pid, execution.tag);
    let wait = async {
        tokio::select! {
            _ = child.exited() => {}
            () = execution.stopped_or_timed_out() => {
                child.signal(Signal::SIGSTOP);
                family.kill();
                child.signal(Signal::SIGKILL);
            }
        }
        let exit_code = child.exited().await;
        if execution.is_stopped() {
            family.kill_and_wait().await;
        }
        exit_code
    };
    capture.during(execution, wait).await
}

/// Gives the command a pipe for its input. The account owns it, so that it can open `/dev/stdin`.
pub fn input_pipe(command: &mut Command, account: &Account) -> io::Result<pipe::Sender> {
    let (reader, writer) = io::pipe()?;
    fchown(&reader, Some(account.uid), Some(account.gid))?;
    command.stdin(reader);
    pipe::Sender::from_owned_fd(writer.into())
}
