//! Memory across sessions: a recall before each turn, a summary after it, and three tools.
//!
//! A failure of memory never fails a turn. It is reported in the turn's diagnostics.

mod recall;
mod scope;
#[cfg(test)]
mod tests;
mod tools;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    MemoryAccessFinished, MemoryAccessStarted, MemoryDiagnostics, SavePolicy, StopReason,
};

pub use self::recall::{Recall, Recalled};
pub use self::scope::{Scope, private_identity, private_to};
pub use self::tools::MemoryCall;
use crate::core::effect::{Completion, Recoverable};
use crate::core::slots::slot;
use crate::core::text::clip;
use crate::core::tools::Tool;
use crate::core::{Boundary, Entry, Feature, Ruling, State, Turn};
use crate::core::{Effect, EffectId, EffectResult, Events};

/// The length of the request, and of the answer, in a summary.
const MAX_PART_CHARACTERS: usize = 600;

pub(crate) struct Memory;

#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// Retried.
    Recall(Recall),
    /// Store a turn's summary. Retried, under the same id.
    Remember { scope: Scope, memory_id: String, text: String },
    /// Retried, under the same id. It ends as `ToolEnded`.
    Call { scope: Scope, execution_id: String, call: MemoryCall },
}

#[derive(Clone, Debug, PartialEq)]
pub enum WorkResult {
    Recalled(Box<Recalled>),
    Remembered { memory_id: String },
    NotRemembered { error: String },
}

impl Recoverable for Work {
    fn failure(&self, error: String) -> Option<EffectResult> {
        let result = match self {
            Self::Recall(_) => {
                let diagnostics = MemoryDiagnostics { error, ..Default::default() };
                WorkResult::Recalled(Box::new(Recalled { diagnostics, ..Default::default() }))
            }
            Self::Remember { .. } => WorkResult::NotRemembered { error },
            Self::Call { .. } => return None,
        };
        Some(result.into())
    }
}

impl Completion for WorkResult {}

/// One turn's use of memory.
#[derive(Clone, Debug, Default, PartialEq)]
struct Access {
    /// Set once the recall has ended.
    diagnostics: Option<MemoryDiagnostics>,
    /// With the summary that is being stored, which is empty for a recall.
    in_flight: Option<(EffectId, String)>,
    has_stored: bool,
}
slot!(Access, Turn);

impl Feature for Memory {
    fn apply(&self, state: &mut State, entry: Entry) {
        match entry.kind {
            Kind::MemoryAccessStarted(started) => {
                let access = state.get_mut::<Access>();
                access.in_flight = Some((entry.id, started.summary.clone()));
                access.has_stored = !started.summary.is_empty();
            }
            // A summary would repeat what was saved, and keep what was to be forgotten.
            Kind::ToolCallStarted(started)
                if [tools::SAVE, tools::FORGET].contains(&&*started.name) =>
            {
                state.get_mut::<Access>().has_stored = true
            }
            Kind::MemoryAccessFinished(finished) => {
                let access = state.get_mut::<Access>();
                access.in_flight = None;
                access.diagnostics = finished.diagnostics.clone();
            }
            kind => state.keep_for_turn(kind, recall::PROFILE_TOPIC),
        }
    }

    fn annotate(&self, state: &State, kind: &mut Kind) {
        if let Kind::TurnEnded(result) = kind {
            result.memory = state.get::<Access>().diagnostics.clone();
        }
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        if state.agent.memory.is_none() {
            return Ruling::Pass;
        }
        let access = state.get::<Access>();
        let start = |summary| vec![Kind::MemoryAccessStarted(MemoryAccessStarted { summary })];
        match at {
            Boundary::BeforeModelCall | Boundary::BeforeTurnEnds if access.in_flight.is_some() => {
                Ruling::WAIT
            }
            Boundary::BeforeModelCall if access.diagnostics.is_none() => {
                Ruling::Emit(start(String::new()))
            }
            Boundary::BeforeTurnEnds if !access.has_stored => {
                summary(state, turn).map(start).into()
            }
            _ => Ruling::Pass,
        }
    }

    fn pending(&self, state: &State, effects: &mut Vec<(EffectId, Effect)>) {
        let Some((id, summary)) = state.get::<Access>().in_flight.clone() else { return };
        let Some((turn, scope)) = state.turn.as_ref().zip(Scope::of(state)) else { return };
        let effect = if summary.is_empty() {
            let work = Work::Recall(Recall::new(state, turn, scope)).into();
            Effect { work, cancelled: turn.stopping.is_some() }
        } else {
            let memory_id = format!("{}-{}", state.id, id.0);
            Effect::new(Work::Remember { scope, memory_id, text: summary })
        };
        effects.push((id, effect));
    }

    fn settle(&self, state: &State, _: EffectId, result: EffectResult) -> Events {
        let mut diagnostics = state.get::<Access>().diagnostics.clone().unwrap_or_default();
        let mut notices = Vec::new();
        match result.get().cloned() {
            Some(WorkResult::Recalled(recalled)) => {
                diagnostics = recalled.diagnostics.clone();
                notices = recalled.into_notices(state);
            }
            Some(WorkResult::Remembered { memory_id }) => diagnostics.stored_memory_id = memory_id,
            Some(WorkResult::NotRemembered { error }) if diagnostics.error.is_empty() => {
                diagnostics.error = error
            }
            Some(WorkResult::NotRemembered { error }) => diagnostics.error += &format!("; {error}"),
            None => return Vec::new(),
        }
        let finished = MemoryAccessFinished { diagnostics: Some(diagnostics) };
        [vec![Kind::MemoryAccessFinished(finished)], notices].concat()
    }

    fn tools(&self) -> Vec<Tool> {
        tools::all()
    }
}

/// What to store about a stopping turn, if the agent's save policy wants anything.
fn summary(state: &State, turn: &Turn) -> Option<String> {
    let stopping = turn.stopping.as_ref()?;
    let is_completed = stopping.stop_reason() == StopReason::Completed;
    let is_wanted = match state.agent.memory.as_ref()?.save() {
        SavePolicy::Unspecified | SavePolicy::Completed => is_completed,
        SavePolicy::Always => true,
        SavePolicy::Never => false,
    };
    if !is_wanted {
        return None;
    }
    let (label, end) = if is_completed {
        ("Answer", turn.answer.text.clone())
    } else {
        let reason = stopping.stop_reason().as_str_name().trim_start_matches("STOP_REASON_");
        ("Stopped", format!("{} {}", reason.to_lowercase(), stopping.error))
    };
    let request = clip(state.request(), MAX_PART_CHARACTERS);
    Some(format!("Asked: {request}\n{label}: {}", clip(end, MAX_PART_CHARACTERS)))
}
