//! The `agent` of a session or a deployment.

use berth_api::v1::Agent;
use serde::Deserialize;

use super::changes::Changes;
use super::tools::{McpServerParams, ToolParams};
use super::{check_version, find, model, skills};
use crate::edge::managed::Result;
use crate::edge::managed::extract::Call;
use crate::edge::managed::fields::TextOr;
use crate::edge::managed::values::nullable;

#[derive(Clone, Deserialize)]
pub struct Reference(TextOr<Object>);

#[derive(Clone, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Object {
    Agent { id: String, version: Option<i32> },
    AgentWithOverrides(Box<Overrides>),
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Overrides {
    id: String,
    version: Option<i32>,
    model: Option<model::Params>,
    #[serde(default, deserialize_with = "nullable")]
    system: Option<Option<String>>,
    tools: Option<Vec<ToolParams>>,
    mcp_servers: Option<Vec<McpServerParams>>,
    skills: Option<Vec<skills::Params>>,
}

pub struct Resolved {
    pub agent_id: String,
    /// The version that was named, or else the latest.
    pub version: i32,
    /// That version with the overrides applied, if there are any.
    pub replacement: Option<Agent>,
}

impl Reference {
    pub async fn resolve(self, call: &Call) -> Result<Resolved> {
        let (id, version, changes) = match self.0 {
            TextOr::Text(id) => (id, None, None),
            TextOr::Object(Object::Agent { id, version }) => (id, version, None),
            TextOr::Object(Object::AgentWithOverrides(overrides)) => {
                let Overrides { id, version, model, system, tools, mcp_servers, skills } =
                    *overrides;
                let changes = Changes {
                    model,
                    system,
                    tools: tools.map(Some),
                    mcp_servers: mcp_servers.map(Some),
                    skills: skills.map(Some),
                    ..Default::default()
                };
                (id, version, Some(changes))
            }
        };
        check_version("agent.version", version)?;
        let mut agent = find(call, &id, version).await?;
        let mut resolved = Resolved { agent_id: id, version: agent.version, replacement: None };
        if let Some(changes) = changes {
            changes.apply(call, &mut agent).await?;
            resolved.replacement = Some(agent);
        }
        Ok(resolved)
    }
}
