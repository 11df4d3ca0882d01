//! What a session's sandbox is given of its secrets.
//!
//! The sandbox service stores none, so every create and wake carries the current values. Each value
//! is noted before it is sent, and so stays masked after the vault has changed.

use std::collections::BTreeMap;

use berth_api::sandbox::v1::{CreateSandboxRequest, Variables, WakeSandboxRequest};
use berth_api::v1::{Repository, SandboxPlaced};
use berth_machine::SandboxFault;

use super::{Error, Secrets, created, repository};
use crate::ids::{SessionId, SessionKey};
use crate::runtime::{DATABASE_PAUSE, Job, Runtime};
use crate::store;

/// Adds the session's secrets and repository to the sandbox that is about to be created.
pub async fn provision(
    job: &Job,
    placed: &SandboxPlaced,
    request: &mut CreateSandboxRequest,
) -> Result<(), SandboxFault> {
    let given = give(&job.runtime, &job.session.id, job.secrets(), job.repository.as_ref()).await;
    request.secrets = given.map_err(|error| SandboxFault::Broken(error.to_string()))?;
    // A checkpoint already holds the repository, with the work done on it.
    if let Some(repository) = job.repository.as_ref().filter(|_| request.snapshot_id.is_empty()) {
        request.snapshot_id = repository::fetch(job, placed, repository, request.resources).await?;
    }
    Ok(())
}

impl Runtime {
    /// Wakes the session's sandbox with the secrets as they are now. It has none without vaults.
    pub async fn wake_request(
        &self,
        session: &SessionKey,
        sandbox_id: &str,
    ) -> Result<WakeSandboxRequest, Error> {
        let mut request =
            WakeSandboxRequest { sandbox_id: sandbox_id.into(), ..Default::default() };
        let created = created(self, &session.id).await?;
        if created.vault_ids.is_empty() {
            return Ok(request);
        }
        let secrets = Secrets::load(self, &session.tenant, &created.vault_ids, None).await?;
        let values = give(self, &session.id, &secrets, created.repository.as_ref()).await?;
        request.secrets = Some(Variables { values });
        // This takes out the secrets that 0.1.0 stored among them.
        let values = created.environment.unwrap_or_default().variables;
        request.variables = Some(Variables { values });
        Ok(request)
    }
}

impl Job {
    /// Waits out a database that is away, as the outcome's commit would have to.
    pub async fn wake_request(&self, sandbox_id: &str) -> Result<WakeSandboxRequest, SandboxFault> {
        loop {
            match self.runtime.wake_request(&self.session, sandbox_id).await {
                Err(Error::Store(store::Error::Database(_))) => {
                    tokio::time::sleep(DATABASE_PAUSE).await;
                }
                request => return request.map_err(|error| SandboxFault::Broken(error.to_string())),
            }
        }
    }
}

/// The secrets that are variables, once they have been noted as given.
async fn give(
    runtime: &Runtime,
    session: &SessionId,
    secrets: &Secrets,
    repository: Option<&Repository>,
) -> store::Result<BTreeMap<String, String>> {
    let token = repository.map(|repository| &repository.token_secret);
    let (mut values, mut given) = (BTreeMap::new(), Vec::new());
    for (name, (sealed, value)) in &secrets.by_name {
        if sealed.label.variable && Some(name) != token {
            values.insert(name.clone(), value.clone());
            given.push(sealed.clone());
        }
    }
    if !given.is_empty() {
        // Each of a client's commands comes this way, and seldom needs the write.
        let noted = runtime.store.given_secrets(session).await?;
        given.retain(|sealed| noted.iter().all(|noted| noted.label != sealed.label));
    }
    if !given.is_empty() {
        runtime.store.give_secrets(session, given).await?;
    }
    Ok(values)
}
