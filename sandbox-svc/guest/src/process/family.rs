//! Finds the *family* of an execution: every process that it started, however they have detached.
//!
//! A container cannot create cgroups, and a daemon can leave its session and process group and
//! clear its variables. But it keeps its resource limits. Linux ignores the limit on resident
//! memory, so the guest sets that to a number which identifies the execution, and every descendant
//! inherits this *tag*.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};
use std::{fs, ptr};

use berth_tree::{ProcessStat, list_processes};
use nix::libc;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::privileges;

/// Four petabytes, so that a program which does obey the limit is not constrained.
const FIRST_TAG: u64 = 1 << 52;
/// Shells set this limit in kibibytes.
const TAG_STEP: u64 = 1024;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tag(u64);

impl Tag {
    pub fn nth(number: u64) -> Self {
        Self(FIRST_TAG + number * TAG_STEP)
    }

    pub fn set_on_this_process(self) {
        let _ = setrlimit(Resource::RLIMIT_RSS, self.0, libc::RLIM_INFINITY);
    }
}

/// The processes of one execution.
pub struct Family {
    tag: Tag,
    /// The process that runs the execution. It is not a member.
    root: Pid,
    /// The user's own `ulimit -m` can overwrite the tag. Children that the root starts after this
    /// moment, and their descendants, are members even so.
    since: Instant,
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
    pub fn start(root: Pid, tag: Tag) -> Self {
        privileges::with_real_ids_of_user(|| resident_limit(root, Some(tag)));
        Self::under(root, tag)
    }

    /// The family of a root that already has the tag.
    pub fn under(root: Pid, tag: Tag) -> Self {
        Self { tag, root, since: Instant::now() }
    }

    /// What remains of an execution whose root has exited.
    pub fn left_by(tag: Tag) -> Self {
        Self { tag, root: Pid::from_raw(-1), since: Instant::now() }
    }

    /// Kills every member, and returns whether there were any.
    pub fn kill(&self) -> bool {
        // Stop all members first, so that none can fork a process that we miss, or react to
        // another's death.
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

    /// Kills every member and waits until they are gone. It gives up after about two seconds, since
    /// a process stuck in I/O may never exit.
    pub async fn kill_and_wait(&self) {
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
        let since =
            ticks_since_boot().saturating_sub(self.since.elapsed().as_millis() as u64 / 10 + 1);
        let is_member = |process: &&Process| {
            let ancestry =
                std::iter::successors(Some(*process), |p| by_pid.get(&p.parent).copied());
            // The nearest tag decides, in case a program has set the limit for itself.
            let mut ancestry = ancestry.take(processes.len()).take_while(|p| p.pid != self.root);
            let verdict = ancestry.find_map(|ancestor| match ancestor.tag {
                Some(tag) => Some(tag == self.tag),
                None if ancestor.parent != self.root => None,
                None => Some(ancestor.started >= since),
            });
            verdict == Some(true)
        };
        processes.iter().filter(is_member).map(|process| process.pid).collect()
    }
}

/// Every live process but the guest.
pub fn user_processes() -> Vec<Process> {
    let mut processes = user_processes_and_zombies();
    processes.retain(|process| !process.dead);
    processes
}

/// Also includes zombies, which count against the process limit too.
pub fn user_processes_and_zombies() -> Vec<Process> {
    let mut processes: Vec<_> = list_processes().map(Process::untagged).collect();
    privileges::with_real_ids_of_user(|| {
        for process in &mut processes {
            let limit = resident_limit(process.pid, None).or_else(|| listed_limit(process.pid));
            process.tag = limit.filter(|limit| (FIRST_TAG..2 * FIRST_TAG).contains(limit)).map(Tag);
        }
    });
    processes
}

impl Process {
    fn untagged(ProcessStat { pid, parent, state, threads, started }: ProcessStat) -> Self {
        // A process whose main thread has ended shows as a zombie while its other threads run.
        let dead = state == b'Z' && threads <= 1;
        Self { pid, parent, tag: None, threads, dead, started }
    }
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

/// The slower way to the soft limit, for a process of another user.
fn listed_limit(pid: Pid) -> Option<u64> {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
    let values = limits.lines().find_map(|line| line.strip_prefix("Max resident set"))?;
    values.split_ascii_whitespace().next()?.parse().ok()
}

/// The time since the machine booted, in the hundredths of a second that process start times use.
fn ticks_since_boot() -> u64 {
    let uptime = fs::read_to_string("/proc/uptime").unwrap_or_default();
    uptime.split(' ').next().and_then(|seconds| seconds.replace('.', "").parse().ok()).unwrap_or(0)
}
