//! Jobs: `bash` commands that outlast their call, because they yielded or were started in the
//! background.
//!
//! A job lives in its sandbox, and between calls the session has no task for it. So it survives a
//! crash of either service and the end of its turn, but not its sandbox's boot. The session learns
//! that it has ended only when a call looks.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{JobChanged, JobState, OutputMark, RewindScope};

use super::{Call, Run};
use crate::core::feature::Verdict;
use crate::core::text::one_line;
use crate::core::tools::{BashCall, Invocation};
use crate::core::workspace::{Location, Workspace};
use crate::core::{EffectId, Entry, State, Turn};

/// With this many, no command starts in the background.
pub const MAX_JOBS: usize = 64;
const MAX_COMMAND_CHARACTERS: usize = 200;

/// The jobs whose end the model has not been told of, by number.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Jobs {
    known: BTreeMap<i32, Job>,
    last_number: i32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Job {
    pub record: JobChanged,
    /// The event that holds `record`.
    pub changed_by: EffectId,
    pub sandbox: Option<Location>,
    turn: i32,
}

/// The job that a call acts on.
#[derive(Clone, Debug, PartialEq)]
pub struct JobPlan {
    pub number: i32,
    pub execution_id: String,
    pub is_background: bool,
}

impl Jobs {
    pub(in crate::core) fn apply(&mut self, entry: Entry, turn: i32, workspace: &Workspace) {
        match entry.kind {
            Kind::JobChanged(record) if record.state() == JobState::Ended => {
                self.known.remove(&record.job);
            }
            Kind::JobChanged(record) => {
                let sandbox = workspace.location();
                let job = Job { record: record.clone(), changed_by: entry.id, sandbox, turn };
                self.known.insert(record.job, job);
                self.last_number = self.last_number.max(record.job);
            }
            // The conversation may no longer hold their output, or know of them at all.
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
                self.known.retain(|_, job| job.is_running(workspace));
                for job in self.known.values_mut() {
                    job.record.shown = None;
                }
            }
            _ => {}
        }
    }

    pub fn all(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.known.values()
    }

    pub fn have_existed(&self) -> bool {
        self.last_number > 0
    }
}

impl Job {
    /// Whether it may be running, for all that the session knows.
    pub fn is_running(&self, workspace: &Workspace) -> bool {
        self.record.state() == JobState::Running
            && workspace.usable_boot(true) == Some(&self.record.boot_id)
    }

    /// Whether a call in this turn was the last to see it.
    pub fn was_seen_in(&self, turn: &Turn) -> bool {
        self.turn == turn.number && !self.record.call_id.is_empty()
    }

    /// The event that gives it another state. `call_id` is empty if no call found that out.
    pub fn changed(&self, state: JobState, call_id: &str) -> Kind {
        let (state, call_id) = (state.into(), call_id.into());
        Kind::JobChanged(JobChanged { state, call_id, ..self.record.clone() })
    }

    pub(super) fn plan(&self) -> JobPlan {
        JobPlan {
            number: self.record.job,
            execution_id: self.record.execution_id.clone(),
            is_background: self.record.background,
        }
    }
}

pub fn running(state: &State) -> impl DoubleEndedIterator<Item = &Job> {
    state.lineage.jobs.all().filter(|job| job.is_running(&state.workspace))
}

/// Whether the turn is using a job, which moving the sandbox would kill.
pub fn is_in_use(state: &State, turn: &Turn) -> bool {
    running(state).any(|job| job.was_seen_in(turn))
}

/// The job that a call acts on. It may have been lost since the call passed the gate.
pub(super) fn addressed<'a>(state: &'a State, invocation: &Invocation) -> Option<&'a Job> {
    let Invocation::Bash(bash) = invocation else { return None };
    state.lineage.jobs.known.get(&bash.job()?)
}

pub(super) fn gate(state: &State, bash: &BashCall) -> Verdict {
    let numbers = || Vec::from_iter(running(state).map(|job| job.record.job));
    let Some(number) = bash.job() else {
        if bash.is_background() && running(state).count() >= MAX_JOBS {
            return Verdict::Refuse(format!(
                "Not run: you have {MAX_JOBS} jobs, which is the limit. Wait for or stop one of {:?}.",
                numbers()
            ));
        }
        return Verdict::Allow;
    };
    match running(state).find(|job| job.record.job == number) {
        Some(job) if bash.uses_input() && !job.record.background => Verdict::Refuse(format!(
            "Not run: job {number} has no input. To type into a command, start it with \
             run_in_background."
        )),
        Some(_) => Verdict::Allow,
        None => Verdict::Refuse(format!(
            "Job {number} is not running: it has ended, was lost when the sandbox was reset, or never \
             existed. Your jobs are {:?}. Start the command again if you still need it.",
            numbers()
        )),
    }
}

/// The event for a command that is still running when its call returns, and what the model is told.
pub(super) fn yielded(
    state: &State,
    call: &Call,
    invocation: &Invocation,
    run: &Run,
    shown: OutputMark,
) -> Option<(Kind, String)> {
    let Invocation::Bash(bash) = invocation else { return None };
    let earlier = addressed(state, invocation);
    let record = earlier.map(|job| job.record.clone()).unwrap_or_else(|| JobChanged {
        job: state.lineage.jobs.last_number + 1,
        boot_id: run.boot.as_ref().map(|boot| boot.id.clone()).unwrap_or_default(),
        execution_id: run.execution_id.clone(),
        command: excerpt(bash.command()),
        background: bash.is_background(),
        timeout: super::waiting::timeout(state, invocation).and_then(|it| it.try_into().ok()),
        ..Default::default()
    });
    let number = record.job;
    let note = if earlier.is_some() && record.background {
        format!(
            "[Job {number} is still running. If it is asking for input, use action \"type\". To wait \
             for its end, pass a long wait_ms.]"
        )
    } else if earlier.is_some() {
        format!("[Job {number} is still running. To wait for its end, pass a long wait_ms.]")
    } else if record.background {
        format!(
            "[Running in the background as job {number}. Call bash with job {number} and wait_ms 0 \
             for its new output, or a long wait_ms to wait for its end. action \"stop\" ends it.]"
        )
    } else {
        format!(
            "[Still running, as job {number}. Call bash with job {number} and a long wait_ms to wait \
             for its end, or action \"stop\" to end it. Other commands can run meanwhile, but \
             without this one's cd and exports.]"
        )
    };
    let (state, call_id) = (JobState::Running.into(), call.id().into());
    Some((Kind::JobChanged(JobChanged { state, call_id, shown: Some(shown), ..record }), note))
}

/// What the model is told of a wait that got no answer. Unlike a command, a wait is safe to repeat.
pub(super) fn unreadable(job: &Job) -> String {
    format!(
        "Job {} could not be read: contact with the sandbox was lost, or the job ended so long ago \
         that its result is no longer kept. Wait for it again, and if that fails too, stop it.",
        job.record.job
    )
}

fn excerpt(command: &str) -> String {
    let line = one_line(command);
    match line.char_indices().nth(MAX_COMMAND_CHARACTERS) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line,
    }
}
