//! An execution: one piece of work, kept by id, with its output so far and finally its result.
//!
//! An execution belongs to no connection, so it continues if the service disconnects. Any number of
//! calls may watch it, at any time.

mod capture;
mod clock;
mod output;
mod report;
mod requests;
mod table;

use std::cell::{Cell, RefCell};
use std::rc::Weak;
use std::time::Duration;

use berth_wire::message::{
    Cause, CellResult, Display, ExecutionResult, Fault, Job, Limit, Process,
};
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
    Input,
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

/// What the work itself produced. The captured output and the reason for any stop are added later.
#[derive(Default)]
pub struct Done {
    pub result: ExecutionResult,
    pub displays: Vec<Display>,
}

pub type WorkResult = Result<Done, Fault>;

pub struct Execution {
    pub id: String,
    pub kind: Kind,
    pub tag: Tag,
    /// A background process's input, while that is open.
    pub input: Mutex<Option<pipe::Sender>>,
    /// Whether that input is a terminal.
    pub has_tty: Cell<bool>,
    timeout: Option<Duration>,
    state: RefCell<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// Standard output, then standard error.
    outputs: [Output; 2],
    followers: Vec<Weak<report::Follower>>,
    stalls: clock::Stalls,
    process: Option<Process>,
    requests: requests::Requests,
    stop: Option<Stop>,
    work_result: Option<WorkResult>,
}

impl Kind {
    pub fn of(job: &Job) -> Self {
        match job {
            Job::Command(_) | Job::OneShot(_) => Self::Command,
            Job::Cell(_) => Self::Cell,
            Job::Process(_) => Self::Process,
            Job::Input(_) => Self::Input,
            Job::Write(_) | Job::Add(_) => Self::Write,
            Job::Edit(_) => Self::Edit,
        }
    }
}

impl From<ExecutionResult> for Done {
    fn from(result: ExecutionResult) -> Self {
        Self { result, displays: Vec::new() }
    }
}

impl Execution {
    fn new(id: &str, kind: Kind, tag: Tag, timeout_ms: u64) -> Self {
        Self {
            id: id.to_owned(),
            kind,
            tag,
            input: Mutex::default(),
            has_tty: Cell::new(false),
            timeout: (timeout_ms > 0).then(|| Duration::from_millis(timeout_ms)),
            state: RefCell::default(),
            changed: Notify::new(),
        }
    }

    /// Adds a message of the guest's to the standard error.
    pub fn write_error(&self, text: &str) {
        self.update(|state| state.outputs[1].append(text.as_bytes()));
    }

    /// Asks the execution to stop. Only the first reason is kept.
    pub fn stop(&self, reason: Stop) {
        self.update(|state| {
            state.stop.get_or_insert(reason);
            state.requests.open = None;
        });
    }

    pub fn is_stopped(&self) -> bool {
        self.state.borrow().stop.is_some()
    }

    pub async fn stopped(&self) {
        self.wait_for(|state| state.stop).await;
    }

    pub fn set_process(&self, process: Process) {
        self.update(|state| state.process = Some(process));
    }

    pub fn process(&self) -> Option<Process> {
        self.state.borrow().process.clone()
    }

    pub async fn started_process(&self) -> Result<Process, Fault> {
        self.wait_for(|state| match (&state.process, &state.work_result) {
            (Some(process), _) => Some(Ok(process.clone())),
            (None, Some(Err(fault))) => Some(Err(fault.clone())),
            (None, Some(Ok(_))) => Some(Err(cancelled_before_start(&self.id))),
            (None, None) => None,
        })
        .await
    }

    pub fn finish(&self, mut work_result: WorkResult) {
        if let Ok(mut input) = self.input.try_lock() {
            *input = None;
        }
        self.update(|state| {
            if let Ok(Done { result, .. }) = &mut work_result {
                if self.kind == Kind::Cell {
                    result.cell.get_or_insert_with(CellResult::default);
                }
                if let Some(stop) = state.stop {
                    result.exit_code = KILLED;
                    match stop {
                        Stop::TimedOut => result.timed_out = true,
                        Stop::Cancelled => result.cancelled = true,
                        Stop::Exceeded(limit) => result.set_exceeded(limit),
                    }
                }
                if let Some(process) = &mut state.process {
                    process.exit_code = Some(result.exit_code);
                }
            }
            state.requests.open = None;
            state.work_result = Some(work_result);
        });
    }

    pub async fn finished(&self) {
        self.wait_for(|state| state.work_result.as_ref().map(drop)).await;
    }

    /// Roughly how much memory it takes to keep.
    fn size(&self) -> usize {
        let state = self.state.borrow();
        let result_size = state.work_result.iter().flatten().map(|Done { result, displays }| {
            result.encoded_len() + displays.iter().map(Message::encoded_len).sum::<usize>()
        });
        state.outputs.iter().map(Output::size).chain(result_size).sum()
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.borrow_mut());
        self.changed.notify_waiters();
    }

    async fn wait_for<T>(&self, check: impl Fn(&State) -> Option<T>) -> T {
        loop {
            if let Some(found) = check(&self.state.borrow()) {
                return found;
            }
            self.changed.notified().await;
        }
    }
}

fn cancelled_before_start(id: &str) -> Fault {
    Fault::new(Cause::Cancelled, format!("the execution {id} was cancelled before it started"))
}
