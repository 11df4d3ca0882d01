//! Skills: listed in the prompt by name and description, and loaded on demand.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{ReleaseReason, Skill};

use crate::State;
use crate::calls::sealed;
use crate::deliveries::{self, Delivery};
use crate::tools::{Builtin, SessionCall};
use crate::turn::Turn;

/// The skills that have been loaded, and whether the sandbox has the files of each.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loaded(BTreeMap<String, Files>);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Files {
    Promised,
    Sending,
    /// Or given up on, until the skill is loaded again.
    Delivered,
}

/// Runs before the turn takes the event in.
pub fn apply(state: &mut State, kind: &Kind) {
    let next: fn(Files) -> Files = match kind {
        Kind::ToolCallFinished(finished) => {
            let result = finished.result.as_ref().filter(|result| !result.is_error);
            let call = result
                .zip(state.turn.as_ref())
                .and_then(|(result, turn)| sealed::exact_session_call(turn, &result.call_id));
            if let Some(SessionCall::LoadSkill { name }) = call {
                state.skills.0.insert(name, Files::Promised);
            }
            return;
        }
        Kind::FilesDelivering(_) => {
            |files| if files == Files::Promised { Files::Sending } else { files }
        }
        Kind::FilesDelivered(_) => {
            |files| if files == Files::Sending { Files::Delivered } else { files }
        }
        Kind::SandboxReleased(released) if released.reason() == ReleaseReason::Abandoned => {
            |_| Files::Promised
        }
        Kind::SessionRewound(_) | Kind::SessionForked(_) => |_| Files::Promised,
        _ => return,
    };
    state.skills.0.values_mut().for_each(|files| *files = next(*files));
}

pub fn named<'a>(state: &'a State, name: &str) -> Result<&'a Skill, String> {
    let skills = &state.created.skills;
    skills.iter().find(|skill| skill.skill_id == name).ok_or_else(|| {
        let names: Vec<&str> = skills.iter().map(|skill| skill.skill_id.as_str()).collect();
        format!("There is no skill {name:?}. Your skills are: [{}].", names.join(", "))
    })
}

pub fn folder(state: &State, skill: &Skill) -> String {
    deliveries::path(state, "skills", &skill.skill_id)
}

pub fn undelivered(state: &State) -> impl Iterator<Item = Delivery> {
    let skills = state.created.skills.iter().filter(|skill| {
        matches!(state.skills.0.get(&skill.skill_id), Some(Files::Promised | Files::Sending))
    });
    skills.map(|skill| Delivery::Skill { skill: skill.clone(), folder: folder(state, skill) })
}

pub fn section(state: &State, turn: &Turn) -> Option<String> {
    turn.catalog.get(Builtin::LoadSkill.name())?;
    let lines = state.created.skills.iter().map(|skill| {
        format!(
            "\n- {}: {}",
            skill.skill_id,
            skill.description.split_whitespace().collect::<Vec<_>>().join(" ")
        )
    });
    Some(format!(
        "When a task matches one of these skills, call load_skill for its instructions first.{}",
        lines.collect::<String>()
    ))
}

pub fn carried(state: &State) -> Vec<String> {
    let names: Vec<&str> = state.skills.0.keys().map(String::as_str).collect();
    let words = || {
        format!(
            "You had loaded these skills; load one again if you still need it: {}.",
            names.join(", ")
        )
    };
    Vec::from_iter((!names.is_empty()).then(words))
}
