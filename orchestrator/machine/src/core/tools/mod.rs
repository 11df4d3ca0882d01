//! Tools: which ones a turn has, what the model is told about them, and what arguments they take.
//!
//! The core defines the tools that run in the sandbox, and `ask_user`. A feature defines its own in
//! a `tools.json`, and gives each a [`Handler`].

mod arguments;
mod bash;
mod catalog;
mod coercion;
pub mod files;
mod invocation;
mod portable;
mod tool;

use std::sync::LazyLock;

pub use self::arguments::{ArgumentError, parse as parse_arguments};
pub(crate) use self::arguments::{pin_beneath, typed};
pub use self::bash::{BashCall, JobAction};
pub(crate) use self::catalog::Catalog;
pub use self::invocation::{CellAction, Invocation, SandboxTool};
pub(crate) use self::invocation::{MAX_TIMEOUT, MAX_WAIT};
pub use self::tool::Tool;
pub(crate) use self::tool::{Definitions, Enabled, Handler, Prepared, Source};
pub use super::text::clip;
use super::{Feature, State};

static DEFINITIONS: LazyLock<Definitions> = LazyLock::new(|| {
    Definitions::parse(include_str!("commands.json"))
        .and(Definitions::parse(include_str!("files.json")))
        .and(Definitions::parse(include_str!("ask_user.json")))
});

/// The core's tools and those of `features`, in the order in which the model is shown them.
pub(crate) fn built_in(features: &[&dyn Feature]) -> Vec<Tool> {
    let in_sandbox = SandboxTool::ALL.map(|tool| Tool {
        read_only: tool.is_read_only(),
        ..DEFINITIONS.tool(tool.name(), Source::Sandbox(tool))
    });
    let ask_user = Tool {
        enabled: Enabled::OnRequest,
        takes_masked_arguments: true,
        ..DEFINITIONS.tool("ask_user", Source::Client)
    };
    let mut tools = Vec::from(in_sandbox);
    tools.push(ask_user);
    tools.extend(features.iter().flat_map(|feature| feature.tools()));
    tools.sort_by_key(|tool| tool.position);
    tools
}

impl State {
    /// Every built-in tool, whether or not the session has it.
    pub(crate) fn built_in_tools(&self) -> Vec<Tool> {
        built_in(self.feature_list())
    }
}
