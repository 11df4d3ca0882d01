//! Finds the processes that an execution started, however they have detached themselves.
//!
//! A container cannot make cgroups, and sessions, process groups and variables are all things that
//! daemons shed. Resource limits are not. Linux ignores the limit on resident memory, so the guest
//! sets it to a number that names the execution, and every descendant inherits that tag.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};
use std::{fs, ptr};

use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::account;

/// Four petabytes, so that a program that does heed the limit is not held back.
const FIRST_TAG: u64 = 1 << 52;
/// Shells set this limit in kibibytes.
const TAG_STEP: u64 = 1024;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tag(u64);

impl Tag {
    pub fn nth(number: u64) -> Self {
        Self(FIRST_TAG + number * TAG_STEP)
    }
}

/// The processes of one execution.
pub struct Family {
    tag: Tag,
    /// The process that runs the execution. It is not a member.
    root: Pid,
    /// The user's own `ulimit -m` can displace the tag. The root's children from this moment on, and
    /// their descendants, are members all the same.
    founded: Instant,
}

pub struct Process {
    pub pid: Pid,
    parent: Pid,
    pub tag: Option<Tag>,
    pub threads: u64,
    dead: bool,
    started: u64,
}

impl Family {
    /// Makes whatever `root` starts from now on a member.
    pub fn found(root: Pid, tag: Tag) -> Self {
        account::with_real_ids_of_user(|| resident_limit(root, Some(tag)));
        Self { tag, root, founded: Instant::now() }
    }

    /// Kills every member, and returns whether there were any.
    pub fn kill(&self) -> bool {
        // Stopped, members can neither fork out of reach nor act on each other's deaths.
        let mut stopped = HashSet::new();
        loop {
            let known = stopped.len();
            for pid in self.members(&user_processes()) {
                if stopped.insert(pid) {
                    let _ = kill(pid, Signal::SIGSTOP);
                }
            }
            if stopped.len() == known {
                break;
            }
        }
        for &pid in &stopped {
            let _ = kill(pid, Signal::SIGKILL);
        }
        !stopped.is_empty()
    }

    /// Kills every member and waits until they are gone, which a process stuck in I/O may never be.
    pub async fn end(&self) {
        for _ in 0..500 {
            if !self.kill() {
                return;
            }
            tokio::time::sleep(Duration::from_millis(4)).await;
        }
    }

    fn members(&self, processes: &[Process]) -> Vec<Pid> {
        let by_pid: HashMap<_, _> =
            processes.iter().map(|process| (process.pid, process)).collect();
        let founded =
            ticks_since_boot().saturating_sub(self.founded.elapsed().as_millis() as u64 / 10 + 1);
        let is_member = |process: &&Process| {
            let ancestry =
                std::iter::successors(Some(*process), |p| by_pid.get(&p.parent).copied());
            // The nearest tag decides, in case a program has set the limit for itself.
            let mut ancestry = ancestry.take(processes.len()).take_while(|p| p.pid != self.root);
            let verdict = ancestry.find_map(|ancestor| match ancestor.tag {
                Some(tag) => Some(tag == self.tag),
                None if ancestor.parent != self.root => None,
                None => Some(ancestor.started >= founded),
            });
            verdict == Some(true)
        };
        processes.iter().filter(is_member).map(|process| process.pid).collect()
    }
}

/// Every live process but the guest.
pub fn user_processes() -> Vec<Process> {
    let mut processes = slot_holders();
    processes.retain(|process| !process.dead);
    processes
}

/// The same, and the dead that nobody has reaped, which count against the limit on processes too.
pub fn slot_holders() -> Vec<Process> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut processes: Vec<_> = pids.filter(|&pid| pid != 1).filter_map(describe).collect();
    account::with_real_ids_of_user(|| {
        for process in &mut processes {
            let limit = resident_limit(process.pid, None);
            process.tag = limit.filter(|limit| (FIRST_TAG..2 * FIRST_TAG).contains(limit)).map(Tag);
        }
    });
    processes
}

fn describe(pid: i32) -> Option<Process> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name comes in parentheses and may hold anything.
    let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    let fields: Vec<_> = after_name.split_ascii_whitespace().collect();
    let threads = fields.get(17)?.parse().ok()?;
    Some(Process {
        pid: Pid::from_raw(pid),
        parent: Pid::from_raw(fields[1].parse().ok()?),
        tag: None,
        threads,
        // A process whose first thread has ended shows as a zombie while the others run.
        dead: fields[0] == "Z" && threads <= 1,
        started: fields.get(19)?.parse().ok()?,
    })
}

/// Returns the soft limit, and then sets it if given a tag.
#[allow(unsafe_code, reason = "nix has no prlimit")]
fn resident_limit(pid: Pid, tag: Option<Tag>) -> Option<u64> {
    let new = tag.map(|Tag(tag)| libc::rlimit { rlim_cur: tag, rlim_max: libc::RLIM_INFINITY });
    let new = new.as_ref().map_or(ptr::null(), ptr::from_ref);
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `new` is null or points to a live `rlimit`, and `old` is valid for writing.
    let result = unsafe { libc::prlimit(pid.as_raw(), libc::RLIMIT_RSS, new, &mut old) };
    (result == 0).then_some(old.rlim_cur)
}

/// In the hundredths of a second that a process's start time is given in.
fn ticks_since_boot() -> u64 {
    let uptime = fs::read_to_string("/proc/uptime").unwrap_or_default();
    uptime.split(' ').next().and_then(|seconds| seconds.replace('.', "").parse().ok()).unwrap_or(0)
}
