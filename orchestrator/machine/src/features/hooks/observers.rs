//! The queue of events that observing hooks have yet to be sent.

use std::collections::VecDeque;

use berth_api::v1::event::Kind;
use berth_api::v1::{Event, HookPoint};

use super::{InFlight, Key, listening};
use crate::core::slots::slot;
use crate::core::{Entry, Events, State};

/// Past this many events, the oldest are skipped.
const MAX_UNOBSERVED: usize = 1_000;

#[derive(Clone, Debug, Default, PartialEq)]
struct Unobserved(VecDeque<(Key, Event)>);
slot!(Unobserved, Session);

pub fn enqueue(state: &mut State, entry: Entry) {
    let point = match entry.kind {
        Kind::ModelCallFinished(_) => HookPoint::ModelCall,
        Kind::ContextCompacted(_) => HookPoint::Compaction,
        Kind::TurnEnded(_) => HookPoint::TurnEnded,
        _ => return,
    };
    let due = listening(state, point, "").map(|hook| {
        let key = Key { hook: hook.name.clone(), point, subject: entry.id.0.to_string() };
        (key, entry.event.clone())
    });
    let due = Vec::from_iter(due);
    let Unobserved(queue) = state.get_mut();
    queue.extend(due);
    queue.drain(..queue.len().saturating_sub(MAX_UNOBSERVED));
}

pub fn dequeue(state: &mut State, key: &Key) -> Option<Event> {
    let Unobserved(queue) = state.get_mut();
    let index = queue.iter().position(|(due, _)| due == key)?;
    Some(queue.remove(index)?.1)
}

pub fn are_due(state: &State) -> bool {
    !state.get::<Unobserved>().0.is_empty()
}

/// Calls the next observer, unless one is in flight.
pub fn notify_next(state: &State) -> Option<Events> {
    let (key, _) = state.get::<Unobserved>().0.front()?;
    let is_observing = state.get::<InFlight>().0.values().any(|(_, it)| it.is_observed());
    (!is_observing).then(|| vec![key.clone().call()])
}
