//! Skills that sessions have proposed, and that wait for a person to promote or reject them.
//!
//! A candidate is reviewed once. Repeating the same review succeeds and changes nothing.

use berth_api::v1::{Skill, SkillCandidate, SkillCandidateState};
use berth_machine::Time;
use prost::Message;
use sqlx::{Any, AnyConnection, Executor};

use super::skills::{NewSkill, find, has_same_files, save};
use super::{Database, Result, decode, sessions, tenants};
use crate::ids::{SessionKey, Tenant};

/// Why a candidate was not promoted or rejected.
#[derive(Debug)]
pub enum ReviewError {
    NotFound,
    AlreadyPromoted(Skill),
    AlreadyRejected,
    NameTaken(String),
}

#[derive(Clone)]
pub struct SkillCandidates {
    pub(super) db: Database,
}

impl SkillCandidates {
    /// Does nothing if the candidate exists.
    pub async fn add(&self, session: &SessionKey, candidate: SkillCandidate) -> Result<()> {
        let session = session.clone();
        self.db.write(move |tx| Box::pin(async move {
            sessions::lock(tx, &session.id).await?;
            sqlx::query("INSERT INTO skill_candidates (tenant, id, session_id, state, place, body) VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING")
                .bind(&*session.tenant).bind(&candidate.candidate_id).bind(&*session.id)
                .bind(i64::from(candidate.state)).bind(place(&candidate)).bind(candidate.encode_to_vec())
                .execute(tx).await?;
            Ok(())
        })).await
    }

    pub async fn get(&self, tenant: &Tenant, id: &str) -> Result<Option<SkillCandidate>> {
        candidate(self.db.reader(), tenant, id).await
    }

    /// Lists the candidates after a ([`place`], id) pair, in that order.
    pub async fn list(
        &self,
        tenant: &Tenant,
        state: SkillCandidateState,
        (place, id): (i64, &str),
        limit: usize,
    ) -> Result<Vec<SkillCandidate>> {
        let bodies: Vec<Vec<u8>> = sqlx::query_scalar(
            "SELECT body FROM skill_candidates WHERE tenant = $1 AND state = $2 AND (place, id) > ($3, $4) ORDER BY place, id LIMIT $5",
        )
        .bind(&**tenant).bind(state as i64).bind(place).bind(id).bind(limit as i64).fetch_all(self.db.reader()).await?;
        bodies.into_iter().map(decode).collect()
    }

    /// Promotes the candidate and saves `new` as its skill. A repeat returns the same skill.
    pub async fn promote(
        &self,
        tenant: &Tenant,
        id: &str,
        new: NewSkill,
        may_replace: bool,
        now: Time,
    ) -> Result<std::result::Result<Skill, ReviewError>> {
        let tenant = tenant.clone();
        let id = id.to_owned();
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    tenants::lock(tx, &tenant).await?;
                    let mut candidate = match pending(tx, &tenant, &id).await? {
                        Ok(candidate) => candidate,
                        Err(ReviewError::AlreadyPromoted(skill)) => {
                            let is_repeat = has_same_files(tx, &tenant, &skill, &new).await?;
                            return Ok(if is_repeat {
                                Ok(skill)
                            } else {
                                Err(ReviewError::AlreadyPromoted(skill))
                            });
                        }
                        Err(reason) => return Ok(Err(reason)),
                    };
                    if !may_replace && find(&mut *tx, &tenant, &new.name, 0).await?.is_some() {
                        return Ok(Err(ReviewError::NameTaken(new.name)));
                    }
                    let skill = save(tx, &tenant, &new, now).await?;
                    candidate.skill = Some(skill.clone());
                    record_review(tx, &tenant, candidate, SkillCandidateState::Promoted).await?;
                    Ok(Ok(skill))
                })
            })
            .await
    }

    pub async fn reject(
        &self,
        tenant: &Tenant,
        id: &str,
    ) -> Result<std::result::Result<(), ReviewError>> {
        let tenant = tenant.clone();
        let id = id.to_owned();
        self.db
            .write(move |tx| {
                Box::pin(async move {
                    tenants::lock(tx, &tenant).await?;
                    match pending(tx, &tenant, &id).await? {
                        Ok(candidate) => {
                            record_review(tx, &tenant, candidate, SkillCandidateState::Rejected)
                                .await
                                .map(Ok)
                        }
                        Err(ReviewError::AlreadyRejected) => Ok(Ok(())),
                        Err(reason) => Ok(Err(reason)),
                    }
                })
            })
            .await
    }
}

/// A candidate's sort key in a list: 0 for the highest score.
pub fn place(candidate: &SkillCandidate) -> i64 {
    ((1.0 - candidate.score) * 1e6).round() as i64
}

async fn candidate(
    db: impl Executor<'_, Database = Any>,
    tenant: &Tenant,
    id: &str,
) -> Result<Option<SkillCandidate>> {
    let body =
        sqlx::query_scalar("SELECT body FROM skill_candidates WHERE tenant = $1 AND id = $2");
    body.bind(&**tenant).bind(id).fetch_optional(db).await?.map(decode).transpose()
}

async fn pending(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    id: &str,
) -> Result<std::result::Result<SkillCandidate, ReviewError>> {
    Ok(match candidate(tx, tenant, id).await? {
        None => Err(ReviewError::NotFound),
        Some(SkillCandidate { skill: Some(skill), .. }) => Err(ReviewError::AlreadyPromoted(skill)),
        Some(found) if found.state() == SkillCandidateState::Rejected => {
            Err(ReviewError::AlreadyRejected)
        }
        Some(found) => Ok(found),
    })
}

async fn record_review(
    tx: &mut AnyConnection,
    tenant: &Tenant,
    mut candidate: SkillCandidate,
    state: SkillCandidateState,
) -> Result<()> {
    candidate.set_state(state);
    sqlx::query("UPDATE skill_candidates SET state = $3, body = $4 WHERE tenant = $1 AND id = $2")
        .bind(&**tenant)
        .bind(&candidate.candidate_id)
        .bind(state as i64)
        .bind(candidate.encode_to_vec())
        .execute(tx)
        .await?;
    Ok(())
}
