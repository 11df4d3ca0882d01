//! Agents.

use berth_api::v1::*;

use super::{Resource, controls, toolsets};
use crate::access::Caller;
use crate::api::{Api, Result, checks};
use crate::ids;

impl Resource for Agent {
    fn built_in() -> Self {
        Self {
            agent_id: ids::DEFAULT.into(),
            description: "The server's model with every built-in tool.".into(),
            toolset: Some(Toolset::default()),
            ..Self::default()
        }
    }

    fn check(&self, api: &Api) -> Result<()> {
        checks::model(&api.runtime.providers, "agent.model", self.model.as_ref())?;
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
