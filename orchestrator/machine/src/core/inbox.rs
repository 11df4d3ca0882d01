//! Clients' messages. Each one starts a turn, steers the running turn, or is dropped with a reason.

use std::collections::VecDeque;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    ContentBlock, Delivery, DropReason, MessageDropped, MessageReceived, MessageSteered,
    ModelSettings, NoticeAdded, TurnStarted,
};

use super::feature::Review;
use super::settings::overlay;
use super::{Events, State, Turn, block, limits};
use crate::command::{Rejection, SendMessage};

/// The messages that have been received and not yet delivered or dropped, oldest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Queue(VecDeque<MessageReceived>);

impl Queue {
    /// Returns the content of the message that the event delivers to the model, if any.
    pub(super) fn apply(&mut self, kind: &Kind) -> Option<Vec<ContentBlock>> {
        match kind {
            Kind::MessageReceived(message) => self.0.push_back(message.clone()),
            Kind::MessageDropped(dropped) => _ = self.remove(&dropped.request_id),
            Kind::TurnStarted(TurnStarted { request_id, .. })
            | Kind::MessageSteered(MessageSteered { request_id, .. }) => {
                return Some(self.remove(request_id)?.content);
            }
            _ => {}
        }
        None
    }

    pub fn get(&self, request_id: &str) -> Option<&MessageReceived> {
        self.0.iter().find(|message| message.request_id == request_id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &MessageReceived> {
        self.0.iter()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Replaces a message's text, and keeps its attachments.
    pub fn replace_text(&mut self, request_id: &str, text: String) {
        if let Some(message) = self.0.iter_mut().find(|message| message.request_id == request_id) {
            message.content.retain(|part| !matches!(part.block, Some(Block::Text(_))));
            message.content.push(block(Block::Text(text)));
        }
    }

    fn remove(&mut self, request_id: &str) -> Option<MessageReceived> {
        let index = self.0.iter().position(|message| message.request_id == request_id)?;
        self.0.remove(index)
    }

    fn steers(&self) -> impl Iterator<Item = &MessageReceived> {
        self.0.iter().filter(|message| is_steer(message))
    }
}

/// The model of the turn that a message would start.
pub(super) fn model_of(state: &State, send: &SendMessage) -> ModelSettings {
    let agent = state.agent.model.clone().unwrap_or_default();
    let agent = overlay(state.lineage.chosen_model.clone(), agent);
    let server = ModelSettings {
        name: send.default_model.clone(),
        context_window: send.default_context_window,
        ..Default::default()
    };
    overlay(overlay(send.message.model.clone().unwrap_or_default(), agent), server)
}

/// Logs a message with its model fully resolved.
pub(super) fn receive(state: &State, mut send: SendMessage) -> Events {
    for feature in state.features() {
        feature.screen_message(state, &mut send);
    }
    send.message.model = Some(model_of(state, &send));
    let message = *send.message;

    if !send.refusal.is_empty() {
        let refusal = refused(&message, send.refusal);
        return vec![Kind::MessageReceived(message), refusal];
    }

    let steerable = |turn: &Turn| turn.stopping.is_none() && [0, turn.number].contains(&send.turn);
    let missed = is_steer(&message) && !state.turn.as_ref().is_some_and(steerable);
    let dropped = missed.then(|| dropped(&message, DropReason::MissedTurn));
    [Kind::MessageReceived(message)].into_iter().chain(dropped).collect()
}

pub(super) fn withdraw(state: &State, request_id: &str) -> Result<Events, Rejection> {
    let message = state.session.queue.get(request_id).ok_or(Rejection::NoSuchPendingMessage)?;
    Ok(vec![dropped(message, DropReason::Withdrawn)])
}

/// An interrupt may arrive while the message that would start the turn is still under review.
pub(super) fn withdraw_first(state: &State) -> Events {
    let first = state.session.queue.0.front();
    Vec::from_iter(first.map(|message| dropped(message, DropReason::Withdrawn)))
}

/// Starts the review of a queued message, or drops one that was denied.
pub(super) fn review_queue(state: &State) -> Option<Events> {
    state.session.queue.0.iter().find_map(|message| match review(state, message) {
        Review::Passed => None,
        Review::Pending(events) => (!events.is_empty()).then_some(events),
        Review::Denied(reason) => Some(vec![refused(message, reason)]),
    })
}

pub(super) fn start_turn(state: &State) -> Option<Events> {
    let message = state.session.queue.0.front()?;
    if review(state, message) != Review::Passed {
        return None;
    }
    let mut events = Vec::new();
    // The notice goes first, so that the user has the last word.
    if let Some(text) = state.workspace.loss_notice(None) {
        events.push(Kind::NoticeAdded(NoticeAdded { text, topic: "sandbox".into(), ahead: false }));
    }
    let request_id = message.request_id.clone();
    events.push(Kind::TurnStarted(TurnStarted { turn: state.lineage.turns + 1, request_id }));
    Some(events)
}

/// Delivers steering messages, if the model will be called again to read them. No events while one
/// is under review.
pub(super) fn steer(state: &State, turn: &Turn) -> Option<Events> {
    let queue = &state.session.queue;
    if queue.steers().any(|message| review(state, message) != Review::Passed) {
        return Some(Vec::new());
    }
    let steered = |message: &MessageReceived| {
        let request_id = message.request_id.clone();
        Kind::MessageSteered(MessageSteered { request_id, turn: turn.number })
    };
    let events: Events = queue.steers().map(steered).collect();
    (!events.is_empty() && limits::has_steps_left(state, turn)).then_some(events)
}

/// Drops the steering messages that an ending turn never saw.
pub(super) fn drop_missed_steers(state: &State) -> impl Iterator<Item = Kind> {
    state.session.queue.steers().map(|message| dropped(message, DropReason::MissedTurn))
}

fn review(state: &State, message: &MessageReceived) -> Review {
    Review::all(state.features().map(|feature| feature.review_message(state, message)))
}

fn is_steer(message: &MessageReceived) -> bool {
    message.delivery() == Delivery::Steer
}

fn refused(message: &MessageReceived, detail: String) -> Kind {
    Kind::MessageDropped(MessageDropped {
        request_id: message.request_id.clone(),
        reason: DropReason::PolicyViolation.into(),
        detail,
    })
}

fn dropped(message: &MessageReceived, reason: DropReason) -> Kind {
    Kind::MessageDropped(MessageDropped {
        request_id: message.request_id.clone(),
        reason: reason.into(),
        detail: String::new(),
    })
}
