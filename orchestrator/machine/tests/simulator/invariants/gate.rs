//! No call runs unless the policy, the hooks and any person who was asked allow it, and no hook is
//! asked the same question twice.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{
    Agent, ApprovalRequested, DecideRequest, Decision, Hook, HookCalled, HookPoint, PolicyAction,
    StopReason, ToolCallDeferred, ToolCallFinished, ToolCallStarted,
};
use berth_machine::ResolveApproval;

use super::Invariant::{HooksAreAskedOnce, NothingRunsUnapproved, NothingSkipsItsHooks};
use super::{Audit, Findings};
use crate::jobs;
use crate::world::SESSION;

pub struct Gate {
    pub agent: Agent,
    /// Calls to hooks by their sequence, each with its logged decision.
    asked: BTreeMap<i64, (HookCalled, Option<Decision>)>,
    /// By call id, the first answer that a client gave: the label that it approved, if it did.
    consents: BTreeMap<String, Option<String>>,
    /// Each started call's tool.
    tools: BTreeMap<String, String>,
    /// The event that gave the turn's answer so far.
    answer: i64,
}

impl Audit {
    pub fn answered(&mut self, asked: &ApprovalRequested, approves: bool) {
        let consent = jobs::label(&asked.arguments_json).filter(|_| approves);
        self.gate.consents.entry(asked.call_id.clone()).or_insert(consent);
    }

    /// A sub-agent has been given an answer by its parent.
    pub fn passed_down(&mut self, thread: i32, answer: &ResolveApproval) {
        let consent = self.gate.consents.get(&format!("t{thread}-{}", answer.call_id));
        let is_true = consent.is_some_and(|consent| consent.is_some() == answer.approve);
        self.require(NothingRunsUnapproved, is_true, || {
            format!("sub-agent {thread} is given {answer:?}, which is not the client's answer")
        });
    }
}

impl Gate {
    pub fn new(agent: Agent) -> Self {
        Self {
            agent,
            asked: BTreeMap::new(),
            consents: BTreeMap::new(),
            tools: BTreeMap::new(),
            answer: 0,
        }
    }

    pub fn logged(&mut self, kind: &Kind, sequence: i64, findings: &mut Findings) {
        self.released(kind, findings);
        match kind {
            Kind::ToolCallStarted(ToolCallStarted { call_id, name, .. })
            | Kind::ToolCallDeferred(ToolCallDeferred { call_id, name, .. }) => {
                self.tools.insert(call_id.clone(), name.clone());
            }
            Kind::ModelCallFinished(_) => self.answer = sequence,
            Kind::ToolCallFinished(finished) if self.ends_turn(finished) => self.answer = sequence,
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
        let request_id = request.caller.clone().unwrap_or_default().request_id;
        let is_open = self.asked.iter().any(|(sequence, (_, decision))| {
            decision.is_none() && request_id == format!("{SESSION}-{sequence}")
        });
        findings.require(HooksAreAskedOnce, is_open, || {
            format!("the hook call {request_id} was sent, though the log does not wait for it")
        });
    }

    /// Returns whether the call needed a person's consent.
    pub fn passed(&self, call_id: &str, tool: &str, label: &str, findings: &mut Findings) -> bool {
        let rules = self.agent.policies.values().flat_map(|policy| &policy.rules);
        let by_policy = rules
            .filter(|rule| covers(&rule.tool, tool) && label.contains(&rule.pattern))
            .map(|rule| rule.action());
        let by_hooks =
            self.decisions(HookPoint::BeforeTool, call_id, tool).map(|decision| match decision {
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

    fn ends_turn(&self, finished: &ToolCallFinished) -> bool {
        let result = finished.result.as_ref().filter(|result| !result.is_error);
        let tool = result.and_then(|result| self.tools.get(&result.call_id));
        let mut overrides = self.agent.toolset.iter().flat_map(|toolset| &toolset.overrides);
        finished.parent_call_id.is_empty()
            && overrides.any(|chosen| chosen.ends_turn && Some(&chosen.name) == tool)
    }

    /// Requires that every hook has allowed what `kind` lets through.
    fn released(&self, kind: &Kind, findings: &mut Findings) {
        let answer = self.answer.to_string();
        let (point, subject, tool) = match kind {
            Kind::TurnStarted(started) => (HookPoint::Input, &started.request_id, ""),
            Kind::MessageSteered(steered) => (HookPoint::Input, &steered.request_id, ""),
            Kind::ToolCallFinished(ToolCallFinished { result: Some(result), .. })
                if result.text.contains(&jobs::output("")) =>
            {
                let tool = self.tools.get(&result.call_id).map_or("", String::as_str);
                (HookPoint::AfterTool, &result.call_id, tool)
            }
            Kind::TurnStopping(stopping) if stopping.stop_reason() == StopReason::Completed => {
                (HookPoint::Completion, &answer, "")
            }
            Kind::TurnEnded(result) if !result.output.is_empty() => {
                (HookPoint::Output, &answer, "")
            }
            _ => return,
        };
        let is_allowed = self.decisions(point, subject, tool).all(|it| it == Some(Decision::Allow));
        findings.require(NothingSkipsItsHooks, is_allowed, || {
            format!("{kind:?} has not passed {point:?}")
        });
    }

    /// What each hook that listens has said. `tool` is empty for a subject that is not a call.
    fn decisions(
        &self,
        point: HookPoint,
        subject: &str,
        tool: &str,
    ) -> impl Iterator<Item = Option<Decision>> {
        let listens = move |hook: &&Hook| {
            hook.points().any(|at| at == point) && (tool.is_empty() || covers(&hook.tool, tool))
        };
        self.agent.hooks.iter().filter(listens).map(move |hook| {
            let is_it = |called: &HookCalled| {
                called.hook == hook.name && called.subject == subject && called.point() == point
            };
            self.asked.values().find(|(called, _)| is_it(called))?.1
        })
    }
}

fn covers(name: &str, tool: &str) -> bool {
    name.is_empty() || name == tool
}
