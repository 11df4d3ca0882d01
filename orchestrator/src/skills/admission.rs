//! Checks that a new session may use its agent and environment together.

use berth_api::v1::mcp_server::Transport;
use berth_api::v1::{Agent, Environment};

use super::{PinRefusal, requirements};

pub fn check(agent: &Agent, environment: &Environment) -> Result<(), PinRefusal> {
    if agent.archive_time.is_some() {
        return Err(PinRefusal::AgentArchived(agent.agent_id.clone()));
    }
    if environment.archive_time.is_some() {
        return Err(PinRefusal::EnvironmentArchived(environment.environment_id.clone()));
    }
    if !environment.restrict_mcp_servers {
        return Ok(());
    }
    let network = environment.network.clone().unwrap_or_default();
    for server in &agent.mcp_servers {
        let Some(Transport::Url(url)) = &server.transport else { continue };
        let host = host_and_port(url).unwrap_or_default();
        if !requirements::reaches(&network, &host) {
            return Err(PinRefusal::McpServerUnreachable { server: server.name.clone(), host });
        }
    }
    Ok(())
}

fn host_and_port(url: &str) -> Option<String> {
    let url = url::Url::parse(url).ok()?;
    Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?))
}
