//! Checks a request for a session without creating it.

use berth_api::v1::{CreateSessionRequest, SessionCreated};

use super::config::SessionConfig;
use super::messages::initial::InitialMessages;
use crate::service::{Caller, Error, Result, Role, Service};

/// Returns the event that the session would start with.
pub async fn dry_run(
    service: &Service,
    caller: &Caller,
    mut request: CreateSessionRequest,
) -> Result<SessionCreated> {
    let tenant = caller.authorize(Role::Run)?;
    let messages = std::mem::take(&mut request.initial_messages);
    let config = SessionConfig::parse(caller, tenant, request)?;
    let messages = InitialMessages::check(service, &config.name, messages)?;
    let created = config.first_event(service, config.agent(service).await?).await?;
    match messages.admit(service, &config.tenant, &created).await {
        Ok(_) | Err(Error::ReplicaFull(_)) => Ok(created),
        Err(error) => Err(error),
    }
}
