//! What a session's sandbox is given of its secrets.

use berth_api::sandbox::v1::CreateSandboxRequest;
use berth_api::v1::SandboxPlaced;
use berth_machine::SandboxFault;

use super::repository;
use crate::runtime::Job;

/// Adds the session's variables and repository to the sandbox that is about to be created.
pub async fn provision(
    job: &Job,
    placed: &SandboxPlaced,
    request: &mut CreateSandboxRequest,
) -> Result<(), SandboxFault> {
    let token = job.repository.as_ref().map(|repository| &repository.token_secret);
    let mut given = Vec::new();
    for (name, (sealed, value)) in &job.secrets().by_name {
        if sealed.label.variable && Some(name) != token {
            request.variables.insert(name.clone(), value.clone());
            given.push(sealed.clone());
        }
    }
    if !given.is_empty() {
        let noted = job.runtime.store.give_secrets(&job.session.id, given).await;
        noted.map_err(|error| SandboxFault::Broken(error.to_string()))?;
    }
    // A checkpoint already holds the repository, with the work done on it.
    if let Some(repository) = job.repository.as_ref().filter(|_| request.snapshot_id.is_empty()) {
        request.snapshot_id = repository::fetch(job, placed, repository, request.resources).await?;
    }
    Ok(())
}
