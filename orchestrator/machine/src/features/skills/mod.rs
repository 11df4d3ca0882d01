//! Skills: instructions and files that the system prompt lists by name, and that the model loads on
//! demand with `load_skill`. With `learn_skills`, a completed turn may also propose a new one.

mod learning;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::LazyLock;

use berth_api::v1::event::Kind;
use berth_api::v1::{ReleaseReason, SideCallPurpose, SideCallStarted, Skill, TurnResult};
use serde::Deserialize;
use serde_json::Value;

use super::file_delivery;
pub use super::file_delivery::name_of;
use crate::core::calls::Call;
use crate::core::effect::{self, Completion, Recoverable};
use crate::core::feature::{Priority, Sections};
use crate::core::notice::notice_ahead;
use crate::core::side_calls::{Fit, Question};
use crate::core::slots::slot;
use crate::core::text::one_line;
use crate::core::tools::{
    ArgumentError, Definitions, Enabled, Handler, Prepared, Source, Tool, typed,
};
use crate::core::{Activity, Boundary, Entry, Feature, Ruling, State, Turn};
use crate::core::{Effect, EffectId, EffectResult, Events};

const LOAD: &str = "load_skill";
const TOPIC: &str = "skills";

static TOOLS: LazyLock<Definitions> =
    LazyLock::new(|| Definitions::parse(include_str!("tools.json")));

pub(crate) struct Skills;

#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// Retried, and ends as `ToolEnded`. `folder` is where the skill's files will be, for an agent
    /// that has a sandbox.
    Load { skill: Skill, folder: Option<String> },
    /// Store the side call's reply as a candidate. Retried, under the same id.
    Propose { candidate_id: String, reply: String },
}

#[derive(Clone, Debug, PartialEq)]
pub enum WorkResult {
    Proposed { candidate_id: String },
    NotProposed { error: String },
}

impl Recoverable for Work {
    fn failure(&self, error: String) -> Option<EffectResult> {
        match self {
            Self::Load { .. } => None,
            Self::Propose { .. } => Some(WorkResult::NotProposed { error }.into()),
        }
    }
}

impl Completion for WorkResult {}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Arguments {
    LoadSkill { name: String },
}

/// The ids of the skills that have been loaded.
#[derive(Clone, Debug, Default, PartialEq)]
struct Loaded(BTreeSet<String>);
slot!(Loaded, Lineage);

/// Whether pruning may have removed their instructions since the model was last reminded of them.
#[derive(Clone, Debug, Default, PartialEq)]
struct Pruned(bool);
slot!(Pruned, Turn);

impl Feature for Skills {
    fn apply(&self, state: &mut State, entry: Entry) {
        if let Some(skill_id) = state.record_of(entry.kind, LOAD) {
            state.get_mut::<Loaded>().0.insert(skill_id.into());
            file_delivery::promise_skill(state, skill_id.into());
        }
        match entry.kind {
            Kind::SandboxReleased(released) if released.reason() == ReleaseReason::Abandoned => {
                deliver_again(state)
            }
            Kind::SessionRewound(_) | Kind::SessionForked(_) => deliver_again(state),
            Kind::ResultsPruned(_) if !state.get::<Loaded>().0.is_empty() => {
                *state.get_mut() = Pruned(true)
            }
            Kind::NoticeAdded(notice) if notice.topic == TOPIC => *state.get_mut() = Pruned(false),
            kind => learning::apply(state, kind),
        }
    }

    fn rule(&self, at: Boundary, state: &State, _: &Turn) -> Ruling {
        if at != Boundary::BeforeModelCall || !state.get::<Pruned>().0 {
            return Ruling::Pass;
        }
        reminder(state).map(|text| vec![notice_ahead(TOPIC, text)]).into()
    }

    fn background(&self, priority: Priority, state: &State) -> Option<Events> {
        if priority == Priority::Last { learning::report_failure(state) } else { None }
    }

    fn after_turn(&self, state: &State, result: &TurnResult) -> Events {
        Vec::from_iter(learning::start(state, result))
    }

