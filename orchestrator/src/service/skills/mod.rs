//! Skills, packs and learned candidates.

mod candidates;
mod packs;
mod versions;

use berth_api::v1::skill_service_server::{SkillService, SkillServiceServer};
use berth_api::v1::*;
use berth_shared::MAX_MESSAGE_BYTES;
use berth_shared::id::ClientId;
use berth_shared::server::Server;
use berth_shared::status::invalid;

use super::routes::service;
use super::{Api, Result, checks};

const MAX_PACKS: usize = 16;

service!(SkillService {
    fn upload_skill(UploadSkillRequest) -> UploadSkillResponse = versions::upload;
    fn get_skill(GetSkillRequest) -> GetSkillResponse = versions::get;
    fn list_skills(ListSkillsRequest) -> ListSkillsResponse = versions::list;
    fn delete_skill(DeleteSkillRequest) -> DeleteSkillResponse = versions::delete;
    fn save_pack(SavePackRequest) -> SavePackResponse = packs::save;
    fn get_pack(GetPackRequest) -> GetPackResponse = packs::get;
    fn list_packs(ListPacksRequest) -> ListPacksResponse = packs::list;
    fn delete_pack(DeletePackRequest) -> DeletePackResponse = packs::delete;
    fn list_skill_candidates(ListSkillCandidatesRequest) -> ListSkillCandidatesResponse = candidates::list;
    fn get_skill_candidate(GetSkillCandidateRequest) -> GetSkillCandidateResponse = candidates::get;
    fn promote_skill_candidate(PromoteSkillCandidateRequest) -> PromoteSkillCandidateResponse = candidates::promote;
    fn reject_skill_candidate(RejectSkillCandidateRequest) -> RejectSkillCandidateResponse = candidates::reject;
});

pub fn add_to(api: Api, server: Server) -> Server {
    server.add(SkillServiceServer::new(api).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

/// Whether its skills and packs exist is asked when a session is created.
pub fn check_agent(agent: &Agent) -> Result<()> {
    references("agent.skills", &agent.skills)?;
    checks::each("agent.pack_ids", &agent.pack_ids, MAX_PACKS, |field, id| {
        ClientId::parse(field, id)?;
        once(field, id, agent.pack_ids.iter())
    })
}

fn references(field: &str, skills: &[SkillReference]) -> Result<()> {
    checks::each(field, skills, crate::skills::MAX_SKILLS, |field, skill| {
        checks::within(&format!("{field}.version"), Some(skill.version), 0..=i32::MAX)?;
        let field = format!("{field}.skill_id");
        ClientId::parse(&field, &skill.skill_id)?;
        once(&field, &skill.skill_id, skills.iter().map(|other| &other.skill_id))
    })
}

fn once<'a>(field: &str, id: &str, all: impl Iterator<Item = &'a String>) -> Result<()> {
    match all.filter(|other| *other == id).count() {
        1 => Ok(()),
        _ => Err(invalid(field, format!("{id:?} is listed twice"))),
    }
}

/// Checks an id and a version, and words them for a refusal.
fn versioned(field: &str, id: &str, version: i32) -> Result<String> {
    ClientId::parse(field, id)?;
    checks::within("version", Some(version), 0..=i32::MAX)?;
    Ok(if version == 0 { id.into() } else { format!("{id} (version {version})") })
}
