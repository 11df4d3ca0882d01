//! Detects when the sandbox reaches a limit, and kills the processes responsible.
//!
//! The kernel kills a process that takes too much memory. At the process limit it only refuses
//! forks, which would leave the sandbox full permanently. Disk use is monitored by the service,
//! which asks the guest to act.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use berth_tree::as_owner_of;
use berth_wire::message::{Cause, Fault, Limit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::execution::Stop;
use crate::privileges::OomScore;
use crate::process::family::{Process, Tag, user_processes, user_processes_and_zombies};
use crate::{Guest, container};

const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// An interpreter with more threads than this is itself the cause, and is killed too.
const MAX_SPARED_THREADS: u64 = 32;
/// Anything smaller is probably a log or a lock file, and not what filled the disk.
const MIN_SIGNIFICANT_WRITE_BYTES: u64 = 1 << 20;
const ALL_PROCESSES: Pid = Pid::from_raw(-1);

/// The container's own cgroup files, of version 2 or 1. Some runtimes show neither.
pub struct Limits {
    memory_events: Option<File>,
    process_events: Option<File>,
    processes: Option<File>,
    max_processes: Option<File>,
    refusals_handled: Cell<u64>,
    written_before: RefCell<HashMap<Pid, u64>>,
}

#[derive(Clone, Copy)]
pub struct Counts {
    memory_kills: u64,
    refused_forks: u64,
}

impl Limits {
    pub fn open() -> Self {
        let open = |names: [&str; 2]| {
            names.iter().find_map(|name| File::open(format!("/sys/fs/cgroup/{name}")).ok())
        };
        Self {
            memory_events: open(["memory.events", "memory/memory.oom_control"]),
            process_events: open(["pids.events", "pids/pids.events"]),
            processes: open(["pids.current", "pids/pids.current"]),
            max_processes: open(["pids.max", "pids/pids.max"]),
            refusals_handled: Cell::new(0),
            written_before: RefCell::default(),
        }
    }

    pub fn counts(&self) -> Counts {
        Counts {
            memory_kills: counter(&self.memory_events, "oom_kill ").unwrap_or(0),
            refused_forks: counter(&self.process_events, "max ").unwrap_or(0),
        }
    }

    pub fn exceeded_since(&self, before: Counts) -> Limit {
        let now = self.counts();
        if now.memory_kills > before.memory_kills {
            Limit::Memory
        } else if now.refused_forks > before.refused_forks {
            Limit::Processes
        } else {
            Limit::None
        }
    }
}

fn counter(file: &Option<File>, key: &str) -> Option<u64> {
    let mut text = [0; 256];
    let length = file.as_ref()?.read_at(&mut text, 0).ok()?;
    number_after(key, str::from_utf8(&text[..length]).ok()?)
}

fn number_after(key: &str, text: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key))?.parse().ok()
}

pub async fn watch(guest: &Guest) {
    let score = OomScore::open();
    loop {
        tokio::time::sleep(WATCH_INTERVAL).await;
        let Some(container) = container::prepared() else { continue };
        container.layer.follow_clock();
        score.as_ref().inspect(|score| score.restore());
        free_process_slots(guest);
    }
}

/// If a fork was refused and the sandbox is still near its limit, kills the largest process family.
pub fn free_process_slots(guest: &Guest) {
    let limits = &guest.limits;
    let refusals = counter(&limits.process_events, "max ").unwrap_or(0);
    if limits.refusals_handled.replace(refusals) == refusals {
        return;
    }
    let used = counter(&limits.processes, "");
    let max = counter(&limits.max_processes, "");
    if used.zip(max).is_none_or(|(used, max)| used < max * 3 / 4) {
        return;
    }
    // Stop everything first. Otherwise a fork bomb refills each slot that a kill frees, and starves
    // the guest.
    let _ = kill(ALL_PROCESSES, Signal::SIGSTOP);
    let processes = user_processes_and_zombies();
    let sizes = sum_by_family(&processes, |process| process.threads);
    if let Some((&tag, _)) = sizes.iter().max_by_key(|&(_, size)| size) {
        kill_family(guest, &processes, tag, Limit::Processes);
    }
    let _ = kill(ALL_PROCESSES, Signal::SIGCONT);
}

/// Kills the process families that have written most since the last call, or all if none stands
/// out.
pub fn stop_writers(guest: &Guest) {
    let written = |Process { pid, .. }: Process| {
        let accounts = as_owner_of(pid, || fs::read_to_string(format!("/proc/{pid}/io"))).ok()?;
        Some((pid, number_after("write_bytes: ", &accounts)?))
    };
    let now: HashMap<_, _> = user_processes().into_iter().filter_map(written).collect();
    let before = guest.limits.written_before.replace(now.clone());
    let processes = user_processes();
    let growth = sum_by_family(&processes, |Process { pid, .. }| {
        now.get(pid).unwrap_or(&0).saturating_sub(*before.get(pid).unwrap_or(&0))
    });
    let max = growth.values().copied().max().unwrap_or(0);
    for (tag, bytes) in growth {
        if max < MIN_SIGNIFICANT_WRITE_BYTES || bytes >= max / 2 {
            kill_family(guest, &processes, tag, Limit::Disk);
        }
    }
}

/// Stops every execution and kills every process, including interpreters. Returns when they are
/// gone.
pub async fn kill_all(guest: &Guest) -> Result<(), Fault> {
    for execution in guest.executions.running() {
        execution.stop(Stop::Cancelled);
    }
    for _ in 0..2000 {
        let _ = kill(ALL_PROCESSES, Signal::SIGKILL);
        if user_processes().is_empty() {
            // The shell that was reading the start-up files may have been among them.
            guest.environment.start_up.forget();
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(4)).await;
    }
    Err(Fault::new(Cause::Unready, "a process will not die; park the sandbox to be rid of it"))
}

fn sum_by_family(
    processes: &[Process],
    size: impl Fn(&Process) -> u64,
) -> HashMap<Option<Tag>, u64> {
    let mut sums = HashMap::new();
    for process in processes {
        *sums.entry(process.tag).or_default() += size(process);
    }
    sums
}

fn kill_family(guest: &Guest, processes: &[Process], tag: Option<Tag>, limit: Limit) {
    let running = guest.executions.running();
    let execution = running.iter().find(|execution| Some(execution.tag) == tag);
    execution.inspect(|execution| execution.stop(Stop::Exceeded(limit)));
    for process in processes.iter().filter(|process| process.tag == tag) {
        if !guest.children.contains(process.pid) || process.threads > MAX_SPARED_THREADS {
            let _ = kill(process.pid, Signal::SIGKILL);
        } else if execution.is_some() {
            // Interrupt the interpreter, or it would see its children die and continue with the
            // program.
            let _ = kill(process.pid, crate::interpreter::INTERRUPT);
        }
    }
}
