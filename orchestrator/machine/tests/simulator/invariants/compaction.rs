//! The conversation is compacted only between steps, with a summary of that same conversation, and
//! only a bounded number of times for each request that the provider accepts.

use berth_api::v1::event::Kind;
use berth_api::v1::{ModelChangeReason, ModelFailure, ModelStop, RewindScope, SideCallPurpose};

use super::Findings;
use super::Invariant::{CompactionCannotSpin, CompactionIsSafe, SessionSettles};

const MAX_ATTEMPTS: u32 = 4;
/// Five halvings, and four bad replies from each of two models.
const MAX_SENDINGS: i32 = 13;

#[derive(Default)]
pub struct Compaction {
    attempts: u32,
    has_overflowed: bool,
    is_model_called: bool,
    /// The event that started the current summary, and its text once it has one.
    summary: Option<(i64, String)>,
    /// Whether a client's request may start a summary, and whether one has had no answer.
    is_requested: bool,
    is_owed: bool,
    /// Side calls that met an outage, whose retries are limited by time.
    waits: i32,
}

impl Compaction {
    pub fn logged(&mut self, kind: &Kind, sequence: i64, findings: &mut Findings) {
        match kind {
            Kind::TurnStarted(_) => (self.attempts, self.has_overflowed) = (0, false),
            // What overflowed a fallback may well fit the next model.
            Kind::ModelChanged(changed) if changed.reason() != ModelChangeReason::Unspecified => {
                (self.attempts, self.has_overflowed) = (0, false)
            }
            Kind::ModelCallStarted(_) => {
                self.is_model_called = true;
                findings.require(CompactionCannotSpin, !self.has_overflowed, || {
                    "a request that overflowed is sent again, no shorter".into()
                });
            }
            Kind::ModelCallFailed(failed) => {
                self.is_model_called = false;
                self.has_overflowed = failed.failure() == ModelFailure::ContextOverflow;
            }
            Kind::ModelCallFinished(reply) => {
                self.is_model_called = false;
                self.has_overflowed = reply.stop() == ModelStop::ContextFull;
                self.attempts *= u32::from(self.has_overflowed);
            }
            Kind::CompactionRequested(_) => (self.is_requested, self.is_owed) = (true, true),
            Kind::SideCallStarted(started) => {
                findings.require(
                    CompactionCannotSpin,
                    started.attempt <= MAX_SENDINGS + self.waits,
                    || format!("{started:?} is one try too many"),
                );
                if started.purpose() == SideCallPurpose::Summary {
                    self.summary = Some((sequence, String::new()));
                    let is_new = started.attempt == 1;
                    self.attempts += u32::from(is_new && !std::mem::take(&mut self.is_requested));
                }
            }
            Kind::SideCallFinished(finished) => {
                self.waits += i32::from(matches!(
                    finished.failure(),
                    ModelFailure::Transient | ModelFailure::Queued
                ));
                if let Some((start, text)) = &mut self.summary
                    && *start == finished.start_sequence
                {
                    text.clone_from(&finished.text);
                }
            }
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
                (self.summary, self.is_requested) = (None, self.is_owed || self.is_requested);
            }
            Kind::RequestRepaired(repaired) => {
                self.attempts = 0;
                if repaired.undoes_earlier || !repaired.turns.is_empty() {
                    (self.summary, self.is_requested) = (None, self.is_owed || self.is_requested);
                }
            }
            Kind::ResultsPruned(_) => {
                self.attempts += 1;
                self.shrunk(findings);
            }
            Kind::ContextCompacted(compacted) => {
                self.is_owed &= !compacted.requested;
                let (_, summary) = self.summary.take().unwrap_or_default();
                if compacted.error.is_empty() {
                    let is_its_own = !summary.is_empty() && compacted.text.contains(&summary);
                    findings.require(CompactionIsSafe, is_its_own, || {
                        format!("{compacted:?} is not the current summary, {summary:?}")
                    });
                    self.shrunk(findings);
                }
            }
            _ => {}
        }
        findings.require(CompactionCannotSpin, self.attempts <= MAX_ATTEMPTS, || {
            format!("{} attempts to compact, with no progress", self.attempts)
        });
    }

    pub fn settled(&self, findings: &mut Findings) {
        findings.require(SessionSettles, !self.is_owed, || "a Compact has no answer".into());
    }

    fn shrunk(&mut self, findings: &mut Findings) {
        self.has_overflowed = false;
        findings.require(CompactionIsSafe, !self.is_model_called, || {
            "the conversation shrinks under a model call".into()
        });
    }
}
