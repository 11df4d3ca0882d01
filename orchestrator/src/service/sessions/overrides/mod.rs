//! A session's own changes to its agent.

mod rights;

use berth_api::v1::Agent;
use berth_machine::features::guardrails::inbound;
use prost::Message;

pub use self::rights::check_is_within;
use crate::ids::Tenant;
use crate::service::checks::{self, Checked};
use crate::service::definitions::{self, Versioned, agents};
use crate::service::error::invalid;
use crate::service::{Error, Result, Service};
use crate::skills::MAX_MERGED_BYTES;

/// The agent that a new session uses in place of `saved`.
pub async fn replace(
    service: &Service,
    tenant: &Tenant,
    saved: &Agent,
    wanted: &Agent,
) -> Result<Agent> {
    if ![&saved.agent_id, ""].contains(&wanted.agent_id.as_str()) {
        let problem =
            format!("is {:?}, and the saved agent is {:?}", wanted.agent_id, saved.agent_id);
        return Err(invalid("agent.agent_id", problem).into());
    }
    let Agent { agent_id, version, create_time, update_time, archive_time, .. } = saved.clone();
    let agent =
        Agent { agent_id, version, create_time, update_time, archive_time, ..wanted.clone() };
    let agent = agents::prepare(service, tenant, Some(agent)).await?.unwrap_or_default();
    checks::size("agent", agent.encoded_len(), definitions::MAX_BYTES)?;
    agent.check(service)?;
    Ok(agent)
}

/// Checks an agent that already has the tools of its packs.
pub fn check_merged(service: &Service, agent: &Agent) -> Checked {
    checks::size("agent", agent.encoded_len(), MAX_MERGED_BYTES)?;
    Agent { pack_ids: Vec::new(), ..agent.clone() }.check(service)
}

pub fn screen(agent: &mut Agent, before: &Agent) -> Result<()> {
    inbound::screen_agent(agent, before).map_err(|it| Error::PolicyViolation(it.to_string()))
}

/// `agent`, with the fields of `other` that say which tools it has and when they may run.
pub fn with_tools_of(agent: &Agent, other: &Agent) -> Agent {
    let Agent { toolset, client_tools, mcp_servers, policies, .. } = other.clone();
    Agent { toolset, client_tools, mcp_servers, policies, ..agent.clone() }
}
