//! Operations on agents, and the checks that an agent passes before it is saved.

use berth_api::v1::*;
use berth_provider::Providers;

use super::{Versioned, controls, toolsets};
use crate::service::checks::{self, Checked, VersionedId};
use crate::service::error::invalid;
use crate::service::page::Page;
use crate::service::{Caller, Error, Resource, Result, Role, Service, memories, skills};
use crate::store;

const MAX_FALLBACK_MODELS: usize = 8;
const MAX_LANGUAGE_BYTES: usize = 64;

pub async fn create(
    service: &Service,
    caller: Caller,
    request: CreateAgentRequest,
) -> Result<CreateAgentResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let agent = super::create(service, &tenant, request.agent).await?;
    Ok(CreateAgentResponse { agent: Some(agent) })
}

pub async fn get(
    service: &Service,
    caller: Caller,
    request: GetAgentRequest,
) -> Result<GetAgentResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let wanted = VersionedId::parse("agent_id", &request.agent_id, request.version)?;
    Ok(GetAgentResponse { agent: Some(super::find(service, &tenant, wanted).await?) })
}

pub async fn list(
    service: &Service,
    caller: Caller,
    request: ListAgentsRequest,
) -> Result<ListAgentsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let page = Page::parse(request.page_size, &request.page_token)?;
    let (agents, next_page_token) = super::list(service, &tenant, page).await?;
    Ok(ListAgentsResponse { agents, next_page_token })
}

pub async fn update(
    service: &Service,
    caller: Caller,
    request: UpdateAgentRequest,
) -> Result<UpdateAgentResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let agent = super::update(service, &tenant, request.agent, request.allow_missing).await?;
    Ok(UpdateAgentResponse { agent: Some(agent) })
}

pub async fn delete(
    service: &Service,
    caller: Caller,
    request: DeleteAgentRequest,
) -> Result<DeleteAgentResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    super::delete::<Agent>(service, &tenant, &request.agent_id).await?;
    Ok(DeleteAgentResponse {})
}

impl Versioned for Agent {
    const RESOURCE: Resource = Resource::Agent;
    const ID_FIELD: &str = "agent_id";

    fn built_in() -> Self {
        store::default_agent()
    }

    fn check(&self, service: &Service) -> Checked {
        checks::model(&service.providers, "agent.model", self.model.as_ref())?;
        checks::line("agent.language", &self.language, MAX_LANGUAGE_BYTES)?;
        check_fallbacks(&service.providers, self)?;
        check_compaction(&service.providers, self)?;
        memories::check_agent(self)?;
        skills::check_agent(self)?;
        toolsets::check_agent(self)?;
        controls::check_agent(self)
    }

    fn name_taken(name: String) -> Error {
        Error::AgentExists(name)
    }
}

fn check_fallbacks(providers: &Providers, agent: &Agent) -> Checked {
    let (field, models) = ("agent.fallback_models", &agent.fallback_models);
    checks::each(field, models, MAX_FALLBACK_MODELS, |field, model| {
        if model.name.is_empty() {
            return Err(invalid(format!("{field}.name"), "is required"));
        }
        checks::model(providers, field, Some(model))
    })?;
    checks::unique_names(field, models.iter().map(|model| &model.name))
}

fn check_compaction(providers: &Providers, agent: &Agent) -> Checked {
    let Some(compaction) = &agent.compaction else { return Ok(()) };
    checks::within("agent.compaction.keep_tokens", compaction.keep_tokens, 0..=10_000_000)?;
    checks::model(providers, "agent.compaction.model", compaction.model.as_ref())?;
    let bytes = compaction.instructions.len();
    checks::size("agent.compaction.instructions", bytes, checks::MAX_NOTE_BYTES)
}
