//! Skills: reading them, pinning them to a session, and the work that a session does with them.

mod archive;
mod bundle;
pub mod library;
mod manifest;
mod pinning;
mod proposal;
pub mod requirements;

use berth_api::v1::Skill;
use berth_machine::{CallEnd, Outcome, ToolOutput};
use bytes::Bytes;

pub use self::bundle::{Bundle, Contents};
pub use self::pinning::{MAX_SKILLS, pin};
pub use self::proposal::propose;
use crate::runtime::{DATABASE_PAUSE, Job};
use crate::store;

const MAX_FILES_NAMED: usize = 40;

/// The `load_skill` tool. `folder` is where the skill's files will be in the sandbox.
pub async fn load(job: Job, skill: Skill, folder: Option<String>) -> Outcome {
    let (store, tenant) = (&job.runtime.store, &job.session.tenant);
    let contents = patiently(&job, || library::contents(store, tenant, &skill)).await;
    let output = match contents.and_then(|found| found.ok_or_else(|| deleted(&skill))) {
        Ok(contents) => ToolOutput::ok(loaded(contents, folder)),
        Err(problem) => ToolOutput::error(problem),
    };
    Outcome::ToolEnded { end: CallEnd::Ran(output), fault: None }
}

/// The skill's files, with paths relative to its folder.
pub async fn tar(job: &Job, skill: &Skill) -> Result<Bytes, String> {
    let (store, tenant) = (&job.runtime.store, &job.session.tenant);
    patiently(job, || library::tar(store, tenant, skill)).await?.ok_or_else(|| deleted(skill))
}

/// The folder comes first, so that it is seen even if long instructions are cut.
fn loaded(Contents { instructions, files }: Contents, folder: Option<String>) -> String {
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

fn deleted(skill: &Skill) -> String {
    format!("the skill {} has been deleted since this session was created", skill.skill_id)
}

/// Waits out a database that is away, as the outcome's commit would have to.
async fn patiently<T, F>(job: &Job, attempt: impl Fn() -> F) -> Result<T, String>
where
    F: Future<Output = store::Result<T>>,
{
    loop {
        match attempt().await {
            Err(store::Error::Database(_)) if !job.cancel.is_cancelled() => {}
            settled => return settled.map_err(|error| error.to_string()),
        }
        tokio::time::sleep(DATABASE_PAUSE).await;
    }
}
