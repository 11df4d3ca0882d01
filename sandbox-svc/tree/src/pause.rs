//! Stops the user's processes for a while, so that a scan sees the files as they were at one
//! moment.

use std::collections::BTreeSet;
use std::io;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::processes::{ProcessStat, list_processes};

/// The guest cannot tell when its service has crashed, so a pause also ends after this long.
const MAX_PAUSE: Duration = Duration::from_secs(120);
/// How long a process may take to finish the system call that it is in.
const MAX_STOPPING: Duration = Duration::from_secs(2);
/// Longer than a tick of the file system's clock, so that the last change is dated before the scan.
const SETTLE_TIME: Duration = Duration::from_millis(20);

/// The processes continue when this is dropped.
pub struct Pause {
    end: Sender<()>,
    worker: Option<JoinHandle<()>>,
}

impl Pause {
    pub fn begin() -> io::Result<Self> {
        let (began, has_begun) = mpsc::channel();
        let (end, has_ended) = mpsc::channel();
        let worker = thread::Builder::new().spawn(move || {
            let stopped = stop_all();
            let _ = began.send(());
            let _ = has_ended.recv_timeout(MAX_PAUSE);
            // Children were stopped last and continue first, so that a shell never sees a stopped
            // job.
            for &pid in stopped.iter().rev() {
                let _ = kill(pid, Signal::SIGCONT);
            }
        })?;
        let _ = has_begun.recv();
        Ok(Self { end, worker: Some(worker) })
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        let _ = self.end.send(());
        if let Some(worker) = self.worker.take() {
            let _ = worker.join();
        }
    }
}

/// Returns the processes that it stopped. One that the user had already stopped must stay stopped.
fn stop_all() -> BTreeSet<Pid> {
    let mut stopped = BTreeSet::new();
    let started = Instant::now();
    loop {
        let mut all_stopped = true;
        for ProcessStat { pid, state, .. } in list_processes() {
            if !matches!(state, b'T' | b't') && (stopped.insert(pid) || state == b'R') {
                let _ = kill(pid, Signal::SIGSTOP);
                all_stopped = false;
            }
        }
        thread::sleep(SETTLE_TIME);
        if all_stopped || started.elapsed() > MAX_STOPPING {
            return stopped;
        }
    }
}
