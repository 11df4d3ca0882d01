//! Reviewing the candidate skills that sessions have learned. A candidate is promoted to a skill or
//! rejected, and only once.

use std::str::FromStr;

use berth_api::v1::*;

use crate::ids::Tenant;
use crate::service::error::invalid;
use crate::service::page::Page;
use crate::service::{Caller, Error, Resource, Result, Role, Service, checks};
use crate::skills::Bundle;
use crate::store::candidates::{ReviewError, place};
use crate::{clock, skills};

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListSkillCandidatesRequest,
) -> Result<ListSkillCandidatesResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let mut page = Page::<Cursor>::parse(request.page_size, &request.page_token)?;
    let state = match checks::known("state", request.state)? {
        SkillCandidateState::Unspecified => SkillCandidateState::Pending,
        state => state,
    };
    let after = page.after.take().unwrap_or_default();
    let found = service
        .store
        .skill_candidates()
        .list(&tenant, state, (after.place, &after.id), page.fetch_count())
        .await?;
    let with_cursor =
        |found: SkillCandidate| (format!("{} {}", place(&found), found.candidate_id), found);
    let (candidates, next_page_token) = page.fill(found.into_iter().map(with_cursor));
    Ok(ListSkillCandidatesResponse { candidates, next_page_token })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetSkillCandidateRequest,
) -> Result<GetSkillCandidateResponse> {
    let tenant = caller.authorize(Role::Read)?;
    Ok(GetSkillCandidateResponse {
        candidate: Some(find(service, &tenant, &request.candidate_id).await?),
    })
}

pub async fn promote(
    service: &Service,
    caller: Caller,
    request: PromoteSkillCandidateRequest,
) -> Result<PromoteSkillCandidateResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    checks::optional_id("skill_id", &request.skill_id)?;
    let candidate = find(service, &tenant, &request.candidate_id).await?;
    let edited_or =
        |edited: String, proposed| if edited.trim().is_empty() { proposed } else { edited };
    let name = edited_or(request.skill_id, candidate.skill_id);
    let description = edited_or(request.description, candidate.description);
    let instructions = edited_or(request.instructions, candidate.instructions);
    // Check without the instructions first, so that an error names the field at fault.
    Bundle::from_parts(&name, &description, "")
        .map_err(|problem| invalid("description", problem))?;
    let bundle = Bundle::from_parts(&name, &description, &instructions)
        .map_err(|problem| invalid("instructions", problem))?;
    let id = &request.candidate_id;
    if !request.replace && skills::built_in(&name).is_some() {
        return Err(Error::SkillExists(name));
    }
    let promoted = service.store.skill_candidates().promote(
        &tenant,
        id,
        bundle.into(),
        request.replace,
        clock::now(),
    );
    Ok(PromoteSkillCandidateResponse {
        skill: Some(promoted.await?.map_err(|why| review_error(id, why))?),
    })
}

pub async fn reject(
    service: &Service,
    caller: Caller,
    request: RejectSkillCandidateRequest,
) -> Result<RejectSkillCandidateResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let id = checks::id("candidate_id", &request.candidate_id)?;
    service
        .store
        .skill_candidates()
        .reject(&tenant, &id)
        .await?
        .map_err(|why| review_error(&id, why))?;
    Ok(RejectSkillCandidateResponse {})
}

async fn find(service: &Service, tenant: &Tenant, id: &str) -> Result<SkillCandidate> {
    let id = checks::id("candidate_id", id)?;
    let found = service.store.skill_candidates().get(tenant, &id).await?;
    found.ok_or_else(|| review_error(&id, ReviewError::NotFound))
}

fn review_error(id: &str, why: ReviewError) -> Error {
    match why {
        ReviewError::NotFound => Error::not_found(Resource::Candidate, "candidate_id", id),
        ReviewError::NameTaken(name) => Error::SkillExists(name),
        ReviewError::AlreadyPromoted(skill) => Error::CandidatePromoted(skill.skill_id),
        ReviewError::AlreadyRejected => Error::CandidateRejected,
    }
}

/// A position in the list of candidates, written as `PLACE ID`.
#[derive(Default)]
struct Cursor {
    place: i64,
    id: String,
}

impl FromStr for Cursor {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (place, id) = text.split_once(' ').ok_or(())?;
        Ok(Self { place: place.parse().map_err(drop)?, id: id.into() })
    }
}