    fn pending(&self, state: &State, effects: &mut Vec<(EffectId, Effect)>) {
        effects.extend(learning::pending(state));
    }

    fn settle(&self, _: &State, _: EffectId, result: EffectResult) -> Events {
        Vec::from_iter(result.get().cloned().map(learning::finished))
    }

    fn activity(&self, state: &State, activity: &mut Activity) {
        activity.needs_driver |= learning::pending(state).is_some();
    }

    fn system_prompt(&self, state: &State, turn: &Turn, sections: &mut Sections) {
        if turn.catalog(state).get(LOAD).is_some() {
            let mut text = String::from(
                "When a task matches one of these skills, call load_skill for its instructions first.",
            );
            for skill in &state.created.skills {
                text += &format!("\n- {}: {}", name_of(skill), one_line(&skill.description));
            }
            sections.main.push(text);
        }
        // The text that the agent's skill packs add.
        sections.main.push(state.created.knowledge.clone());
    }

    fn reminders(&self, state: &State, sections: &mut Sections) {
        sections.main.extend(reminder(state));
    }

    fn side_question(&self, state: &State, call: &SideCallStarted, fit: Fit) -> Option<Question> {
        (call.purpose() == SideCallPurpose::Skill).then(|| learning::question(state, fit))
    }

    fn tools(&self) -> Vec<Tool> {
        vec![Tool {
            enabled: Enabled::Always,
            read_only: true,
            takes_masked_arguments: true,
            needs_full_result: true,
            // A saved agent that runs as a sub-agent has skills of its own.
            ignores_parent_list: true,
            ..TOOLS.tool(LOAD, Source::handler(Skills))
        }]
    }
}

impl Handler for Skills {
    fn is_available(&self, state: &State, _: &str) -> bool {
        !state.created.skills.is_empty()
    }

    fn check(&self, tool: &Tool, arguments: &Value) -> Result<(), ArgumentError> {
        typed::<Arguments>(tool.name(), arguments).map(drop)
    }

    fn prepare(&self, state: &State, _: &Turn, call: &Call) -> Prepared {
        match (wanted(state, call), call.parse_masked()) {
            (None, Some(Arguments::LoadSkill { name })) => {
                let skills = state.created.skills.iter().map(name_of);
                let names = Vec::from_iter(skills).join(", ");
                Prepared::Refused(format!(
                    "There is no skill {name:?}. Your skills are: [{names}]."
                ))
            }
            _ => Prepared::Ready(Vec::new()),
        }
    }

    fn work(&self, state: &State, turn: &Turn, call: &Call) -> Option<effect::Work> {
        let skill = wanted(state, call)?.clone();
        let has_sandbox = turn.catalog(state).uses_sandbox();
        let folder = has_sandbox.then(|| file_delivery::skill_folder(state, &skill));
        Some(Work::Load { skill, folder }.into())
    }

    fn record(&self, state: &State, call: &Call) -> Option<String> {
        Some(wanted(state, call)?.skill_id.clone())
    }
}

/// The skill that a call names. Masking may have changed a name that looks like a key.
fn wanted<'a>(state: &'a State, call: &Call) -> Option<&'a Skill> {
    let named = |Arguments::LoadSkill { name }| {
        state.created.skills.iter().find(|skill| name_of(skill) == name)
    };
    call.parse_exact().and_then(named).or_else(|| call.parse_masked().and_then(named))
}

/// The workspace may now be one that lacks the loaded skills' files.
fn deliver_again(state: &mut State) {
    for skill_id in state.get::<Loaded>().0.clone() {
        file_delivery::promise_skill(state, skill_id);
    }
}

fn reminder(state: &State) -> Option<String> {
    let Loaded(loaded) = state.get();
    let skills = state.created.skills.iter().filter(|skill| loaded.contains(&skill.skill_id));
    let names = Vec::from_iter(BTreeSet::from_iter(skills.map(name_of))).join(", ");
    (!names.is_empty()).then(|| {
        format!("You had loaded these skills; load one again if you still need it: {names}.")
    })
}
