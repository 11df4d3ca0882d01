//! Looks after jobs between calls. The core starts them, and runs the calls that act on them.
//!
//! It tells the model which jobs it has and which it has lost, has the files saved after every turn
//! during which one may have written, and kills the commands that an interrupted turn was waiting
//! for. Killing is retried after a crash.

#[cfg(test)]
mod tests;

use berth_api::v1::event::Kind;
use berth_api::v1::{JobState, RewindScope, StopReason};

use crate::core::calls::job::{self, Job, MAX_JOBS};
use crate::core::feature::Sections;
use crate::core::notice::notice_ahead;
use crate::core::slots::slot;
use crate::core::workspace::Boot;
use crate::core::{Activity, Boundary, Entry, Feature, Ruling, State, Turn};
use crate::core::{Effect, EffectId, EffectResult, Events, Work};

const TOPIC: &str = "jobs";

pub(crate) struct JobUpkeep;

/// Whether the conversation has been rewound since the model was last told which jobs it has.
#[derive(Clone, Debug, Default, PartialEq)]
struct IsOutdated(bool);
slot!(IsOutdated, Lineage);

impl Feature for JobUpkeep {
    fn apply(&self, state: &mut State, entry: Entry) {
        match entry.kind {
            Kind::TurnStopping(_) => {
                let is_first = state.turn.as_ref().is_some_and(|turn| turn.stopping.is_none());
                if is_first && job::running(state).next().is_some() {
                    state.workspace.files.note_write();
                }
            }
            Kind::JobChanged(changed) if changed.state() == JobState::Stopping => {
                state.workspace.files.note_write()
            }
            Kind::SessionRewound(rewound)
                if rewound.scope() != RewindScope::Files && state.lineage.jobs.have_existed() =>
            {
                *state.get_mut() = IsOutdated(true)
            }
            Kind::NoticeAdded(notice) if notice.topic == TOPIC => {
                *state.get_mut() = IsOutdated(false)
            }
            _ => {}
        }
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        match at {
            Boundary::BeforeModelCall => report(state).into(),
            Boundary::Stopping => stop_yielded(state, turn).into(),
            _ => Ruling::Pass,
        }
    }

    fn pending(&self, state: &State, effects: &mut Vec<(EffectId, Effect)>) {
        for Job { record, changed_by, sandbox, .. } in stopping(state) {
            let Some(sandbox) = sandbox.clone() else { continue };
            let boot = Boot { sandbox, id: record.boot_id.clone() };
            let work = Work::StopExecution { boot, execution_id: record.execution_id.clone() };
            effects.push((*changed_by, Effect { work, cancelled: true }));
        }
    }

    fn settle(&self, state: &State, id: EffectId, result: EffectResult) -> Events {
        let is_confirmed = result == EffectResult::CellStopped { confirmed: true };
        let next = if is_confirmed { JobState::Stopped } else { JobState::Running };
        let job = stopping(state).find(|job| job.changed_by == id);
        Vec::from_iter(job.map(|job| job.changed(next, "")))
    }

    fn activity(&self, state: &State, activity: &mut Activity) {
        let is_stopping = stopping(state).next().is_some();
        activity.keeps_turn_open |= is_stopping;
        activity.uses_sandbox |= is_stopping;
    }

    fn reminders(&self, state: &State, sections: &mut Sections) {
        sections.main.extend(describe_running(state));
    }
}

fn stopping(state: &State) -> impl Iterator<Item = &Job> {
    state.lineage.jobs.all().filter(|job| job.record.state() == JobState::Stopping)
}

/// An interrupt or the turn's timeout kills a command whether or not it has yielded. One that was
/// started in the background goes on.
fn stop_yielded(state: &State, turn: &Turn) -> Option<Events> {
    let reason = turn.stopping.as_ref()?.stop_reason();
    if !matches!(reason, StopReason::Interrupted | StopReason::Timeout) || !turn.calls.is_empty() {
        return None;
    }
    let yielded = job::running(state).filter(|job| job.was_seen_in(turn) && !job.record.background);
    let events: Events = yielded.map(|job| job.changed(JobState::Stopping, "")).collect();
    (!events.is_empty()).then_some(events)
}

/// Tells the model of the jobs that have ended with no call to see it, and corrects a conversation
/// that has been rewound.
fn report(state: &State) -> Option<Events> {
    let mut events = Vec::new();
    let mut sentences = Vec::new();
    for job in state.lineage.jobs.all().filter(|job| !job.is_running(&state.workspace)) {
        let fate = match job.record.state() {
            JobState::Stopped => "was stopped when its turn was cut short",
            _ => "was lost when your sandbox was reset, and may not have finished",
        };
        sentences.push(format!("Job {} {fate}.", name(job)));
        events.push(job.changed(JobState::Ended, ""));
    }
    if !events.is_empty() {
        sentences.push("Check what was done, and start again what you still need.".into());
    }
    if state.get::<IsOutdated>().0 {
        sentences.push("The conversation was rewound.".into());
        sentences.push(match describe_running(state) {
            Some(running) => format!("{running} Any other job has ended."),
            None => "No job is running.".into(),
        });
    }
    if sentences.is_empty() {
        return None;
    }
    events.push(notice_ahead(TOPIC, sentences.join(" ")));
    Some(events)
}

fn describe_running(state: &State) -> Option<String> {
    let mut names: Vec<_> = job::running(state).rev().take(MAX_JOBS).map(name).collect();
    names.reverse();
    (!names.is_empty()).then(|| {
        format!(
            "These jobs were running when last seen: {}. Call bash with `job` to read or stop one.",
            names.join(", ")
        )
    })
}

fn name(job: &Job) -> String {
    format!("{} (`{}`)", job.record.job, job.record.command)
}
