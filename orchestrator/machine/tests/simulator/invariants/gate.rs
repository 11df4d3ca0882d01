//! Nothing runs without the leave of the policy, the hooks and the person asked, and no hook is
//! asked again what it has answered.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    Agent, ApprovalRequested, DecideRequest, Decision, HookCalled, HookPoint, PolicyAction,
};

use super::Invariant::{HooksAreAskedOnce, NothingRunsUnapproved};
use super::{Audit, Findings};
use crate::jobs;
use crate::world::SESSION;

pub struct Gate {
    agent: Agent,
    /// Calls to hooks by their sequence, each with its logged decision.
    asked: BTreeMap<i64, (HookCalled, Option<Decision>)>,
    /// By call id, the first answer that a client gave: the label that it approved, if it did.
    consents: BTreeMap<String, Option<String>>,
}

impl Audit {
    pub fn answered(&mut self, asked: &ApprovalRequested, approves: bool) {
        let consent = jobs::label(&asked.arguments_json).filter(|_| approves);
        self.gate.consents.entry(asked.call_id.clone()).or_insert(consent);
    }
}

impl Gate {
    pub fn new(agent: Agent) -> Self {
        Self { agent, asked: BTreeMap::new(), consents: BTreeMap::new() }
    }

    pub fn logged(&mut self, kind: &Kind, sequence: i64, findings: &mut Findings) {
        match kind {
            Kind::HookCalled(called) => {
                let is_new = self.asked.values().all(|(earlier, _)| earlier != called);
                findings.require(HooksAreAskedOnce, is_new, || format!("{called:?} is repeated"));
                self.asked.insert(sequence, (called.clone(), None));
            }
            Kind::HookAnswered(answer) => {
                let decision =
                    if answer.error.is_empty() { answer.decision() } else { Decision::Deny };
                let asked = self.asked.get_mut(&answer.start_sequence);
                let is_first = asked.is_some_and(|(_, slot)| slot.replace(decision).is_none());
                findings.require(HooksAreAskedOnce, is_first, || {
                    format!("{answer:?} answers no open call")
                });
            }
            _ => {}
        }
    }

    pub fn consulted(&self, request: &DecideRequest, findings: &mut Findings) {
        let call_id = request.caller.clone().unwrap_or_default().call_id;
        let is_open = self.asked.iter().any(|(sequence, (_, decision))| {
            decision.is_none() && call_id == format!("{SESSION}-{sequence}")
        });
        findings.require(HooksAreAskedOnce, is_open, || {
            format!("the hook call {call_id} was sent, though the log does not wait for it")
        });
    }

    /// Returns whether the call needed a person's consent.
    pub fn passed(&self, call_id: &str, tool: &str, label: &str, findings: &mut Findings) -> bool {
        let covers = |name: &str| name.is_empty() || name == tool;
        let rules = self.agent.policies.values().flat_map(|policy| &policy.rules);
        let by_policy = rules
            .filter(|rule| covers(&rule.tool) && label.contains(&rule.pattern))
            .map(|rule| rule.action());
        let by_hooks = (self.agent.hooks.iter())
            .filter(|hook| {
                covers(&hook.tool) && hook.points().any(|at| at == HookPoint::BeforeTool)
            })
            .map(|hook| match self.decision(&hook.name, call_id) {
                Some(Decision::Allow) => PolicyAction::Allow,
                Some(Decision::Ask) => PolicyAction::Ask,
                _ => PolicyAction::Deny,
            });
        let strictest = by_policy.chain(by_hooks).max();
        let consent = self.consents.get(call_id).and_then(Option::as_deref);
        let may_run = match strictest {
            Some(PolicyAction::Deny) => false,
            Some(PolicyAction::Ask) => consent == Some(label),
            _ => true,
        };
        findings.require(NothingRunsUnapproved, may_run, || {
            format!("{call_id} ran {label:?} under {strictest:?}, with consent to {consent:?}")
        });
        strictest == Some(PolicyAction::Ask)
    }

    fn decision(&self, hook: &str, call_id: &str) -> Option<Decision> {
        let is_it = |called: &HookCalled| {
            called.hook == hook
                && called.subject == call_id
                && called.point() == HookPoint::BeforeTool
        };
        self.asked.values().find(|(called, _)| is_it(called))?.1
    }
}
