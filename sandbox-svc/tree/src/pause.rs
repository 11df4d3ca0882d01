//! Holds the user's processes still, so that a scan sees the files as they were at one moment.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::processes::processes;

/// The guest cannot tell that its service has crashed, so a pause ends by itself.
const MAX_PAUSE: Duration = Duration::from_secs(120);
/// How long a process may take to finish the system call that it is in.
const MAX_STOPPING: Duration = Duration::from_secs(2);
/// Longer than a tick of the file system's clock, so that the last change lies before the scan.
const SETTLE: Duration = Duration::from_millis(20);

/// The processes go on when this is dropped.
pub struct Pause {
    end: Sender<()>,
    keeper: Option<JoinHandle<()>>,
}

impl Pause {
    pub fn begin() -> io::Result<Self> {
        let ((began, has_begun), (end, has_ended)) = (mpsc::channel(), mpsc::channel());
        let keeper = thread::Builder::new().spawn(move || {
            let stopped = stop_all();
            let _ = began.send(());
            let _ = has_ended.recv_timeout(MAX_PAUSE);
            // Children were stopped last and go on first, so that a shell sees no stopped job.
            for &pid in stopped.iter().rev() {
                let _ = kill(pid, Signal::SIGCONT);
            }
        })?;
        let _ = has_begun.recv();
        Ok(Self { end, keeper: Some(keeper) })
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        let _ = self.end.send(());
        if let Some(keeper) = self.keeper.take() {
            let _ = keeper.join();
        }
    }
}

/// Returns those that it stopped. One that the user had stopped must stay so.
fn stop_all() -> BTreeSet<Pid> {
    let (mut stopped, started) = (BTreeSet::new(), Instant::now());
    loop {
        let mut is_still = true;
        for (pid, state) in states() {
            if !matches!(state, b'T' | b't') && (stopped.insert(pid) || state == b'R') {
                let _ = kill(pid, Signal::SIGSTOP);
                is_still = false;
            }
        }
        thread::sleep(SETTLE);
        if is_still || started.elapsed() > MAX_STOPPING {
            return stopped;
        }
    }
}

/// Every process but the guest, with the letter of its state.
fn states() -> impl Iterator<Item = (Pid, u8)> {
    processes().filter_map(|process| {
        let pid = process.file_name()?.to_str()?.parse().ok().filter(|&pid| pid != 1)?;
        let stat = fs::read(process.join("stat")).ok()?;
        // The name comes in parentheses and may hold anything.
        let state = *stat.rsplit(|&byte| byte == b')').next()?.get(1)?;
        Some((Pid::from_raw(pid), state))
    })
}
