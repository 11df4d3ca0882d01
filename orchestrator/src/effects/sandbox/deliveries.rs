//! Copies files into a sandbox: skills, and the full text of truncated tool results. One file's
//! failure does not stop the others.

use berth_api::sandbox::v1::UploadRequest;
use berth_api::v1::Skill;
use berth_api::v1::event::Kind;
use berth_machine::features::file_delivery::{Delivery, WorkResult};
use berth_machine::{EffectResult, Location};
use bytes::Bytes;
use tokio::sync::Semaphore;

use super::SandboxClient;
use crate::effects::{Job, retry};
use crate::fleet::CallError;
use crate::skills::{Library, SkillDeleted};
use crate::store::{self, Log};

/// Bounds memory: each file is held whole while it is sent, and a skill can be 32 MiB.
static UPLOADS: Semaphore = Semaphore::const_new(16);

pub struct Deliveries {
    sandboxes: SandboxClient,
    log: Log,
    library: Library,
}

#[derive(Debug, thiserror::Error)]
enum DeliveryError {
    #[error("event {0} is not a result")]
    NotAResult(i64),
    #[error(transparent)]
    SkillDeleted(#[from] SkillDeleted),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Upload(#[from] CallError),
}

impl Deliveries {
    pub fn new(sandboxes: &SandboxClient, log: &Log, library: &Library) -> Self {
        Self { sandboxes: sandboxes.clone(), log: log.clone(), library: library.clone() }
    }

    /// The result carries the last error, if there was one.
    pub async fn deliver(
        &self,
        job: &Job,
        sandbox: Location,
        files: Vec<Delivery>,
    ) -> EffectResult {
        let mut last_error = None;
        for file in files {
            if let Err(error) = self.upload(job, &sandbox, file).await {
                last_error = Some(error.to_string());
            }
        }
        WorkResult { error: last_error }.into()
    }

    async fn upload(
        &self,
        job: &Job,
        sandbox: &Location,
        file: Delivery,
    ) -> Result<(), DeliveryError> {
        let _permit = UPLOADS.acquire().await;
        let (path, archive, data) = match file {
            Delivery::Result { sequence, path } => {
                (path, false, self.full_result(job, sequence).await?)
            }
            Delivery::Skill { skill, folder } => (folder, true, self.skill_tar(job, skill).await?),
        };
        let sandbox_id = sandbox.sandbox_id.clone();
        let header = UploadRequest { sandbox_id, path, archive, ..Default::default() };
        Ok(self.sandboxes.upload(job, &sandbox.node, header, &data).await?)
    }

    async fn full_result(&self, job: &Job, sequence: i64) -> Result<Bytes, DeliveryError> {
        let event = self.log.events(&job.session.id, sequence - 1, 1).await?.pop();
        match event.and_then(|event| event.kind) {
            Some(Kind::ToolCallFinished(finished)) => Ok(finished.whole_text.into()),
            _ => Err(DeliveryError::NotAResult(sequence)),
        }
    }

    async fn skill_tar(&self, job: &Job, skill: Skill) -> Result<Bytes, DeliveryError> {
        let read = || self.library.tar(&job.session.tenant, &skill);
        let tar = retry::until_cancelled(&job.cancel, read).await?;
        Ok(tar.ok_or(SkillDeleted(skill.skill_id))?)
    }
}
