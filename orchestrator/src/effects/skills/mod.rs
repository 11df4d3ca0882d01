//! Loads a skill for the model, and saves the skills that a model proposes. Both are safe to run
//! again after a crash.

mod proposal;

use berth_api::v1::{Skill, SkillCandidate, SkillCandidateState};
use berth_machine::features::skills::{Work, WorkResult};
use berth_machine::{CallEnd, EffectResult, ToolOutput};

use super::{Job, retry};
use crate::clock;
use crate::skills::{Contents, Library, SkillDeleted};
use crate::store::SkillCandidates;

const MAX_FILES_NAMED: usize = 40;

pub struct Skills {
    library: Library,
    candidates: SkillCandidates,
}

impl Skills {
    pub fn new(library: &Library, candidates: &SkillCandidates) -> Self {
        Self { library: library.clone(), candidates: candidates.clone() }
    }

    pub async fn perform(&self, job: &Job, work: Work) -> EffectResult {
        match work {
            Work::Load { skill, folder } => self.load(job, skill, folder).await,
            Work::Propose { candidate_id, reply } => {
                self.propose(job, candidate_id, reply).await.into()
            }
        }
    }

    /// The `load_skill` tool. `folder` is where the skill's files will be in the sandbox.
    async fn load(&self, job: &Job, skill: Skill, folder: Option<String>) -> EffectResult {
        let read = || self.library.contents(&job.session.tenant, &skill);
        let output = match retry::until_cancelled(&job.cancel, read).await {
            Ok(Some(contents)) => ToolOutput::ok(describe(contents, folder)),
            Ok(None) => ToolOutput::error(SkillDeleted(skill.skill_id).to_string()),
            Err(error) => ToolOutput::error(error.to_string()),
        };
        EffectResult::ToolEnded { end: CallEnd::Ran(output), fault: None }
    }

    /// Saves the skill in a model's `reply` as a candidate for a person to review.
    async fn propose(&self, job: &Job, candidate_id: String, reply: String) -> WorkResult {
        let proposed = match proposal::parse(&reply) {
            Ok(proposed) => proposed,
            Err(error) => {
                let error = format!("the model's reply is not a skill: {error}");
                return WorkResult::NotProposed { error };
            }
        };
        let candidate = SkillCandidate {
            candidate_id,
            session_id: job.session.name.to_string(),
            state: SkillCandidateState::Pending.into(),
            create_time: Some(clock::now().into()),
            ..proposed
        };
        let add = || self.candidates.add(&job.session, candidate.clone());
        match retry::until_cancelled(&job.cancel, add).await {
            Ok(()) => WorkResult::Proposed { candidate_id: candidate.candidate_id },
            Err(error) => WorkResult::NotProposed { error: error.to_string() },
        }
    }
}

/// The folder comes first, so that the model sees it even if long instructions are truncated.
fn describe(Contents { instructions, files }: Contents, folder: Option<String>) -> String {
    let mut named = Vec::from_iter(files.iter().take(MAX_FILES_NAMED).cloned());
    if files.len() > named.len() {
        named.push(format!("and {} more", files.len() - named.len()));
    }
    let place = match folder {
        Some(folder) => {
            format!("The skill's paths are relative to {folder}, which has: {}.", named.join(", "))
        }
        None if files.len() > 1 => {
            "You have no sandbox, so the skill's other files are out of reach.".into()
        }
        None => return instructions,
    };
    format!("{place}\n\n{instructions}")
}
