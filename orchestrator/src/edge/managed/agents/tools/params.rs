//! The entries of `tools` and `mcp_servers`, as clients send them.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::edge::managed::{ApiError, Result};

#[derive(Clone, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum ToolParams {
    #[serde(rename = "agent_toolset_20260401")]
    AgentToolset { configs: Option<Vec<BuiltInConfig>>, default_config: Option<Defaults> },
    McpToolset {
        mcp_server_name: String,
        configs: Option<Vec<McpConfig>>,
        default_config: Option<Defaults>,
    },
    Custom {
        name: String,
        description: String,
        input_schema: Map<String, Value>,
        permission_policy: Option<Permission>,
    },
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Defaults {
    pub enabled: Option<bool>,
    pub permission_policy: Option<Permission>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct McpConfig {
    pub name: String,
    pub enabled: Option<bool>,
    pub permission_policy: Option<Permission>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BuiltInConfig {
    pub name: String,
    pub enabled: Option<bool>,
    pub permission_policy: Option<Permission>,
    r#type: Option<String>,
    allowed_domains: Option<IgnoredAny>,
    blocked_domains: Option<IgnoredAny>,
    max_content_tokens: Option<IgnoredAny>,
    url_sources: Option<IgnoredAny>,
    user_location: Option<IgnoredAny>,
}

impl BuiltInConfig {
    pub fn check(&self, field: &str) -> Result<()> {
        if !super::TOOLSET.contains(&self.name.as_str()) {
            let problem = format!("is {:?}; use one of {}", self.name, super::TOOLSET.join(", "));
            return Err(ApiError::invalid(format!("{field}.name"), problem));
        }
        if self.r#type.as_ref().is_some_and(|kind| *kind != self.name) {
            return Err(ApiError::invalid(format!("{field}.type"), "must be the same as name"));
        }
        let unsupported = [
            ("allowed_domains", self.allowed_domains),
            ("blocked_domains", self.blocked_domains),
            ("max_content_tokens", self.max_content_tokens),
            ("url_sources", self.url_sources),
            ("user_location", self.user_location),
        ];
        match unsupported.iter().find(|(_, value)| value.is_some()) {
            Some((name, _)) => Err(ApiError::unsupported(format!("{field}.{name}"))),
            None => Ok(()),
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum Permission {
    AlwaysAllow {},
    AlwaysAsk {},
    Auto {},
}

/// Whether the policy asks, if there is one.
pub fn asks(policy: Option<Permission>) -> Result<Option<bool>> {
    match policy {
        None => Ok(None),
        Some(Permission::AlwaysAllow {}) => Ok(Some(false)),
        Some(Permission::AlwaysAsk {}) => Ok(Some(true)),
        Some(Permission::Auto {}) => Err(ApiError::unsupported("permission_policy of type auto")),
    }
}

#[derive(Clone, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub enum McpServerParams {
    Url { name: String, url: String },
}
