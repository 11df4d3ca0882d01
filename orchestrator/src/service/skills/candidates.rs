//! Reviewing what sessions have learned.

use berth_api::v1::*;
use berth_shared::id::ClientId;
use berth_shared::page;
use berth_shared::status::{invalid, with_reason};
use tonic::{Code, Status};

use crate::clock;
use crate::service::access::Caller;
use crate::service::{Api, Result, checks, errors, paginate};
use crate::skills::{Bundle, library};
use crate::store::candidates::{Unreviewed, place};

pub async fn list(
    api: &Api,
    caller: Caller,
    request: ListSkillCandidatesRequest,
) -> Result<ListSkillCandidatesResponse> {
    let size = page::size(request.page_size)?;
    let state = match checks::known("state", request.state)? {
        SkillCandidateState::Unspecified => SkillCandidateState::Pending,
        state => state,
    };
    let after = page::cursor::<Cursor>(&request.page_token)?.unwrap_or_default();
    let found = api
        .store()
        .list_candidates(&caller.tenant, state, (after.place, &after.id), size + 1)
        .await?;
    let with_cursor =
        |found: SkillCandidate| (format!("{} {}", place(&found), found.candidate_id), found);
    let (candidates, next_page_token) = paginate(found.into_iter().map(with_cursor), size);
    Ok(ListSkillCandidatesResponse { candidates, next_page_token })
}

pub async fn get(
    api: &Api,
    caller: Caller,
    request: GetSkillCandidateRequest,
) -> Result<GetSkillCandidateResponse> {
    Ok(GetSkillCandidateResponse {
        candidate: Some(find(api, &caller, &request.candidate_id).await?),
    })
}

pub async fn promote(
    api: &Api,
    caller: Caller,
    request: PromoteSkillCandidateRequest,
) -> Result<PromoteSkillCandidateResponse> {
    ClientId::optional("skill_id", &request.skill_id)?;
    let candidate = find(api, &caller, &request.candidate_id).await?;
    let or = |edited: String, proposed| if edited.trim().is_empty() { proposed } else { edited };
    let name = or(request.skill_id, candidate.skill_id);
    let description = or(request.description, candidate.description);
    let instructions = or(request.instructions, candidate.instructions);
    // The first try has none of the instructions, so that a refusal names the field at fault.
    Bundle::from_parts(&name, &description, "")
        .map_err(|problem| invalid("description", problem))?;
    let bundle = Bundle::from_parts(&name, &description, &instructions)
        .map_err(|problem| invalid("instructions", problem))?;
    let id = &request.candidate_id;
    if !request.replace && library::built_in(&name).is_some() {
        return Err(refusal(id, Unreviewed::NameTaken(name)));
    }
    let promoted =
        api.store().promote_candidate(&caller.tenant, id, bundle, request.replace, clock::now());
    Ok(PromoteSkillCandidateResponse {
        skill: Some(promoted.await?.map_err(|why| refusal(id, why))?),
    })
}

pub async fn reject(
    api: &Api,
    caller: Caller,
    request: RejectSkillCandidateRequest,
) -> Result<RejectSkillCandidateResponse> {
    let id = ClientId::parse("candidate_id", &request.candidate_id)?;
    api.store().reject_candidate(&caller.tenant, &id).await?.map_err(|why| refusal(&id, why))?;
    Ok(RejectSkillCandidateResponse {})
}

async fn find(api: &Api, caller: &Caller, id: &str) -> Result<SkillCandidate> {
    ClientId::parse("candidate_id", id)?;
    let found = api.store().candidate(&caller.tenant, id).await?;
    found.ok_or_else(|| refusal(id, Unreviewed::NoCandidate))
}

fn refusal(id: &str, why: Unreviewed) -> Status {
    let verdict = match why {
        Unreviewed::NoCandidate => return errors::not_found("candidate", "candidate_id", id),
        Unreviewed::NameTaken(name) => {
            let message = format!(
                "skill_id: there is already a skill {name:?}; give another name, or set replace"
            );
            return with_reason(Code::AlreadyExists, "SKILL_EXISTS", message);
        }
        Unreviewed::Promoted(skill) => format!("promoted to the skill {:?}", skill.skill_id),
        Unreviewed::Rejected => "rejected".into(),
    };
    with_reason(
        Code::FailedPrecondition,
        "CANDIDATE_REVIEWED",
        format!("candidate_id: it was already {verdict}"),
    )
}

#[derive(Default)]
struct Cursor {
    place: i64,
    id: String,
}

impl std::str::FromStr for Cursor {
    type Err = ();

    fn from_str(text: &str) -> std::result::Result<Self, ()> {
        let (place, id) = text.split_once(' ').ok_or(())?;
        Ok(Self { place: place.parse().map_err(drop)?, id: id.into() })
    }
}
