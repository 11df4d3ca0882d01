//! A session's secrets.

use berth_api::sandbox::v1::CreateSandboxRequest;
use berth_api::v1::{CreateSessionRequest, SandboxPlaced};
use berth_machine::SandboxFault;
use tonic::Status;

use crate::ids::Tenant;
use crate::runtime::{Job, Runtime};

impl Job {
    pub async fn secret(&self, name: &str) -> Result<String, String> {
        Err(format!("the session's vaults hold no secret {name:?}"))
    }
}

/// Adds the session's variables and repository to the sandbox that is about to be created.
pub async fn provision(
    _: &Job,
    _: &SandboxPlaced,
    _: &mut CreateSandboxRequest,
) -> Result<(), SandboxFault> {
    Ok(())
}

pub async fn check_session(
    _: &Runtime,
    _: &Tenant,
    request: &CreateSessionRequest,
) -> Result<(), Status> {
    let uses_secrets = !request.vault_ids.is_empty() || request.repository.is_some();
    if uses_secrets { Err(Status::unimplemented("vaults and repositories")) } else { Ok(()) }
}
