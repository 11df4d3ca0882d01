//! Skills.

use berth_api::v1::{SessionCreated, Skill};
use berth_machine::{CallEnd, Outcome};

use crate::ids::Tenant;
use crate::runtime::Job;
use crate::store::Store;

pub async fn pin(_: &Store, _: &Tenant, _: &mut SessionCreated) -> Result<(), tonic::Status> {
    Ok(())
}

pub async fn load(_: Job, _: Skill, _: Option<String>) -> Outcome {
    Outcome::ToolEnded { end: CallEnd::Unknown, fault: None }
}

pub async fn tar(_: &Job, _: &Skill) -> Result<bytes::Bytes, String> {
    Err("skills are not available".into())
}

pub async fn propose(_: Job, _: String, _: String) -> Outcome {
    Outcome::SkillProposed(Err("skills are not available".into()))
}
