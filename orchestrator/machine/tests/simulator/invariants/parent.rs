//! A session that is a sub-agent runs at most one turn, reports that turn's result to its parent,
//! and closes.

use berth_api::v1::event::Kind;
use berth_api::v1::{ThreadReport, TurnResult};

use super::Invariant::ParentIsTold;
use super::{Audit, Findings};

#[derive(Default)]
pub struct Parent {
    /// The result of the sub-agent's turn, as it was logged and as the parent received it.
    logged: Option<TurnResult>,
    received: Option<TurnResult>,
    is_closed: bool,
    has_task: bool,
}

impl Audit {
    pub fn reported_to_parent(&mut self, report: &ThreadReport) {
        // A stale driver may repeat an earlier report, which the parent's inbox ignores.
        let Some(result) = &report.result else { return };
        let is_true = self.parent.logged.as_ref().is_none_or(|logged| logged == result);
        self.require(ParentIsTold, is_true, || format!("{result:?} is not the turn's result"));
        self.parent.received = Some(result.clone());
    }
}

impl Parent {
    pub fn logged(&mut self, kind: &Kind, findings: &mut Findings) {
        match kind {
            Kind::MessageReceived(message) => {
                self.has_task |= message.request_id == crate::parent::TASK
            }
            Kind::TurnStarted(started) => findings.require(ParentIsTold, started.turn == 1, || {
                "a sub-agent starts a second turn".into()
            }),
            Kind::TurnEnded(result) => self.logged = Some(result.clone()),
            Kind::SessionClosed(_) => self.is_closed = true,
            _ => {}
        }
    }

    pub fn settled(&self, findings: &mut Findings) {
        let is_done = self.is_closed && self.received.is_some();
        findings.require(ParentIsTold, is_done || !(self.has_task || self.is_closed), || {
            "a sub-agent comes to rest without reporting its result and closing".into()
        });
    }
}
