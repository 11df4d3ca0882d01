//! A hook that writes a conversation's summary in place of a model.

use berth_api::v1::{Decision, Hook, HookAnswered, HookPoint, ModelFailure, SideCallPurpose};

use super::{Work, listening, requests};
use crate::core::side_calls::{self, Question};
use crate::core::{Effect, EffectId, Events, State, held};

pub fn hook(state: &State) -> Option<&Hook> {
    listening(state, HookPoint::Summary, "").next()
}

pub fn pending(state: &State) -> Option<(EffectId, Effect)> {
    let hook = hook(state)?.clone();
    let id = state.session.side_calls.effect_id(SideCallPurpose::Summary)?;
    let Question { instructions, material } =
        side_calls::question(state, SideCallPurpose::Summary)?;
    let mut request = requests::decide_request(state, id, HookPoint::Summary);
    request.text = format!("{instructions}\n\n{material}");
    Some((id, Effect::new(Work::Decide { hook, request: Box::new(request) })))
}

pub fn settle(state: &State, id: EffectId, mut answer: HookAnswered) -> Events {
    let finished = if answer.decision() == Decision::Allow {
        side_calls::answered(answer.replacement())
    } else {
        // The hook has read any held answers.
        held::scrub(state, &mut answer.error);
        held::scrub(state, &mut answer.reason);
        let error = format!("the hook gave no summary: {}{}", answer.error, answer.reason);
        side_calls::failed(ModelFailure::Permanent, &error)
    };
    side_calls::finish(state, id, finished)
}
