//! Agents.

use std::time::Duration;

use berth_api::v1::*;
use berth_machine::tools::Builtin;
use berth_shared::duration;
use berth_shared::status::invalid;

use super::Resource;
use crate::access::Caller;
use crate::api::{Api, Result, checks};
use crate::ids;

const DAY: Duration = Duration::from_secs(86_400);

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
        let overrides = self.toolset.as_ref().map_or(&[][..], |toolset| &toolset.overrides);
        for (index, ToolOverride { name, .. }) in overrides.iter().enumerate() {
            let field = format!("agent.toolset.overrides[{index}].name");
            if Builtin::named(name).is_none() {
                let names = Builtin::ALL.map(Builtin::name).join(", ");
                return Err(invalid(
                    field,
                    format!("{name:?} is not a built-in tool; they are {names}"),
                ));
            }
            if overrides[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(invalid(field, format!("{name:?} is listed twice")));
            }
        }
        let limits = self.limits.unwrap_or_default();
        checks::within("agent.limits.max_steps", limits.max_steps, 1..=100_000)?;
        checks::within("agent.limits.max_tool_calls", limits.max_tool_calls, 1..=1_000_000)?;
        checks::within("agent.limits.max_model_retries", limits.max_model_retries, 0..=100)?;
        checks::within(
            "agent.limits.max_tool_result_characters",
            limits.max_tool_result_characters,
            100..=500_000,
        )?;
        duration::positive("agent.limits.turn_timeout", limits.turn_timeout, 30 * DAY)?;
        duration::positive("agent.limits.command_timeout", limits.command_timeout, DAY)?;
        Ok(())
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
