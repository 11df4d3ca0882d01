//! Stops a turn that keeps making the same call and getting the same result.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use berth_api::v1::event::Kind;
use berth_api::v1::{StopReason, ToolCall, ToolResult};

use crate::seams::Ruling;
use crate::turn::{Turn, stop};
use crate::{State, limits};

const REMEMBERED: usize = 20;

/// The latest calls, newest first, each as a hash of the call and one of its result.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Repeats(VecDeque<(u64, u64)>);

impl Repeats {
    pub fn note(&mut self, call: &ToolCall, result: &ToolResult) {
        let images: Vec<&str> = result.images.iter().map(|image| image.blob_id.as_str()).collect();
        self.0.push_front((hash((&call.name, &call.arguments_json)), hash((&result.text, images))));
        self.0.truncate(REMEMBERED);
    }

    /// A user's steer starts the count again.
    pub fn apply(&mut self, kind: &Kind) {
        if matches!(kind, Kind::MessageSteered(_)) {
            self.0.clear();
        }
    }
}

pub fn check(state: &State, turn: &Turn) -> Ruling {
    let max = limits::max_repeats(state);
    let recent = || turn.repeats.0.iter().take(2 * max);
    let is_loop = |(call, result): &(u64, u64)| {
        recent().filter(|(other, _)| other == call).take_while(|(_, other)| other == result).count()
            >= max
    };
    // Waiting for a long cell gives the same result each time, and its own time limit ends that.
    if turn.calls.live_cell().is_some() || !recent().any(is_loop) {
        return Ruling::Pass;
    }
    let error = format!(
        "the model made one call {max} times and got the same result; send a message to redirect it"
    );
    Ruling::Emit(vec![stop(StopReason::LoopDetected, error)])
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
