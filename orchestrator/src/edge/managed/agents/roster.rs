//! An agent's `multiagent`, which Berth calls its roster.

use berth_api::v1::{Agent, Roster, RosterMember};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{check_version, thread_agent, tools};
use crate::edge::managed::fields::TextOr;
use crate::edge::managed::{ApiError, Result};

/// Berth's own defaults suit short tasks, and this API has no field to raise them.
const MAX_THREADS: i32 = 25;
const THREAD_TIMEOUT_SECONDS: i64 = 86_400;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Params {
    Coordinator {
        agents: Vec<TextOr<Entry>>,
    },
    #[serde(rename = "multiagent_20261001")]
    WithWorkflows(IgnoredAny),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Entry {
    Agent {
        id: String,
        version: Option<i32>,
    },
    #[serde(rename = "self")]
    Copy {},
    Advisor(IgnoredAny),
}

pub fn apply(agent: &mut Agent, params: Option<&Params>) -> Result<()> {
    let entries = match params {
        Some(Params::Coordinator { agents }) => agents,
        Some(Params::WithWorkflows(_)) => {
            return Err(ApiError::unsupported(
                "multiagent of type multiagent_20261001 (use coordinator)",
            ));
        }
        None => {
            if agent.roster.take().is_some() {
                tools::set_spawning(agent, false);
            }
            return Ok(());
        }
    };
    let mut members = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let (id, version) = match entry {
            TextOr::Text(id) => (id, None),
            TextOr::Object(Entry::Agent { id, version }) => (id, *version),
            TextOr::Object(Entry::Copy {}) => (&agent.agent_id, None),
            TextOr::Object(Entry::Advisor(_)) => {
                return Err(ApiError::unsupported("an advisor in multiagent.agents"));
            }
        };
        check_version(&format!("multiagent.agents[{index}].version"), version)?;
        members.push(RosterMember {
            agent_id: id.clone(),
            version: version.unwrap_or(0),
            definition: None,
        });
    }
    agent.roster = Some(Roster { members });
    tools::set_spawning(agent, true);
    let limits = agent.limits.get_or_insert_default();
    limits.max_threads.get_or_insert(MAX_THREADS);
    limits
        .thread_timeout
        .get_or_insert(prost_types::Duration { seconds: THREAD_TIMEOUT_SECONDS, nanos: 0 });
    Ok(())
}

pub fn render(agent: &Agent) -> Value {
    coordinator(agent, |member| {
        let version =
            if member.agent_id == agent.agent_id { agent.version } else { member.version };
        json!({ "type": "agent", "id": member.agent_id, "version": version })
    })
}

/// With the definitions that a session's copy of the agent has.
pub fn render_in_full(agent: &Agent) -> Value {
    coordinator(agent, |member| thread_agent(member.definition.as_ref().unwrap_or(agent)))
}

fn coordinator(agent: &Agent, render: impl Fn(&RosterMember) -> Value) -> Value {
    let Some(roster) = &agent.roster else { return Value::Null };
    json!({ "type": "coordinator", "agents": Vec::from_iter(roster.members.iter().map(render)) })
}
