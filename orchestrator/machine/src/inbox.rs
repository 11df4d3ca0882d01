//! Clients' messages: each starts a turn, steers one, or is dropped with a reason.

use berth_api::v1::event::Kind;
use berth_api::v1::{
    Delivery, DropReason, HookPoint, MessageDropped, MessageReceived, MessageSteered,
    ModelSettings, NoticeAdded, TurnStarted,
};

use crate::guards::inbound;
use crate::hooks::{self, Review};
use crate::seams::Ruling;
use crate::settings::overlay;
use crate::turn::Turn;
use crate::{Events, Rejection, SendMessage, State, limits};

pub fn receive(state: &State, mut send: SendMessage) -> Events {
    inbound::screen_message(&state.agent.input_guardrails, &mut send, &[], Vec::new());
    let mut message = *send.message;
    let agent = overlay(state.chosen_model.clone(), state.agent.model.clone().unwrap_or_default());
    let server = ModelSettings {
        name: send.default_model,
        context_window: send.default_context_window,
        ..Default::default()
    };
    message.model = Some(overlay(overlay(message.model.unwrap_or_default(), agent), server));

    if !send.refusal.is_empty() {
        let refusal = refused(&message, send.refusal);
        return vec![Kind::MessageReceived(message), refusal];
    }

    let steerable = |turn: &Turn| turn.stopping.is_none() && [0, turn.number].contains(&send.turn);
    let missed = is_steer(&message) && !state.turn.as_ref().is_some_and(steerable);
    let dropped = missed.then(|| dropped(&message, DropReason::MissedTurn));
    [Kind::MessageReceived(message)].into_iter().chain(dropped).collect()
}

pub fn withdraw(state: &State, request_id: &str) -> Result<Events, Rejection> {
    let message = state.conversation.queued(request_id).ok_or(Rejection::NoSuchPendingMessage)?;
    Ok(vec![dropped(message, DropReason::Withdrawn)])
}

/// An interrupt may come while an input hook still has the message that would start the turn.
pub fn withdraw_first(state: &State) -> Events {
    Vec::from_iter(
        state.conversation.queue().next().map(|message| dropped(message, DropReason::Withdrawn)),
    )
}

/// Takes queued messages past the input hooks.
pub fn screen(state: &State) -> Option<Events> {
    state.conversation.queue().find_map(|message| match review(state, message) {
        Review::Passed => None,
        Review::Pending(events) => Some(events).filter(|events| !events.is_empty()),
        Review::Denied { reason, .. } | Review::Ask(reason) => Some(vec![refused(message, reason)]),
    })
}

fn review(state: &State, message: &MessageReceived) -> Review {
    hooks::review(state, HookPoint::Input, &message.request_id, "")
}

fn refused(message: &MessageReceived, detail: String) -> Kind {
    Kind::MessageDropped(MessageDropped {
        request_id: message.request_id.clone(),
        reason: DropReason::PolicyViolation.into(),
        detail,
    })
}

pub fn start_turn(state: &State) -> Option<Events> {
    let request_id = state
        .conversation
        .queue()
        .next()
        .filter(|message| review(state, message) == Review::Passed)?
        .request_id
        .clone();
    // The notice goes first, so that the user has the last word.
    let notice = state
        .sandbox
        .loss_notice(None)
        .map(|text| Kind::NoticeAdded(NoticeAdded { text, topic: "sandbox".into(), ahead: false }));
    let started = Kind::TurnStarted(TurnStarted { turn: state.turns + 1, request_id });
    Some(notice.into_iter().chain([started]).collect())
}

/// Delivers steering messages, if the model will be called again to read them.
pub fn steer(state: &State, turn: &Turn) -> Ruling {
    if steers(state).any(|message| review(state, message) != Review::Passed) {
        return Ruling::WAIT;
    }
    let steered = |message: &MessageReceived| {
        Kind::MessageSteered(MessageSteered {
            request_id: message.request_id.clone(),
            turn: turn.number,
        })
    };
    let events: Events = steers(state).map(steered).collect();
    if events.is_empty() || !limits::has_steps_left(state, turn) {
        Ruling::Pass
    } else {
        Ruling::Emit(events)
    }
}

/// Reports the steering messages that an ending turn never saw.
pub fn miss_steers(state: &State) -> impl Iterator<Item = Kind> {
    steers(state).map(|message| dropped(message, DropReason::MissedTurn))
}

fn steers(state: &State) -> impl Iterator<Item = &MessageReceived> {
    state.conversation.queue().filter(|message| is_steer(message))
}

fn is_steer(message: &MessageReceived) -> bool {
    message.delivery() == Delivery::Steer
}

fn dropped(message: &MessageReceived, reason: DropReason) -> Kind {
    Kind::MessageDropped(MessageDropped {
        request_id: message.request_id.clone(),
        reason: reason.into(),
        detail: String::new(),
    })
}
