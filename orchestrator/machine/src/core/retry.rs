//! When a failed model call is tried again, and with which model. The turn's calls and side calls
//! follow the same rules.
//!
//! Each failure's event records its [`Retry`], or none if that model is given up. [`Attempts`] is
//! rebuilt from those, so a restart neither shortens a wait nor grants more time.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_api::v1::ModelFailure::{
    self, BadReply, Permanent, Queued, Transient, Unreachable, Unspecified,
};
use berth_api::v1::event::Kind;
use berth_api::v1::{ModelCallFailed, ModelSettings, ModelWait, Retry};

use super::{State, Time, limits, time};

/// How long an outage is waited out, unless the agent sets a number of retries.
pub const OUTAGE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// Each bad reply is paid for, and may have a cause that never goes away.
const BAD_REPLY_RETRIES: i32 = 3;
/// A change of model loses the prompt cache and the reasoning, so a short outage is waited out.
const FALL_BACK_AFTER: Duration = Duration::from_secs(10);

/// The failures of one request so far, by the name of the model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attempts(BTreeMap<String, Failures>);

#[derive(Clone, Debug, Default, PartialEq)]
struct Failures {
    first_time: Time,
    /// When the provider last failed the request, or else when it was first queued.
    waiting_since: Time,
    count: i32,
    bad_replies: i32,
    last_kind: ModelFailure,
    last_error: String,
    retry: Option<Retry>,
}

/// Whether a failure is handled here. The others are not the provider's fault, so they use no retry
/// and need no wait.
pub(super) fn handles(kind: ModelFailure) -> bool {
    matches!(kind, Transient | Permanent | Unreachable | BadReply | Queued | Unspecified)
}

pub(super) fn uses_a_retry(kind: ModelFailure) -> bool {
    handles(kind) && kind != Queued
}

/// The id of the address, if the event shows that a provider is there.
pub(super) fn address_that_answered(event: &Kind) -> Option<u64> {
    let (id, failure) = match event {
        Kind::ModelCallFinished(reply) => (reply.address_id, Unspecified),
        Kind::ModelCallFailed(failed) => (failed.address_id, failed.failure()),
        Kind::SideCallFinished(finished) => (finished.address_id, finished.failure()),
        _ => return None,
    };
    // After a permanent failure, the request may never have been sent.
    (id != 0 && !matches!(failure, Unreachable | Permanent)).then_some(id)
}

impl Attempts {
    pub(super) fn record(
        &mut self,
        model: &str,
        kind: ModelFailure,
        error: &str,
        retry: Option<Retry>,
        time: Time,
    ) {
        if !handles(kind) {
            return;
        }
        let first = Failures { first_time: time, waiting_since: time, ..Failures::default() };
        let failures = self.0.entry(model.into()).or_insert(first);
        if uses_a_retry(kind) {
            failures.count += 1;
            failures.waiting_since = time;
        }
        failures.bad_replies += i32::from(kind == BadReply);
        failures.last_kind = kind;
        failures.last_error = error.into();
        failures.retry = retry;
    }

    /// Decides whether and when `model` is tried again, and writes that in `failed`.
    pub(super) fn judge(
        &self,
        state: &State,
        model: &str,
        failed: &mut ModelCallFailed,
        now: Time,
    ) {
        if failed.failure() == Unreachable && state.lineage.addresses.contains(&failed.address_id) {
            failed.set_failure(Transient);
        }
        let kind = failed.failure();
        if !matches!(kind, Transient | BadReply | Queued) {
            return;
        }
        let earlier = self.0.get(model).cloned().unwrap_or_default();
        let chosen_retries = limits::of(state).max_model_retries;
        let deadline = match earlier.retry.and_then(|retry| retry.deadline).map(Time::from) {
            // Waiting in a queue that moves is no outage, however long the queue is.
            Some(deadline) if kind == Queued => deadline
                .max(Time::from(failed.last_reply_time.unwrap_or_default()) + OUTAGE_TIMEOUT),
            Some(deadline) if chosen_retries.is_none() => deadline,
            _ => now + OUTAGE_TIMEOUT,
        };
        let has_retries = match (kind, chosen_retries) {
            (Queued, _) | (Transient, None) => true,
            (_, Some(retries)) => earlier.count < retries,
            (_, None) => earlier.bad_replies < BAD_REPLY_RETRIES,
        };
        if !has_retries {
            return;
        }
        let asked = time::span(failed.retry_after);
        let minutes = OUTAGE_TIMEOUT.as_secs() / 60;
        if let Some(asked) = asked.filter(|asked| *asked > OUTAGE_TIMEOUT) {
            let asked = asked.as_secs().div_ceil(60);
            failed.error += &format!(
                " The provider asks for a wait of {asked} minutes, and Berth waits {minutes} at most."
            );
        } else if now >= deadline && kind != BadReply {
            failed.error += &format!(" Berth gave up after {minutes} minutes.");
        } else {
            let wait = match kind {
                Queued => asked.unwrap_or_default(),
                _ => backoff(asked, earlier.count, now),
            };
            let (time, deadline) = ((now + wait).into(), deadline.into());
            failed.retry = Some(Retry { time: Some(time), deadline: Some(deadline) });
        }
    }

