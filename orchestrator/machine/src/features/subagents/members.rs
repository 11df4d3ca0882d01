//! The agents that a coordinator's `roster` lets it start.
//!
//! Whoever saved the coordinator chose them, so a member may bring tools that the coordinator lacks.
//! It never has one that the coordinator has turned off, and it starts no agents itself.

use std::collections::BTreeSet;

use berth_api::v1::{Agent, RosterMember};

use crate::core::text::one_line;
use crate::core::tools::Enabled;
use crate::core::{State, Turn};

/// The member with this id. An empty id asks for a copy of the coordinator.
pub fn find<'a>(coordinator: &'a Agent, id: &str) -> Option<&'a RosterMember> {
    let id = if id.is_empty() { &coordinator.agent_id } else { id };
    coordinator.roster.as_ref()?.members.iter().find(|member| member.agent_id == id)
}

/// The definition of a member that is not a copy.
pub fn definition<'a>(coordinator: &'a Agent, id: &str) -> Option<&'a Agent> {
    find(coordinator, id)?.definition.as_ref()
}

/// Why the roster does not allow this agent, for the model.
pub fn refusal(coordinator: &Agent, id: &str) -> Option<String> {
    let members = &coordinator.roster.as_ref()?.members;
    let ids = Vec::from_iter(members.iter().map(|member| &member.agent_id));
    find(coordinator, id).is_none().then(|| format!("set `agent` to one of {ids:?}"))
}

pub fn prompt(coordinator: &Agent) -> Option<String> {
    let mut text = String::from("spawn_agent starts only these agents. Give the id as `agent`.");
    for member in &coordinator.roster.as_ref()?.members {
        let about = match &member.definition {
            Some(agent) => one_line(&format!("{}. {}", agent.display_name, agent.description)),
            None => "A copy of you.".into(),
        };
        text += &format!("\n- {}: {}", member.agent_id, about.trim_start_matches(['.', ' ']));
    }
    Some(text)
}

pub fn has_sandbox_tools(state: &State, agent: &Agent) -> bool {
    state
        .built_in_tools()
        .iter()
        .any(|tool| tool.sandbox_tool().is_some() && tool.is_enabled_by(agent.toolset.as_ref()))
}

/// The tools that `member` may have beyond the coordinator's own, as patterns.
pub fn extra_tools(state: &State, turn: &Turn, member: &Agent) -> Vec<String> {
    // A list that binds the coordinator binds its members too.
    if !turn.options.allowed_tools.is_empty() || state.created.parent.is_some() {
        return Vec::new();
    }
    let coordinator = &state.agent;
    let mut names = Vec::new();
    // A coordinator that has sandbox tools, or defaults for them, has decided on every built-in tool.
    if !configures_built_in_tools(state, coordinator) {
        let built_in = state.built_in_tools();
        let optional = built_in.iter().filter(|tool| tool.enabled == Enabled::WithToolset);
        names.extend(optional.map(|tool| tool.name().to_owned()));
    }
    names.extend(member.client_tools.iter().map(|tool| tool.name.clone()));
    let overrides = coordinator.toolset.iter().flat_map(|toolset| &toolset.overrides);
    let off = overrides.filter(|chosen| chosen.enabled == Some(false));
    let off = BTreeSet::from_iter(off.map(|chosen| &chosen.name));
    names.retain(|name| !off.contains(name));

    let is_shared = |name: &str| coordinator.mcp_servers.iter().any(|own| own.name == name);
    let servers = member.mcp_servers.iter().filter(|server| !is_shared(&server.name));
    names.extend(servers.map(|server| format!("{}__*", server.name)));
    names
}

fn configures_built_in_tools(state: &State, agent: &Agent) -> bool {
    let has_default = agent.toolset.iter().any(|it| it.default_requires_approval.is_some());
    has_default || has_sandbox_tools(state, agent)
}
