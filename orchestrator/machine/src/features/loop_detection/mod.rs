//! Stops a turn that keeps making the same call and getting the same result.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use berth_api::v1::event::Kind;
use berth_api::v1::{JobState, StopReason, ToolCallFinished};

use crate::core::slots::slot;
use crate::core::turn::stop;
use crate::core::{Boundary, Entry, Feature, Ruling, State, Turn, limits};

const DEFAULT_MAX_REPEATS: usize = 10;
const REMEMBERED: usize = 20;

pub(crate) struct LoopDetection;

/// The latest calls, newest first.
#[derive(Clone, Debug, Default, PartialEq)]
struct Recent(VecDeque<Fingerprint>);
slot!(Recent, Turn);

/// The latest call that found its job still running. However often that happens, it is no loop.
#[derive(Clone, Debug, Default, PartialEq)]
struct Waited(String);
slot!(Waited, Turn);

#[derive(Clone, Debug, PartialEq)]
struct Fingerprint {
    call: u64,
    result: u64,
}

impl Feature for LoopDetection {
    fn apply(&self, state: &mut State, entry: Entry) {
        match entry.kind {
            Kind::ToolCallFinished(finished) => {
                let Some(fingerprint) = fingerprint(state, finished) else { return };
                let Recent(recent) = state.get_mut();
                recent.push_front(fingerprint);
                recent.truncate(REMEMBERED);
            }
            Kind::JobChanged(job) if job.state() == JobState::Running => {
                *state.get_mut() = Waited(job.call_id.clone())
            }
            // The user has given new instructions, so the count starts again.
            Kind::MessageSteered(_) => *state.get_mut() = Recent::default(),
            _ => {}
        }
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        // Waiting for a long cell gives the same result each time.
        if at != Boundary::PrepareStep || turn.calls.live_cell().is_some() {
            return Ruling::Pass;
        }
        let chosen = limits::of(state).max_repeats.and_then(|count| count.try_into().ok());
        let max = chosen.unwrap_or(DEFAULT_MAX_REPEATS);
        let recent = || state.get::<Recent>().0.iter().take(2 * max);
        let is_loop = |one: &Fingerprint| {
            let same_call = recent().filter(|other| other.call == one.call);
            same_call.take_while(|other| other.result == one.result).count() >= max
        };
        if !recent().any(is_loop) {
            return Ruling::Pass;
        }
        let error = format!(
            "the model made one call {max} times and got the same result; send a message to redirect it"
        );
        Ruling::Emit(vec![stop(StopReason::LoopDetected, error)])
    }
}

/// `None` for a cell's nested call, whose result the model does not see, and for a wait.
fn fingerprint(state: &State, finished: &ToolCallFinished) -> Option<Fingerprint> {
    let result = finished.result.as_ref().filter(|it| it.call_id != state.get::<Waited>().0)?;
    let open = state.open_call(&result.call_id).filter(|open| open.parent.is_none())?;
    let images: Vec<&str> = result.images.iter().map(|image| image.blob_id.as_str()).collect();
    Some(Fingerprint {
        call: hash((&open.call.name, &open.call.arguments_json)),
        result: hash((&result.text, images)),
    })
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
