//! Files that the model has been promised: whole results, and skills. They go into the sandbox just
//! before its next use, so a promise starts no container.

use berth_api::v1::event::Kind;
use berth_api::v1::{FilesDelivered, FilesDelivering, Skill};

use crate::seams::{Ruling, notice_ahead};
use crate::turn::Turn;
use crate::{Effect, EffectId, Events, Location, State, Work, skills};

/// In the home, which checkpoints hold, and out of the way of the user's work.
const FOLDER: &str = "/home/user/.berth";
/// Past this many results that are yet to be written, the oldest are skipped.
const MAX_RESULTS: usize = 64;
const TOPIC: &str = "delivery";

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

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Deliveries {
    results: Vec<Delivery>,
    in_flight: Option<(EffectId, Work)>,
    untold_error: Option<String>,
}

impl Deliveries {
    pub fn are_in_flight(&self) -> bool {
        self.in_flight.is_some()
    }
}

/// Sessions that share a sandbox number their calls alike, and may pin other versions of a skill.
pub fn path(state: &State, kind: &str, name: &str) -> String {
    let folder = if state.sandbox.is_borrowed() { format!("{}/", state.id) } else { String::new() };
    format!("{FOLDER}/{kind}/{folder}{name}")
}

pub fn result_path(state: &State, call_id: &str) -> String {
    path(state, "results", &format!("{call_id}.txt"))
}

pub fn apply(state: &mut State, kind: &Kind, id: EffectId) {
    match kind {
        Kind::ToolCallFinished(finished) if !finished.whole_text.is_empty() => {
            let path = finished.result.as_ref().map(|result| result_path(state, &result.call_id));
            let results = &mut state.deliveries.results;
            results.extend(path.map(|path| Delivery::Result { sequence: id.0, path }));
            results.drain(..results.len().saturating_sub(MAX_RESULTS));
        }
        Kind::FilesDelivering(_) => {
            let mut files = std::mem::take(&mut state.deliveries.results);
            files.extend(skills::undelivered(state));
            let work = |sandbox: Location| (id, Work::Deliver { sandbox, files });
            state.deliveries.in_flight = state.sandbox.location().map(work);
        }
        Kind::FilesDelivered(FilesDelivered { error }) if !error.is_empty() => {
            (state.deliveries.in_flight, state.deliveries.untold_error) =
                (None, Some(error.clone()))
        }
        Kind::NoticeAdded(notice) if notice.topic == TOPIC => state.deliveries.untold_error = None,
        Kind::FilesDelivered(_) | Kind::SandboxReleased(_) | Kind::SessionForked(_) => {
            state.deliveries.in_flight = None
        }
        _ => {}
    }
}

/// What must happen before a call starts in the running sandbox. Empty while that is under way.
pub fn first(state: &State) -> Option<Events> {
    if state.deliveries.are_in_flight() {
        return Some(Vec::new());
    }
    let is_due =
        !state.deliveries.results.is_empty() || skills::undelivered(state).next().is_some();
    is_due.then(|| vec![Kind::FilesDelivering(FilesDelivering {})])
}

pub fn report_failure(state: &State, _: &Turn) -> Ruling {
    let Some(error) = &state.deliveries.untold_error else { return Ruling::Pass };
    let text = format!(
        "Some files could not be put in {FOLDER}: {error}. For a skill's files, load it again."
    );
    Ruling::Emit(vec![notice_ahead(TOPIC, text)])
}

pub fn pending(state: &State) -> Option<(EffectId, Effect)> {
    state.deliveries.in_flight.clone().map(|(id, work)| (id, work.into()))
}

pub fn delivered(error: Option<String>) -> Events {
    vec![Kind::FilesDelivered(FilesDelivered { error: error.unwrap_or_default() })]
}
