//! No turn is lost to a history that the provider rejects, a repair that does not help leaves no
//! trace, and a refused turn is not sent again.

use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{Message, ModelStop, Repair, StopReason};
use berth_machine::{Prompt, State};

use super::Findings;
use super::Invariant::{FailedRepairsAreUndone, NoHistoryWedges};
use crate::rejections::POISONED;

#[derive(Default)]
pub struct Repairs {
    /// The conversation before the first repair since the last reply.
    before: Option<Vec<Arc<Message>>>,
    has_summary_failed: bool,
    turn: i32,
    refused: Vec<i32>,
}

impl Repairs {
    /// `replayed` does not have the event yet.
    pub fn prepare(&mut self, kind: &Kind, replayed: &State) {
        if matches!(kind, Kind::RequestRepaired(it) if it.repair() != Repair::RefusedTurn) {
            self.before.get_or_insert_with(|| replayed.prompt().messages);
        }
    }

    pub fn logged(&mut self, kind: &Kind, replayed: &State, findings: &mut Findings) {
        match kind {
            Kind::TurnStarted(started) => {
                self.turn = started.turn;
                self.has_summary_failed = false;
            }
            Kind::ContextCompacted(it) => self.has_summary_failed |= !it.error.is_empty(),
            Kind::ModelCallFinished(reply) if reply.stop() != ModelStop::Interrupted => {
                self.before = None;
                if reply.stop() == ModelStop::Refusal {
                    self.refused.push(self.turn);
                }
            }
            Kind::TurnStopping(stopping) if stopping.stop_reason() == StopReason::ModelError => {
                let is_lost = stopping.error == POISONED && !self.has_summary_failed;
                findings.require(NoHistoryWedges, !is_lost, || "a turn is lost to poison".into());
            }
            Kind::RequestRepaired(repaired) if repaired.repair() == Repair::Undone => {
                let (before, now) = (self.before.take(), replayed.prompt().messages);
                let is_whole = before.iter().flatten().all(|message| now.contains(message));
                findings.require(FailedRepairsAreUndone, is_whole, || {
                    format!("{now:?} lacks some of {before:?}")
                });
            }
            Kind::TurnEnded(_) => {
                findings.require(FailedRepairsAreUndone, self.before.is_none(), || {
                    "a repair that led to no reply outlasts its turn".into()
                })
            }
            _ => {}
        }
    }

    pub fn sent(&self, prompt: &Prompt, findings: &mut Findings) {
        let mut others = prompt.messages.iter().filter(|message| message.author != "berth");
        let refused = others.find(|message| self.refused.contains(&message.turn));
        findings.require(NoHistoryWedges, refused.is_none(), || format!("{refused:?} was refused"));
    }
}
