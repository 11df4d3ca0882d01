//! Each acknowledged command is taken once, and each message is delivered or dropped once.

use std::collections::BTreeMap;

use berth_api::v1::Delivery;
use berth_api::v1::event::Kind;
use berth_machine::driver::Taken;
use berth_machine::features::session_budget::RESUME_ID_PREFIX;
use berth_machine::{Command, Rejection};

use super::Invariant::{InputIsConsumedOnce, PanicsAreContained};
use super::{Audit, Findings};
use crate::store::Entry;

#[derive(Default)]
pub struct Input {
    /// By request id, which is the order that they were sent in.
    messages: BTreeMap<String, Stage>,
    taken: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Acknowledged(Delivery),
    Queued(Delivery),
    Consumed,
}

impl Audit {
    pub fn acknowledged(&mut self, request_id: String, delivery: Delivery) {
        self.input.messages.insert(request_id, Stage::Acknowledged(delivery));
    }

    pub fn latest_message(&self) -> Option<&str> {
        self.input.messages.keys().next_back().map(String::as_str)
    }

    pub fn taken(&mut self, taken: &Taken, entry: &Entry) {
        let Taken { position, rejection, .. } = *taken;
        self.input.taken += 1;
        let next = self.input.taken as i64;
        self.require(InputIsConsumedOnce, position == next, || {
            format!("command {position} was taken in the place of {next}")
        });
        let is_blamed = rejection == Some(Rejection::Internal);
        self.require(PanicsAreContained, is_blamed == entry.is_poisoned, || {
            format!("command {position} got {rejection:?}; poisoned: {}", entry.is_poisoned)
        });
        if matches!(entry.command, Command::Send(_)) && rejection.is_some() {
            // A sub-agent closes itself, perhaps just as a steer arrives.
            let is_too_late = self.created.parent.is_some() && rejection == Some(Rejection::Closed);
            self.require(InputIsConsumedOnce, is_blamed || is_too_late, || {
                format!("an acknowledged message was refused: {rejection:?}")
            });
            self.input.messages.insert(entry.request_id.clone(), Stage::Consumed);
        }
    }
}

impl Input {
    pub fn logged(&mut self, kind: &Kind, findings: &mut Findings) {
        let request_id = match kind {
            Kind::MessageReceived(message) => &message.request_id,
            Kind::TurnStarted(started) => &started.request_id,
            Kind::MessageSteered(steered) => &steered.request_id,
            Kind::MessageDropped(dropped) => &dropped.request_id,
            _ => return,
        };
        let stage = self.messages.get(request_id).copied();
        let is_first_of = |delivery| {
            let first = self.messages.iter().find(|(_, stage)| **stage == Stage::Queued(delivery));
            first.is_some_and(|(first, _)| first == request_id)
        };
        let next = match (kind, stage) {
            (Kind::MessageReceived(_), Some(Stage::Acknowledged(how))) => Some(Stage::Queued(how)),
            (Kind::MessageReceived(_), None) if request_id.starts_with(RESUME_ID_PREFIX) => {
                Some(Stage::Queued(Delivery::NextTurn))
            }
            (Kind::MessageDropped(_), Some(Stage::Queued(_))) => Some(Stage::Consumed),
            (Kind::TurnStarted(_), _) if is_first_of(Delivery::NextTurn) => Some(Stage::Consumed),
            (Kind::MessageSteered(_), _) if is_first_of(Delivery::Steer) => Some(Stage::Consumed),
            _ => None,
        };
        findings.require(InputIsConsumedOnce, next.is_some(), || {
            format!("{kind:?} is out of turn for a message that is {stage:?}")
        });
        self.messages.extend(next.map(|next| (request_id.clone(), next)));
    }

    pub fn settled(&self, commands: usize, findings: &mut Findings) {
        let left = self.messages.iter().find(|(_, stage)| **stage != Stage::Consumed);
        findings.require(InputIsConsumedOnce, left.is_none() && self.taken == commands, || {
            format!("{} of {commands} commands were taken, and {left:?} is left", self.taken)
        });
    }
}
