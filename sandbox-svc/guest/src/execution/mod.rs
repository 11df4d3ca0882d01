//! One piece of work that is kept by id: its output so far, and in the end its outcome.
//!
//! An execution belongs to no connection. Any number of calls may watch it, at any time.

mod capture;
mod clock;
mod output;
mod report;
mod requests;
mod table;

use std::cell::RefCell;
use std::rc::Weak;
use std::time::Duration;

use berth_wire::message::{Cause, CellResult, Display, Fault, Job, Limit, Outcome, Process};
pub use capture::Capture;
use output::Output;
use prost::Message;
pub use table::Executions;
use tokio::net::unix::pipe;
use tokio::sync::{Mutex, Notify};

use crate::process::family::Tag;

const KILLED: i32 = 128 + 9;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Command,
    Cell,
    Process,
    Write,
    Edit,
}

/// Why an execution is being ended early.
#[derive(Clone, Copy)]
pub enum Stop {
    TimedOut,
    Cancelled,
    Exceeded(Limit),
}

/// What the work itself came to. Its output and the reason for a stop are added to this.
#[derive(Default)]
pub struct Done {
    pub outcome: Outcome,
    pub displays: Vec<Display>,
}

pub type Ending = Result<Done, Fault>;

pub struct Execution {
    pub id: String,
    pub kind: Kind,
    pub tag: Tag,
    /// A background process's input, while that is open.
    pub input: Mutex<Option<pipe::Sender>>,
    timeout: Option<Duration>,
    state: RefCell<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// Standard output, then standard error.
    outputs: [Output; 2],
    followers: Vec<Weak<report::Follower>>,
    holds: clock::Holds,
    process: Option<Process>,
    requests: requests::Requests,
    stop: Option<Stop>,
    ending: Option<Ending>,
}

impl Kind {
    pub fn of(job: &Job) -> Self {
        match job {
            Job::Command(_) => Self::Command,
            Job::Cell(_) => Self::Cell,
            Job::Process(_) => Self::Process,
            Job::Write(_) | Job::Add(_) => Self::Write,
            Job::Edit(_) => Self::Edit,
        }
    }
}

impl From<Outcome> for Done {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, displays: Vec::new() }
    }
}

impl Execution {
    fn new(id: &str, kind: Kind, tag: Tag, timeout_ms: u64) -> Self {
        Self {
            id: id.to_owned(),
            kind,
            tag,
            input: Mutex::default(),
            timeout: (timeout_ms > 0).then(|| Duration::from_millis(timeout_ms)),
            state: RefCell::default(),
            changed: Notify::new(),
        }
    }

    /// The first reason stands.
    pub fn stop(&self, reason: Stop) {
        self.update(|state| {
            (state.stop, state.requests.open) = (state.stop.or(Some(reason)), None)
        });
    }

    pub fn is_stopped(&self) -> bool {
        self.state.borrow().stop.is_some()
    }

    pub async fn stopped(&self) {
        self.wait_for(|state| state.stop).await;
    }

    pub fn announce(&self, process: Process) {
        self.update(|state| state.process = Some(process));
    }

    pub fn process(&self) -> Option<Process> {
        self.state.borrow().process.clone()
    }

    pub async fn started_process(&self) -> Result<Process, Fault> {
        self.wait_for(|state| match (&state.process, &state.ending) {
            (Some(process), _) => Some(Ok(process.clone())),
            (None, Some(Err(fault))) => Some(Err(fault.clone())),
            (None, Some(Ok(_))) => Some(Err(cancelled_before_start(&self.id))),
            (None, None) => None,
        })
        .await
    }

    pub fn settle(&self, mut ending: Ending) {
        if let Ok(mut input) = self.input.try_lock() {
            *input = None;
        }
        self.update(|state| {
            if let Ok(Done { outcome, .. }) = &mut ending {
                if self.kind == Kind::Cell {
                    outcome.cell.get_or_insert_with(CellResult::default);
                }
                if let Some(stop) = state.stop {
                    outcome.exit_code = KILLED;
                    match stop {
                        Stop::TimedOut => outcome.timed_out = true,
                        Stop::Cancelled => outcome.cancelled = true,
                        Stop::Exceeded(limit) => outcome.set_exceeded(limit),
                    }
                }
                if let Some(process) = &mut state.process {
                    process.exit_code = Some(outcome.exit_code);
                }
            }
            state.requests.open = None;
            state.ending = Some(ending);
        });
    }

    async fn settled(&self) {
        self.wait_for(|state| state.ending.as_ref().map(drop)).await;
    }

    /// Roughly the memory that keeping it takes.
    fn size(&self) -> usize {
        let state = self.state.borrow();
        let result = state.ending.iter().flatten().map(|Done { outcome, displays }| {
            outcome.encoded_len() + displays.iter().map(Message::encoded_len).sum::<usize>()
        });
        state.outputs.iter().map(Output::size).chain(result).sum()
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.borrow_mut());
        self.changed.notify_waiters();
    }

    async fn wait_for<T>(&self, look: impl Fn(&State) -> Option<T>) -> T {
        loop {
            if let Some(found) = look(&self.state.borrow()) {
                return found;
            }
            self.changed.notified().await;
        }
    }
}

fn cancelled_before_start(id: &str) -> Fault {
    Fault::new(Cause::Cancelled, format!("the execution {id} was cancelled before it started"))
}
