//! Operations on skills, packs and the candidate skills that sessions learn, and the check of an
//! agent's references to them.

pub mod candidates;
pub mod packs;
mod versions;

use berth_api::v1::{Agent, SkillReference};

pub use self::versions::{
    delete, delete_version, download, get, is_built_in, list, list_versions, upload,
};
use super::checks::{self, Checked};
use super::error::invalid;
pub use crate::skills::MAX_SKILLS;

const MAX_PACKS: usize = 16;

/// Whether the agent's skills and packs exist is checked later, when a session is created.
pub(super) fn check_agent(agent: &Agent) -> Checked {
    check_references("agent.skills", &agent.skills)?;
    checks::each("agent.pack_ids", &agent.pack_ids, MAX_PACKS, |field, id| {
        check_listed_once(field, id, agent.pack_ids.iter())
    })
}

fn check_references(field: &str, skills: &[SkillReference]) -> Checked {
    checks::each(field, skills, MAX_SKILLS, |field, skill| {
        checks::not_negative(&format!("{field}.version"), skill.version)?;
        let all = skills.iter().map(|other| &other.skill_id);
        check_listed_once(&format!("{field}.skill_id"), &skill.skill_id, all)
    })
}

/// Checks that `id` is a valid id, and occurs only once in `all`.
fn check_listed_once<'a>(field: &str, id: &str, all: impl Iterator<Item = &'a String>) -> Checked {
    checks::id(field, id)?;
    if all.filter(|other| *other == id).count() > 1 {
        return Err(invalid(field, format!("{id:?} is listed twice")));
    }
    Ok(())
}
