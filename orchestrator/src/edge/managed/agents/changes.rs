//! The body of a create or an update, applied to an agent. Whatever it leaves out is kept, and so is
//! whatever only gRPC can set.

use berth_api::v1::Agent;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::tools::{self, McpServerParams, ToolParams};
use super::{model, roster, skills};
use crate::edge::managed::extract::Call;
use crate::edge::managed::values::{MetadataPatch, nullable};
use crate::edge::managed::{ApiError, Result, fields};
use crate::service::Error;

const FIELDS: [(&str, &str); 9] = [
    ("agent.display_name", "name"),
    ("agent.labels", "metadata"),
    ("agent.model.name", "model"),
    ("agent.client_tools", "tools"),
    ("agent.toolset.overrides", "tools.configs"),
    ("agent.roster.members", "multiagent.agents"),
    ("agent.mcp_servers", "mcp_servers"),
    ("agent.skills", "skills"),
    ("agent.model", "model"),
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Changes {
    pub version: Option<i32>,
    pub name: Option<String>,
    pub model: Option<model::Params>,
    #[serde(deserialize_with = "nullable")]
    pub description: Option<Option<String>>,
    #[serde(deserialize_with = "nullable")]
    pub system: Option<Option<String>>,
    #[serde(deserialize_with = "nullable")]
    pub tools: Option<Option<Vec<ToolParams>>>,
    #[serde(deserialize_with = "nullable")]
    pub mcp_servers: Option<Option<Vec<McpServerParams>>>,
    #[serde(deserialize_with = "nullable")]
    pub skills: Option<Option<Vec<skills::Params>>>,
    #[serde(deserialize_with = "nullable")]
    pub multiagent: Option<Option<roster::Params>>,
    pub metadata: MetadataPatch,
    pub execution_identity: Option<Identity>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Identity {
    ServiceAccount,
    AwsRole(IgnoredAny),
}

impl Changes {
    /// Checks that these are enough for a new agent.
    pub fn check_complete(&self) -> Result<()> {
        if self.version.is_some() {
            return Err(ApiError::invalid("version", "is only for an update"));
        }
        match (&self.name, &self.model) {
            (None, _) => Err(ApiError::invalid("name", "is required")),
            (_, None) => Err(ApiError::invalid("model", "is required")),
            _ => Ok(()),
        }
    }

    pub async fn apply(&self, call: &Call, agent: &mut Agent) -> Result<()> {
        if let Some(Identity::AwsRole(_)) = self.execution_identity {
            return Err(ApiError::unsupported("execution_identity of type aws_role"));
        }
        if let Some(name) = &self.name {
            if name.trim().is_empty() {
                return Err(ApiError::invalid("name", "is blank"));
            }
            agent.display_name = name.clone();
        }
        if let Some(description) = replacement(&self.description) {
            agent.description = description;
        }
        if let Some(system) = replacement(&self.system) {
            agent.system_prompt = system;
        }
        if let Some(model) = &self.model {
            model::apply(call, agent, model)?;
        }
        tools::apply_tools(agent, replacement(&self.tools), replacement(&self.mcp_servers))?;
        if let Some(skills) = replacement(&self.skills) {
            agent.skills = skills::resolve(call, skills).await?;
        }
        if let Some(multiagent) = &self.multiagent {
            roster::apply(agent, multiagent.as_ref())?;
        }
        let (set, removed) = self.metadata.clone().split();
        agent.labels.retain(|name, _| !removed.contains(name));
        agent.labels.extend(set);
        Ok(())
    }

    /// The service's error, with the field that the client sent.
    pub fn explain(&self, error: Error) -> ApiError {
        let mut names = tools::field_names(&replacement(&self.tools).unwrap_or_default());
        names.extend(FIELDS.map(|(ours, theirs)| (ours.to_owned(), theirs.to_owned())));
        fields::rename(error, &names)
    }
}

/// The new value of a field that null clears, if the request has one.
fn replacement<T: Clone + Default>(field: &Option<Option<T>>) -> Option<T> {
    field.clone().map(Option::unwrap_or_default)
}
