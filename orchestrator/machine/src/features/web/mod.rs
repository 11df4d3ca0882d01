//! The `web_fetch` and `web_search` tools, for sessions whose environment has network access.

#[cfg(test)]
mod tests;

use std::sync::LazyLock;
use std::time::Duration;

use berth_api::sandbox::v1::NetworkMode;
use serde::Deserialize;
use serde_json::Value;

use crate::core::calls::Call;
use crate::core::effect::{self, Recoverable};
use crate::core::tools::{ArgumentError, Definitions, Handler, Source, Tool, typed};
use crate::core::{EffectResult, Feature, State, Turn, limits};

pub const FETCH: &str = "web_fetch";
pub const SEARCH: &str = "web_search";

static TOOLS: LazyLock<Definitions> =
    LazyLock::new(|| Definitions::parse(include_str!("tools.json")));

pub(crate) struct Web;

/// Retried. It ends as `ToolEnded`.
#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    pub call_id: String,
    pub call: WebCall,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub enum WebCall {
    #[serde(rename = "web_fetch")]
    Fetch { url: String },
    #[serde(rename = "web_search")]
    Search { query: String },
}

impl Recoverable for Work {
    fn failure(&self, _: String) -> Option<EffectResult> {
        None
    }
}

impl Feature for Web {
    fn tools(&self) -> Vec<Tool> {
        let tool = |name| Tool { read_only: true, ..TOOLS.tool(name, Source::handler(Web)) };
        vec![tool(FETCH), tool(SEARCH)]
    }
}

impl Handler for Web {
    fn is_available(&self, state: &State, tool: &str) -> bool {
        let mode = state.environment.network.as_ref().map(|network| network.mode());
        let has_network = matches!(mode, Some(NetworkMode::Limited | NetworkMode::Open));
        has_network && (tool == FETCH || !state.environment.search_url.is_empty())
    }

    fn check(&self, tool: &Tool, arguments: &Value) -> Result<(), ArgumentError> {
        typed::<WebCall>(tool.name(), arguments).map(drop)
    }

    fn work(&self, state: &State, _: &Turn, call: &Call) -> Option<effect::Work> {
        let timeout = limits::request_timeout(state);
        Some(Work { call_id: call.id().into(), call: call.parse_exact()?, timeout }.into())
    }
}