    /// The model to try next and when, or `None` if the request has failed for good. `own` is the
    /// model that was asked for, and `current` the one that is in use.
    pub(super) fn next<'a>(
        &self,
        current: &'a ModelSettings,
        own: &'a ModelSettings,
        fallbacks: &'a [ModelSettings],
    ) -> Option<(&'a ModelSettings, Time)> {
        let Some(failures) = self.0.get(&current.name) else { return Some((current, Time(0))) };
        // A fallback would hide a fault that someone has to fix.
        if self.0.get(&own.name).is_some_and(|own| matches!(own.last_kind, Permanent | Unreachable))
        {
            return None;
        }
        if let Some(due) = failures.due()
            && due <= failures.first_time + FALL_BACK_AFTER
        {
            return Some((current, due));
        }
        let due =
            |model: &ModelSettings| self.0.get(&model.name).map_or(Some(Time(0)), Failures::due);
        let models = [own].into_iter().chain(fallbacks);
        models.filter_map(|model| Some((model, due(model)?))).min_by_key(|(_, due)| *due)
    }

    /// Gives a model that a client has chosen another try, if it had been given up.
    pub(super) fn reconsider(&mut self, model: &str) {
        self.0.retain(|name, failures| name != model || failures.due().is_some());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// When `model` is due again, if it has failed.
    pub(super) fn due(&self, model: &str) -> Option<Time> {
        self.0.get(model)?.due()
    }

    pub(super) fn waiting_since(&self, model: &str) -> Option<Time> {
        Some(self.0.get(model)?.waiting_since)
    }

    /// What clients are told while the request waits for `model`.
    pub(super) fn wait(&self, model: &str) -> Option<ModelWait> {
        let Failures { last_error, retry, .. } = self.0.get(model)?;
        let retry = Some((*retry)?);
        Some(ModelWait { model_name: model.into(), reason: last_error.clone(), retry })
    }

    /// Each model's last error, starting with that of `own`.
    pub(super) fn errors(&self, own: &str) -> String {
        let others = self.0.iter().filter(|(name, _)| *name != own).map(|(_, failures)| failures);
        let all = self.0.get(own).into_iter().chain(others);
        Vec::from_iter(all.map(|failures| failures.last_error.as_str())).join(" ")
    }
}

impl Failures {
    fn due(&self) -> Option<Time> {
        Some(self.retry?.time?.into())
    }
}

/// What the provider asked for, or else twice as long each time. The failure's microseconds add
/// jitter, to spread sessions out.
fn backoff(asked: Option<Duration>, earlier_failures: i32, now: Time) -> Duration {
    let usual = (FIRST_BACKOFF * (1 << earlier_failures.clamp(0, 8))).min(MAX_BACKOFF);
    let thousandths = now.0.rem_euclid(250) as u32;
    match asked {
        // The floor keeps a provider that always asks for 1 ms from being called that often.
        Some(asked) => asked.max(usual / 8) + Duration::from_secs(1) * thousandths / 1_000,
        None => usual + usual * thousandths / 1_000,
    }
}
