//! Operations on agents, and the checks that an agent passes before it is saved.

use berth_api::v1::*;
use berth_provider::Providers;

use super::lists::{self, Listing};
use super::{Versioned, controls, rosters, toolsets};
use crate::ids::Tenant;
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
    let agent = prepare(service, &tenant, request.agent).await?;
    let agent = super::create(service, &tenant, agent).await?;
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
    let listing = Listing {
        page: Page::parse(request.page_size, &request.page_token)?,
        show_archived: request.show_archived,
        created: request.created,
        newest_first: request.newest_first,
    };
    let (agents, next_page_token) = lists::list(service, &tenant, listing).await?;
    Ok(ListAgentsResponse { agents, next_page_token })
}

pub async fn list_versions(
    service: &Service,
    caller: Caller,
    request: ListAgentVersionsRequest,
) -> Result<ListAgentVersionsResponse> {
    let tenant = caller.authorize(Role::Read)?;
    let wanted = VersionedId::parse("agent_id", &request.agent_id, 0)?;
    let page = Page::parse(request.page_size, &request.page_token)?;
    let latest: Agent = super::find(service, &tenant, wanted).await?;
    let before = page.after.unwrap_or(i32::MAX);
    let found = match latest.version {
        0 => vec![latest],
        _ => {
            service
                .store
                .agents()
                .versions(&tenant, &latest.agent_id, before, page.fetch_count())
                .await?
        }
    };
    let (agents, next_page_token) = page.fill(found.into_iter().map(|it| (it.version, it)));
    Ok(ListAgentVersionsResponse { agents, next_page_token })
}

pub async fn update(
    service: &Service,
    caller: Caller,
    request: UpdateAgentRequest,
) -> Result<UpdateAgentResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let agent = prepare(service, &tenant, request.agent).await?;
    let agent = super::update(service, &tenant, agent, request.allow_missing).await?;
    Ok(UpdateAgentResponse { agent: Some(agent) })
}

pub async fn archive(
    service: &Service,
    caller: Caller,
    request: ArchiveAgentRequest,
) -> Result<ArchiveAgentResponse> {
    let tenant = caller.authorize(Role::Admin)?;
    let agent = super::archive(service, &tenant, &request.agent_id).await?;
    Ok(ArchiveAgentResponse { agent: Some(agent) })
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

/// Settles what a request leaves to the server.
pub(in crate::service) async fn prepare(
    service: &Service,
    tenant: &Tenant,
    sent: Option<Agent>,
) -> Result<Option<Agent>> {
    let Some(mut agent) = sent else { return Ok(None) };
    qualify_model(service, &mut agent);
    rosters::pin_versions(service, tenant, &mut agent).await?;
    Ok(Some(agent))
}

/// Gives a bare model name its provider, so that the agent keeps its model whatever the server's
/// becomes. A name that fits no provider is left for the checks to refuse.
pub fn qualify_model(service: &Service, agent: &mut Agent) {
    let name = agent.model.as_ref().map_or("", |model| &model.name).to_owned();
    let is_named = |full: &str, bare: &str| full.split_once('/').is_some_and(|it| it.1 == bare);
    if !is_named(&name, &agent.model_alias) {
        agent.model_alias.clear();
    }
    let qualified = match service.default_model.name.as_deref() {
        _ if name.contains('/') => return,
        Some(default) if is_named(default, &name) => default.to_owned(),
        _ if name.starts_with("claude-") => format!("anthropic/{name}"),
        _ => return,
    };
    agent.model.get_or_insert_default().name = qualified;
    agent.model_alias = name;
}

impl Versioned for Agent {
    const RESOURCE: Resource = Resource::Agent;
    const ID_FIELD: &str = "agent_id";

    fn built_in() -> Self {
        store::default_agent()
    }

    fn create_time(&self) -> Option<prost_types::Timestamp> {
        self.create_time
    }

    fn check(&self, service: &Service) -> Checked {
        super::check_description("agent", &self.display_name, &self.labels)?;
        checks::model(&service.providers, "agent.model", self.model.as_ref())?;
        checks::line("agent.language", &self.language, MAX_LANGUAGE_BYTES)?;
        check_fallbacks(&service.providers, self)?;
        check_compaction(&service.providers, self)?;
        memories::check_agent(self)?;
        skills::check_agent(self)?;
        toolsets::check_agent(self)?;
        rosters::check_agent(service, self)?;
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
