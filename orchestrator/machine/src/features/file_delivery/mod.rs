//! Puts files that the model has been promised into the sandbox: the full text of truncated results,
//! and skills' files.
//!
//! They are written just before the sandbox's next use, so a promise never starts a container.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use berth_api::v1::event::Kind;
use berth_api::v1::{FilesDelivered, FilesDelivering, Skill};

use crate::core::effect::{Completion, Recoverable};
use crate::core::notice::notice_ahead;
use crate::core::slots::slot;
use crate::core::workspace::Location;
use crate::core::{Activity, Boundary, Entry, Feature, Ruling, State, Turn};
use crate::core::{Effect, EffectId, EffectResult, Events};

/// Every sandbox's user owns this folder's parent, which is apart from the user's work.
const FOLDER: &str = "/home/user/.berth";
/// Past this many results that are waiting to be written, the oldest are skipped.
const MAX_RESULTS: usize = 64;
const TOPIC: &str = "delivery";

pub(crate) struct FileDelivery;

/// Write these files. Retried.
#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    pub sandbox: Location,
    pub files: Vec<Delivery>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Delivery {
    /// The `whole_text` of this event.
    Result {
        sequence: i64,
        path: String,
    },
    Skill {
        skill: Skill,
        folder: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkResult {
    /// Why some files did not arrive.
    pub error: Option<String>,
}

impl Recoverable for Work {
    fn failure(&self, error: String) -> Option<EffectResult> {
        Some(WorkResult { error: Some(error) }.into())
    }
}

impl Completion for WorkResult {}

#[derive(Clone, Debug, Default, PartialEq)]
struct Promised {
    results: Vec<Delivery>,
    skill_ids: BTreeSet<String>,
}
slot!(Promised, Lineage);

#[derive(Clone, Debug, Default, PartialEq)]
struct InFlight(Option<(EffectId, Location, Promised)>);
slot!(InFlight, Workspace);

/// A failure that the model has not been told of.
#[derive(Clone, Debug, Default, PartialEq)]
struct Unreported(Option<String>);
slot!(Unreported, Lineage);

impl Feature for FileDelivery {
    fn apply(&self, state: &mut State, Entry { kind, id, .. }: Entry) {
        match kind {
            Kind::ToolCallFinished(finished) if !finished.whole_text.is_empty() => {
                let results = &mut state.get_mut::<Promised>().results;
                let path = finished.whole_text_path.clone();
                results.push(Delivery::Result { sequence: id.0, path });
                results.drain(..results.len().saturating_sub(MAX_RESULTS));
            }
            Kind::FilesDelivering(_) => {
                let files: Promised = std::mem::take(state.get_mut());
                let in_flight = state.workspace.location().map(|sandbox| (id, sandbox, files));
                *state.get_mut() = InFlight(in_flight);
                state.workspace.files.note_write();
            }
            Kind::FilesDelivered(FilesDelivered { error }) => {
                *state.get_mut() = InFlight(None);
                if !error.is_empty() {
                    *state.get_mut() = Unreported(Some(error.clone()));
                }
            }
            Kind::SandboxReleased(_) => *state.get_mut() = InFlight(None),
            Kind::NoticeAdded(notice) if notice.topic == TOPIC => {
                *state.get_mut() = Unreported(None)
            }
            _ => {}
        }
    }

    fn rule(&self, at: Boundary, state: &State, _: &Turn) -> Ruling {
        match at {
            Boundary::BeforeSandboxCall if is_in_flight(state) => Ruling::WAIT,
            Boundary::BeforeSandboxCall if *state.get::<Promised>() != Promised::default() => {
                Ruling::Emit(vec![Kind::FilesDelivering(FilesDelivering {})])
            }
            Boundary::BeforeModelCall => {
                let Unreported(Some(error)) = state.get() else { return Ruling::Pass };
                let text = format!(
                    "Some files could not be put in {FOLDER}: {error}. For a skill's files, load it again."
                );
                Ruling::Emit(vec![notice_ahead(TOPIC, text)])
            }
            _ => Ruling::Pass,
        }
    }

    fn pending(&self, state: &State, effects: &mut Vec<(EffectId, Effect)>) {
        let InFlight(Some((id, sandbox, promised))) = state.get() else { return };
        let skills = state.created.skills.iter();
        let skills =
            skills.filter(|skill| promised.skill_ids.contains(&skill.skill_id)).map(|skill| {
                Delivery::Skill { skill: skill.clone(), folder: skill_folder(state, skill) }
            });
        let files = promised.results.iter().cloned().chain(skills).collect();
        effects.push((*id, Effect::new(Work { sandbox: sandbox.clone(), files })));
    }

    fn settle(&self, _: &State, _: EffectId, result: EffectResult) -> Events {
        let Some(WorkResult { error }) = result.get() else { return Vec::new() };
        vec![Kind::FilesDelivered(FilesDelivered { error: error.clone().unwrap_or_default() })]
    }

    fn activity(&self, state: &State, activity: &mut Activity) {
        if is_in_flight(state) {
            activity.needs_driver = true;
            activity.uses_sandbox = true;
            activity.writes_files = true;
        }
    }

    fn full_result_path(&self, state: &State, call_id: &str) -> Option<String> {
        Some(path(state, "results", &format!("{call_id}.txt")))
    }
}

/// Has a skill's files written before the sandbox's next use. Call it while applying an event.
pub(super) fn promise_skill(state: &mut State, skill_id: String) {
    state.get_mut::<Promised>().skill_ids.insert(skill_id);
}

pub(super) fn skill_folder(state: &State, skill: &Skill) -> String {
    path(state, "skills", name_of(skill))
}

/// The name by which the model knows a skill, which is also that of its folder.
pub fn name_of(skill: &Skill) -> &str {
    if skill.name.is_empty() { &skill.skill_id } else { &skill.name }
}

fn is_in_flight(state: &State) -> bool {
    state.get::<InFlight>().0.is_some()
}

/// A session that borrows a sandbox has its own subfolder, since call ids repeat across sessions and
/// each may pin a different version of a skill.
fn path(state: &State, kind: &str, name: &str) -> String {
    let own = if state.workspace.is_borrowed() { format!("{}/", state.id) } else { String::new() };
    format!("{FOLDER}/{kind}/{own}{name}")
}
