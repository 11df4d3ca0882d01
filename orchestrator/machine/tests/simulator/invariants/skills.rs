//! The model is told of its skills, a loaded skill's files are sent to the sandbox before the next
//! call starts there, and each turn that is learned from gives one candidate or one error.

use std::collections::BTreeMap;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{Agent, ReleaseReason, RewindScope, SideCallPurpose, ToolCall, ToolResult};
use berth_machine::Prompt;
use berth_machine::features::file_delivery::Delivery;
use serde_json::Value;

use super::Invariant::{SkillsAreDelivered, SkillsAreLearnedOnce};
use super::{Audit, Findings};
use crate::hooks::REWRITTEN;
use crate::skills;

#[derive(Default)]
pub struct Skills {
    /// The skill that each call to `load_skill` names, by call id.
    requested: BTreeMap<String, String>,
    /// Each loaded skill, with the event since which the sandbox has lacked its files, if it does.
    loaded: BTreeMap<String, Option<i64>>,
    /// The event that started the latest delivery.
    delivery: i64,
    /// Whether the previous event ended a turn that should be learned from.
    is_learning_due: bool,
    is_learning: bool,
    /// The id of each stored candidate, by the reply that it was made from.
    candidates: BTreeMap<String, String>,
}

impl Audit {
    /// A candidate skill has been stored.
    pub fn proposed(&mut self, candidate_id: &str, reply: &str) {
        let candidates = &mut self.skills.candidates;
        let is_consistent =
            candidates.iter().all(|(known, id)| (known == reply) == (id == candidate_id));
        candidates.insert(reply.into(), candidate_id.into());
        self.require(SkillsAreLearnedOnce, is_consistent, || {
            format!("{reply} is stored twice, or {candidate_id} names two candidates")
        });
    }
}

impl Skills {
    pub fn logged(&mut self, kind: &Kind, sequence: i64, agent: &Agent, findings: &mut Findings) {
        self.track_files(kind, sequence, findings);
        self.check_learning(kind, agent, findings);
    }

    /// No turn is learned from once the session's budget is spent.
    pub fn forgo_learning(&mut self) {
        self.is_learning_due = false;
    }

    /// A call starts a new execution in the sandbox.
    pub fn execution_started(&self, findings: &mut Findings) {
        findings.require(SkillsAreDelivered, self.loaded.values().all(Option::is_none), || {
            format!("a call starts without the files of a skill: {:?}", self.loaded)
        });
    }

    pub fn delivering(&self, files: &[Delivery], findings: &mut Findings) {
        let sent: Vec<&String> = files
            .iter()
            .filter_map(|file| match file {
                Delivery::Skill { skill, .. } => Some(&skill.skill_id),
                Delivery::Result { .. } => None,
            })
            .collect();
        let has_all_due = self.loaded.iter().all(|(name, missing_since)| {
            sent.contains(&name) || missing_since.is_none_or(|since| since > self.delivery)
        });
        let has_only_loaded = sent.iter().all(|name| self.loaded.contains_key(*name));
        findings.require(SkillsAreDelivered, has_all_due && has_only_loaded, || {
            format!("{sent:?} are sent for {:?}", self.loaded)
        });
    }

    pub fn prompted(&self, prompt: &Prompt, findings: &mut Findings) {
        if prompt.context.tools.iter().any(|tool| tool.name == "load_skill") {
            let system_prompt = &prompt.context.system_prompt;
            let lists_all =
                skills::pinned().iter().all(|skill| system_prompt.contains(&skill.description));
            findings.require(SkillsAreDelivered, lists_all, || {
                format!("a skill is missing from the system prompt {system_prompt:?}")
            });
        }
    }

    pub fn settled(&self, findings: &mut Findings) {
        findings.require(SkillsAreLearnedOnce, !self.is_learning, || {
            "learning from a turn gave neither a candidate nor an error".into()
        });
    }

    fn track_files(&mut self, kind: &Kind, sequence: i64, findings: &mut Findings) {
        match kind {
            Kind::ModelCallFinished(reply) => {
                for part in &reply.content {
                    if let Some(Block::ToolCall(call)) = &part.block {
                        self.called(call);
                    }
                }
            }
            Kind::ToolCallFinished(finished) => {
                if let Some(result) = &finished.result {
                    self.finished(result, sequence, findings);
                }
            }
            Kind::FilesDelivering(_) => self.delivery = sequence,
            Kind::FilesDelivered(_) => {
                for missing_since in self.loaded.values_mut() {
                    missing_since.take_if(|since| *since < self.delivery);
                }
            }
            Kind::SandboxReleased(released) if released.reason() == ReleaseReason::Abandoned => {
                self.lose_files(sequence)
            }
            Kind::SessionRewound(_) | Kind::SessionForked(_) => self.lose_files(sequence),
            _ => {}
        }
    }

    fn called(&mut self, call: &ToolCall) {
        if call.name == "load_skill"
            && let Ok(arguments) = serde_json::from_str::<Value>(&call.arguments_json)
            && let Some(name) = arguments["name"].as_str()
        {
            self.requested.insert(call.call_id.clone(), name.into());
        }
    }

    fn finished(&mut self, result: &ToolResult, sequence: i64, findings: &mut Findings) {
        let Some(name) = self.requested.remove(&result.call_id) else { return };
        if result.is_error {
            return;
        }
        // A hook may have replaced the text.
        let is_its_own =
            result.text.contains(&skills::instructions(&name)) || result.text.contains(REWRITTEN);
        findings
            .require(SkillsAreDelivered, is_its_own, || format!("loading {name} gives {result:?}"));
        self.loaded.insert(name, Some(sequence));
    }

    fn lose_files(&mut self, sequence: i64) {
        self.loaded.values_mut().for_each(|missing_since| *missing_since = Some(sequence));
    }

    fn check_learning(&mut self, kind: &Kind, agent: &Agent, findings: &mut Findings) {
        let is_turn_gone = match kind {
            Kind::SessionRewound(rewound) => rewound.scope() != RewindScope::Files,
            other => matches!(other, Kind::SessionForked(_)),
        };
        if is_turn_gone {
            self.is_learning_due = false;
            self.is_learning = false;
        }
        let was_due = std::mem::take(&mut self.is_learning_due);
        let starts = matches!(kind, Kind::SideCallStarted(call)
            if call.purpose() == SideCallPurpose::Skill && call.attempt == 1);
        findings.require(SkillsAreLearnedOnce, starts == was_due, || {
            format!("learning is {}due, and {kind:?} follows", if was_due { "" } else { "not " })
        });
        self.is_learning |= starts;
        match kind {
            Kind::TurnEnded(result) => {
                self.is_learning_due = agent.learn_skills
                    && result.success
                    && result.tool_calls >= 2
                    && !self.is_learning;
            }
            Kind::SkillProposed(proposed) => {
                let is_stored = self.candidates.values().any(|id| *id == proposed.candidate_id);
                let holds = self.is_learning && is_stored == proposed.error.is_empty();
                findings.require(SkillsAreLearnedOnce, holds, || {
                    format!("{proposed:?} is repeated, or is untrue")
                });
                self.is_learning = false;
            }
            _ => {}
        }
    }
}
