//! Captures what a program writes during an execution.
//!
//! Each execution has its own pipes, so a job that it leaves running cannot write into the next
//! execution's result. Such a job's later output is read and discarded, so that the job neither
//! blocks nor gets SIGPIPE.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::os::unix::fs::fchown;
use std::process::Command;
use std::time::Duration;

use nix::errno::Errno;
use tokio::io::Interest;
use tokio::net::unix::pipe::Receiver;

use super::{Execution, Kind};
use crate::account::Account;
use crate::scratch::Scratch;

/// The most that a pipe can be made to hold.
const PIPE_CAPACITY: usize = 1 << 20;
/// How long to wait for a writer that outlives the command, such as `tee` in `exec > >(tee log)`.
const LINGER: Duration = Duration::from_millis(25);

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; 64 << 10]);
}

/// A program's standard output and error.
pub struct Capture {
    pipes: [Receiver; 2],
    keep_open: Option<[File; 2]>,
}

impl Capture {
    /// Creates the named pipes `stdout` and `stderr`, for an interpreter to open.
    pub fn new(scratch: &Scratch) -> io::Result<Self> {
        let stdout = scratch.output("stdout")?;
        let stderr = scratch.output("stderr")?;
        Ok(Self { pipes: [stdout.0, stderr.0], keep_open: Some([stdout.1, stderr.1]) })
    }

    /// Gives the command two pipes. The account owns them, so that it can open `/dev/stdout`.
    pub fn attach(command: &mut Command, account: &Account) -> io::Result<Self> {
        let pipe = || {
            let (reader, writer) = io::pipe()?;
            fchown(&writer, Some(account.uid), Some(account.gid))?;
            io::Result::Ok((Receiver::from_owned_fd(reader.into())?, writer))
        };
        let (stdout, stderr) = (pipe()?, pipe()?);
        command.stdout(stdout.1).stderr(stderr.1);
        Ok(Self { pipes: [stdout.0, stderr.0], keep_open: None })
    }

    /// Reads a terminal, all of whose output counts as standard output.
    pub fn of_terminal(master: File) -> io::Result<Self> {
        let (no_errors, _) = io::pipe()?;
        let pipes =
            [Receiver::from_file_unchecked(master)?, Receiver::from_owned_fd(no_errors.into())?];
        Ok(Self { pipes, keep_open: None })
    }

    /// Captures until `work` ends, including all that was written by then.
    pub async fn during<T>(self, execution: &Execution, work: impl Future<Output = T>) -> T {
        let Self { pipes, keep_open } = self;
        let open = [Cell::new(true), Cell::new(true)];
        let keep = |index: usize, bytes: &[u8]| {
            if open[index].get() {
                execution.update(|state| state.outputs[index].append(bytes));
            }
        };
        // After a stop, the shell's stderr only lists the jobs that the guest killed, so discard
        // it.
        let mute_errors_once_stopped = async {
            if execution.kind == Kind::Command {
                execution.stopped().await;
                drain(&pipes[1], |bytes| keep(1, bytes));
                open[1].set(false);
            }
            std::future::pending().await
        };
        let pump = async |index: usize| {
            loop {
                execution.wait_for_followers(index).await;
                if !read_when_ready(&pipes[index], |bytes| keep(index, bytes)).await {
                    break;
                }
            }
        };
        let pump_both = async || tokio::join!(pump(0), pump(1));
        let result = tokio::select! {
            biased;
            never = mute_errors_once_stopped => never,
            result = work => result,
            never = async { pump_both().await; std::future::pending().await } => never,
        };
        drop(keep_open);

        let ended = [0, 1].map(|index| drain(&pipes[index], |bytes| keep(index, bytes)));
        if ended == [true, true] {
            return result;
        }
        // Wait for the reader first, or a slow one would use up the time that is meant for the
        // writer.
        execution.owner_caught_up().await;
        if tokio::time::timeout(LINGER, pump_both()).await.is_err() {
            for pipe in pipes {
                tokio::task::spawn_local(
                    async move { while read_when_ready(&pipe, |_| ()).await {} },
                );
            }
        }
        result
    }
}

/// Reads what is in the pipe now, and returns whether every writer has closed it.
fn drain(pipe: &Receiver, keep: impl Fn(&[u8])) -> bool {
    let mut drained = 0;
    while drained <= PIPE_CAPACITY {
        match read(pipe, &keep) {
            Ok(0) => return true,
            Ok(count) => drained += count,
            Err(_) => break,
        }
    }
    false
}

/// Returns whether there may be more.
async fn read_when_ready(pipe: &Receiver, keep: impl Fn(&[u8])) -> bool {
    if pipe.ready(Interest::READABLE).await.is_err() {
        return false;
    }
    let more = match pipe.try_io(|| Ok(read(pipe, keep)?)) {
        Ok(count) => count > 0,
        Err(error) => error.kind() == io::ErrorKind::WouldBlock,
    };
    // Yield, so that a program which never stops writing cannot starve the guest's other work.
    tokio::task::yield_now().await;
    more
}

fn read(pipe: &Receiver, keep: impl Fn(&[u8])) -> Result<usize, Errno> {
    BUFFER.with_borrow_mut(|buffer| {
        let count = nix::unistd::read(pipe, buffer)?;
        keep(&buffer[..count]);
        Ok(count)
    })
}
