//! Agents.

use berth_api::v1::*;

use super::{Resource, controls, toolsets};
use crate::service::access::Caller;
use crate::service::{Api, Result, checks, memories, skills};
use crate::store;

impl Resource for Agent {
    fn built_in() -> Self {
        store::default_agent()
    }

    fn check(&self, api: &Api) -> Result<()> {
        checks::model(&api.runtime.providers, "agent.model", self.model.as_ref())?;
        checks::line("agent.language", &self.language, 64)?;
        if let Some(compaction) = &self.compaction {
            checks::within("agent.compaction.keep_tokens", compaction.keep_tokens, 0..=10_000_000)?;
            checks::model(
                &api.runtime.providers,
                "agent.compaction.model",
                compaction.model.as_ref(),
            )?;
            checks::size(
                "agent.compaction.instructions",
                compaction.instructions.len(),
                checks::MAX_NOTE_BYTES,
            )?;
        }
        memories::check_settings(self.memory.as_ref())?;
        skills::check_agent(self)?;
        toolsets::check_agent(self)?;
        controls::check_agent(self)
    }
}

pub async fn create(
    api: &Api,
    caller: Caller,
    request: CreateAgentRequest,
) -> Result<CreateAgentResponse> {
    Ok(CreateAgentResponse { agent: super::create(api, &caller.tenant, request.agent).await? })
}

pub async fn get(api: &Api, caller: Caller, request: GetAgentRequest) -> Result<GetAgentResponse> {
    Ok(GetAgentResponse {
        agent: Some(super::find(api, &caller.tenant, &request.agent_id, request.version).await?),
    })
}

pub async fn list(
    api: &Api,
    caller: Caller,
    request: ListAgentsRequest,
) -> Result<ListAgentsResponse> {
    let (agents, next_page_token) =
        super::list(api, &caller.tenant, request.page_size, &request.page_token).await?;
    Ok(ListAgentsResponse { agents, next_page_token })
}

pub async fn update(
    api: &Api,
    caller: Caller,
    request: UpdateAgentRequest,
) -> Result<UpdateAgentResponse> {
    Ok(UpdateAgentResponse {
        agent: super::update(api, &caller.tenant, request.agent, request.allow_missing).await?,
    })
}

pub async fn delete(
    api: &Api,
    caller: Caller,
    request: DeleteAgentRequest,
) -> Result<DeleteAgentResponse> {
    super::delete::<Agent>(api, &caller.tenant, &request.agent_id)
        .await
        .map(|()| DeleteAgentResponse {})
}
