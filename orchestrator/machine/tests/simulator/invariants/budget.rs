//! The model is not called beyond the session's budget, and only stopped work is resumed.

use berth_api::v1::StopReason;
use berth_api::v1::event::Kind;
use berth_machine::features::session_budget::RESUME_ID_PREFIX;

use super::Findings;
use super::Invariant::BudgetsAreKept;

#[derive(Default)]
pub struct Budget {
    max: Option<f64>,
    spent: f64,
    is_stopped: bool,
    is_raised: bool,
}

impl Budget {
    pub fn is_spent(&self) -> bool {
        self.max.is_some_and(|max| self.spent >= max)
    }

    pub fn logged(&mut self, kind: &Kind, findings: &mut Findings) {
        let usage = match kind {
            Kind::ModelCallFinished(reply) => reply.usage,
            Kind::ModelCallFailed(failed) => failed.usage,
            Kind::SideCallFinished(finished) => finished.usage,
            Kind::ThreadEnded(ended) => ended.result.as_ref().and_then(|result| result.usage),
            _ => None,
        };
        self.spent += usage.unwrap_or_default().cost;
        let mut holds = true;
        match kind {
            Kind::SessionCreated(created) => self.max = created.budget.map(|it| it.max_cost),
            Kind::SessionForked(_) => *self = Self { max: self.max, ..Self::default() },
            Kind::SessionUpdated(updated) if updated.budget.is_some() || updated.budget_removed => {
                holds = self.max.is_some();
                self.max = updated.budget.map(|it| it.max_cost);
                self.is_raised = self.is_stopped;
            }
            Kind::TurnStopping(stopping) if stopping.stop_reason() == StopReason::BudgetReached => {
                holds = self.max.is_some();
                self.is_stopped = true;
            }
            Kind::MessageReceived(message) if message.request_id.starts_with(RESUME_ID_PREFIX) => {
                holds = std::mem::take(&mut self.is_raised);
            }
            Kind::TurnStarted(_) => (self.is_stopped, self.is_raised) = (false, false),
            Kind::ModelCallStarted(_) => holds = !self.is_spent(),
            _ => {}
        }
        findings.require(BudgetsAreKept, holds, || {
            format!("{kind:?} with {} of {:?} spent", self.spent, self.max)
        });
    }
}
