//! Distils a completed turn into a candidate skill, in the background. A person promotes it.

use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{Message, Role, SideCallPurpose, SkillProposed, TurnResult};

use crate::conversation::BERTH;
use crate::side::{self, Ended, Fit, Status};
use crate::{Effect, EffectId, Events, State, Work, answer, projection, transcript};

const MIN_TOOL_CALLS: i32 = 2;

/// What follows the end of a turn. One turn is distilled at a time.
pub fn start(state: &State, result: &TurnResult) -> Option<Kind> {
    let is_worth_it =
        state.agent.learn_skills && result.success && result.tool_calls >= MIN_TOOL_CALLS;
    (is_worth_it && matches!(side::status(state, SideCallPurpose::Skill), Status::None))
        .then(|| side::start(SideCallPurpose::Skill, state.model().clone(), state.head))
}

pub fn question(state: &State, sequence: i64, fit: Fit) -> (String, String) {
    let messages = state.conversation.messages();
    let earlier = &messages[..messages.partition_point(|message| message.sequence <= sequence)];
    let turn = earlier.chunk_by(|one, next| one.turn == next.turn).next_back().unwrap_or_default();
    // A candidate passes no guardrail, so it is made only from what clients may read.
    let is_held = state.conversation.has_held_replies();
    let readable = turn.iter().filter(|message| message.turn > 0).map(|message| {
        let mut message = Message::clone(message);
        let is_notice = message.role() == Role::User && message.author == BERTH;
        if is_held && (message.role() == Role::Assistant || is_notice) {
            projection::withhold(&mut message.content);
        }
        Arc::new(message)
    });
    let transcript = transcript::of(&Vec::from_iter(readable), fit);
    let material = format!("<transcript>\n{transcript}\n</transcript>");
    (include_str!("learning.txt").trim_end().into(), material)
}

pub fn give_up(state: &State) -> Option<Events> {
    let Status::Ended(Ended { reply: Err(error), .. }) =
        side::status(state, SideCallPurpose::Skill)
    else {
        return None;
    };
    Some(proposed(Err(error.into())))
}

pub fn pending(state: &State) -> Option<(EffectId, Effect)> {
    let Status::Ended(Ended { id, reply: Ok(reply), .. }) =
        side::status(state, SideCallPurpose::Skill)
    else {
        return None;
    };
    let candidate_id = format!("{}-{}", state.id, id.0);
    Some((id, Work::ProposeSkill { candidate_id, reply: answer::unfenced(reply).into() }.into()))
}

pub fn proposed(result: Result<String, String>) -> Events {
    let error = result.clone().err().unwrap_or_default();
    vec![Kind::SkillProposed(SkillProposed { candidate_id: result.unwrap_or_default(), error })]
}
