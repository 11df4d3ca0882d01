//! Turns a completed turn into a candidate skill, in the background. A person reviews the candidate
//! before any agent can use it.

use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{Message, Role, SideCallPurpose, SkillProposed, TurnResult};

use super::{Work, WorkResult};
use crate::core::side_calls::{self, Ended, Fit, Question, Status};
use crate::core::slots::slot;
use crate::core::text::unfenced;
use crate::core::{Effect, EffectId, Events, State, limits, transcript};
use crate::projection::{self, BERTH};

const MIN_TOOL_CALLS: i32 = 2;

/// The messages of the turn that is being learned from. A summary may replace them in the
/// conversation before the side call is sent, or before it is retried.
#[derive(Clone, Debug, Default, PartialEq)]
struct Source(Vec<Arc<Message>>);
slot!(Source, Session);

pub fn apply(state: &mut State, kind: &Kind) {
    match kind {
        Kind::SideCallStarted(started)
            if started.purpose() == SideCallPurpose::Skill && started.attempt == 1 =>
        {
            let earlier = state.conversation.through(started.through_sequence);
            let turn = earlier.chunk_by(|one, next| one.turn == next.turn).next_back();
            *state.get_mut() = Source(turn.unwrap_or_default().to_vec());
        }
        Kind::SkillProposed(_) => {
            state.session.side_calls.close(SideCallPurpose::Skill);
            *state.get_mut() = Source::default();
        }
        _ => {}
    }
}

/// Starts the side call, unless an earlier turn's is still open.
pub fn start(state: &State, result: &TurnResult) -> Option<Kind> {
    let is_worth_it =
        state.agent.learn_skills && result.success && result.tool_calls >= MIN_TOOL_CALLS;
    (is_worth_it && !limits::budget(state).is_spent() && matches!(status(state), Status::None))
        .then(|| side_calls::start(SideCallPurpose::Skill, state.model().clone(), state.head))
}

pub fn question(state: &State, fit: Fit) -> Question {
    let Source(turn) = state.get();
    // No guardrail screens a candidate, so it is made only from what clients may read.
    let is_held = state.lineage.has_held_replies;
    let readable = turn.iter().filter(|message| message.turn > 0).map(|message| {
        let mut message = Message::clone(message);
        let is_notice = message.role() == Role::User && message.author == BERTH;
        if is_held && (message.role() == Role::Assistant || is_notice) {
            projection::withhold(&mut message.content);
        }
        Arc::new(message)
    });
    let transcript = transcript::of(&Vec::from_iter(readable), fit);
    Question {
        instructions: include_str!("learning.txt").trim_end().into(),
        material: format!("<transcript>\n{transcript}\n</transcript>"),
    }
}

pub fn report_failure(state: &State) -> Option<Events> {
    let Status::Ended(Ended { reply: Err(error), .. }) = status(state) else { return None };
    Some(vec![finished(WorkResult::NotProposed { error: error.into() })])
}

pub fn pending(state: &State) -> Option<(EffectId, Effect)> {
    let Status::Ended(Ended { id, reply: Ok(reply), .. }) = status(state) else { return None };
    let candidate_id = format!("{}-{}", state.id, id.0);
    Some((id, Effect::new(Work::Propose { candidate_id, reply: unfenced(reply).into() })))
}

pub fn finished(result: WorkResult) -> Kind {
    Kind::SkillProposed(match result {
        WorkResult::Proposed { candidate_id } => {
            SkillProposed { candidate_id, error: String::new() }
        }
        WorkResult::NotProposed { error } => SkillProposed { candidate_id: String::new(), error },
    })
}

fn status(state: &State) -> Status<'_> {
    side_calls::status(state, SideCallPurpose::Skill)
}
