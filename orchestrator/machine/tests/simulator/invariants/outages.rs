//! No turn is lost to an outage that waiting would have outlasted, and no model is called before
//! the time that its provider named.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_api::v1::event::Kind;
use berth_api::v1::{Agent, Event, ModelFailure, StopReason};
use berth_machine::Time;

use super::Findings;
use super::Invariant::{OutagesAreSurvived, WaitsAreObeyed};

#[derive(Default)]
pub struct Outages {
    model: String,
    /// The turn's own model, from when a fallback is given up until the next call.
    returned_to: Option<String>,
    has_answered: bool,
    /// Whether the last call was rejected. `Repairs` judges a turn that ends that way.
    is_rejected: bool,
    /// The current step's failures, by model.
    failures: BTreeMap<String, Failures>,
}

#[derive(Debug, Default)]
struct Failures {
    first_time: Time,
    not_before: Time,
    count: i32,
    bad_replies: i32,
    is_hopeless: bool,
    is_permanent: bool,
}

impl Outages {
    pub fn logged(&mut self, event: &Event, agent: &Agent, findings: &mut Findings) {
        let now = Time::from(event.time.unwrap_or_default());
        match &event.kind {
            Some(Kind::ContextOpened(opened)) => self.model.clone_from(&opened.model_name),
            // A fallback is given up, so it is the turn's own model that must be hopeless.
            Some(Kind::ModelChanged(changed)) if !changed.error.is_empty() => {
                self.returned_to = changed.model.clone().map(|model| model.name)
            }
            Some(Kind::TurnStarted(_)) => self.failures.clear(),
            Some(Kind::ModelCallFinished(reply)) => {
                self.has_answered |= reply.address_id != 0;
                self.failures.clear();
            }
            Some(Kind::ModelCallStarted(_)) => {
                (self.is_rejected, self.returned_to) = (false, None);
                let earlier = self.failures.get(&self.model);
                findings.require(
                    WaitsAreObeyed,
                    earlier.is_none_or(|it| now >= it.not_before),
                    || format!("{:?} is called at {now:?}, after {earlier:?}", self.model),
                );
            }
            Some(Kind::ModelCallFailed(failed)) => {
                use ModelFailure::{BadReply, Permanent, Queued, Transient, Unreachable};
                let kind = failed.failure();
                self.is_rejected = kind == ModelFailure::Rejected;
                if !matches!(kind, Transient | Queued | BadReply | Unreachable | Permanent) {
                    return;
                }
                let first = Failures { first_time: now, ..Default::default() };
                let all = self.failures.entry(self.model.clone()).or_insert(first);
                let asked = failed.retry_after.and_then(|wait| Duration::try_from(wait).ok());
                all.not_before = now + asked.unwrap_or_default();
                all.count += i32::from(kind != Queued);
                all.bad_replies += i32::from(kind == BadReply);
                let is_long = now.since(all.first_time) >= Duration::from_secs(15 * 60);
                all.is_permanent = kind == Permanent;
                all.is_hopeless = match (kind, agent.limits.and_then(|it| it.max_model_retries)) {
                    (Permanent, _) => true,
                    (Unreachable, _) => !self.has_answered,
                    (Queued, _) | (Transient, None) => is_long,
                    (_, Some(retries)) => all.count > retries,
                    (_, None) => all.bad_replies > 3,
                };
            }
            Some(Kind::TurnStopping(end)) if end.stop_reason() == StopReason::ModelError => {
                let all = || self.failures.values();
                let last = self.returned_to.as_ref().unwrap_or(&self.model);
                let is_right = self.is_rejected
                    || all().any(|it| it.is_permanent)
                    || self.failures.get(last).is_some_and(|it| it.is_hopeless);
                findings.require(OutagesAreSurvived, is_right, || {
                    format!("the turn is given up after {:?}", self.failures)
                });
            }
            _ => {}
        }
    }
}
