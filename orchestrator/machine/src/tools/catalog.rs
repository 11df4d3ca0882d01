//! The tools of one turn, from every source, with the agent's overrides applied.

use berth_api::sandbox::v1::NetworkMode;
use berth_api::v1::mcp_server::Transport;
use berth_api::v1::{ClientTool, CodeMode, McpServer, ToolDefinition, ToolOverride};
use serde_json::{Map, Value};

use super::{Builtin, Invocation, SessionCall, WebCall, arguments};
use crate::turn::Turn;
use crate::{State, patterns};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    tools: Vec<Tool>,
    code_mode: CodeMode,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    definition: ToolDefinition,
    pub source: Source,
    pub read_only: bool,
    pub settings: ToolOverride,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Sandbox(Builtin),
    Web(Builtin),
    Session(Builtin),
    Client,
    Mcp { server: McpServer, tool: String },
}

impl Catalog {
    pub(crate) fn new(state: &State, turn: &Turn) -> Self {
        let (agent, toolset, options) = (&state.agent, state.agent.toolset.as_ref(), &turn.options);
        let builtins = Builtin::ALL.into_iter().filter(|tool| can_work(state, *tool));
        let builtins = builtins.map(|tool| {
            (tool.definition(), tool.source(), tool.is_read_only(), is_on_by_default(state, tool))
        });
        let client = |tool| (client_definition(tool), Source::Client, false, true);
        let served = state
            .mcp
            .tools(agent)
            .map(|(definition, source, read_only)| (definition, source, read_only, true));

        let mut tools: Vec<Tool> = Vec::new();
        for (definition, source, read_only, by_default) in builtins
            .chain(agent.client_tools.iter().map(client))
            .chain(served)
            .chain(options.client_tools.iter().map(client))
        {
            let name = &definition.name;
            let chosen = |name: &str| toolset?.overrides.iter().find(|chosen| chosen.name == name);
            let mut settings = chosen(name).cloned().unwrap_or_default();
            // `check_agent` comes and goes with `spawn_agent`.
            let switch =
                if name == Builtin::CheckAgent.name() { Builtin::SpawnAgent.name() } else { name };
            let is_on = settings.enabled.or_else(|| chosen(switch)?.enabled).unwrap_or(by_default);
            let required = turn.speaker().and_then(|speaker| speaker.required_tool.as_ref());
            if let Some(required) = required.filter(|required| required.name == *name) {
                arguments::pin_beneath(&mut settings, &required.arguments_json);
            }
            // The first of two with one name wins, so that a turn cannot replace its agent's tool.
            if is_on
                && is_allowed(state, turn, switch)
                && !tools.iter().any(|tool| tool.name() == name)
            {
                tools.push(Tool { definition, source, read_only, settings });
            }
        }
        let has_python = tools.iter().any(Tool::is_python);
        Self { tools, code_mode: if has_python { agent.code_mode() } else { CodeMode::Off } }
    }

    pub fn get(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name() == name)
    }

    pub fn all(&self) -> impl Iterator<Item = &Tool> {
        self.tools.iter()
    }

    /// The tools that the model can call, or that a cell can.
    pub fn reachable(&self, from_cell: bool) -> impl Iterator<Item = &Tool> {
        self.tools.iter().filter(move |tool| match (from_cell, self.code_mode) {
            (true, mode) => mode != CodeMode::Off && !tool.is_python(),
            (false, mode) => mode != CodeMode::Only || tool.is_python(),
        })
    }

    pub fn uses_sandbox(&self) -> bool {
        self.tools.iter().any(|tool| matches!(tool.source, Source::Sandbox(_)))
    }

    /// What the model is shown.
    pub fn definitions(&self) -> Vec<ToolDefinition> {
        let described = |tool: &Tool| {
            let mut definition = tool.shown();
            if matches!(tool.source, Source::Client | Source::Mcp { .. }) {
                definition = super::portable::definition(definition);
            }
            if tool.is_python() && self.reachable(true).next().is_some() {
                definition.description += &format!(" {}", include_str!("code_mode.txt").trim_end());
                for ToolDefinition { name, description, input_schema_json } in self
                    .reachable(true)
                    .filter(|_| self.code_mode == CodeMode::Only)
                    .map(Tool::shown)
                {
                    definition.description +=
                        &format!("\n\ntools.{name}: {description} Arguments: {input_schema_json}");
                }
            }
            definition
        };
        self.reachable(false).map(described).collect()
    }
}

impl Tool {
    pub fn name(&self) -> &str {
        &self.definition.name
    }

    /// Whether it may be in flight beside others of which the same is true.
    pub fn overlaps(&self) -> bool {
        self.read_only || self.source == Source::Client || self.is_about_agents()
    }

    /// Whether a call to it waits on another session, with nothing running here.
    pub fn is_about_agents(&self) -> bool {
        matches!(self.source, Source::Session(Builtin::SpawnAgent | Builtin::CheckAgent))
    }

    /// The model's arguments with pins and caps applied, if they fit the tool.
    pub fn arguments(&self, json: &str) -> Result<String, String> {
        let value = self.constrained(json)?;
        let json = value.to_string();
        match self.source {
            Source::Sandbox(builtin) => Invocation::parse(builtin, &json).map(drop)?,
            Source::Web(builtin) => WebCall::parse(builtin, &json).map(drop)?,
            Source::Session(builtin) => SessionCall::parse(builtin, &json).map(drop)?,
            Source::Client | Source::Mcp { .. } => {
                patterns::fits_schema(&self.definition.input_schema_json, &value)
                    .map_err(|faults| format!("invalid arguments: {faults}"))?;
            }
        }
        Ok(json)
    }

    /// The model's arguments with pins and caps applied, whether or not they fit the tool.
    pub(crate) fn constrained(&self, json: &str) -> Result<Value, String> {
        let mut object = arguments::parse(json)?;
        arguments::constrain(&mut object, &self.settings);
        Ok(Value::Object(object))
    }

    fn shown(&self) -> ToolDefinition {
        let mut definition = self.definition.clone();
        let pinned = arguments::parse(&self.settings.pinned_arguments_json).unwrap_or_default();
        if !pinned.is_empty()
            && let Ok(mut schema) =
                serde_json::from_str::<Map<String, Value>>(&definition.input_schema_json)
        {
            arguments::hide(&mut schema, &pinned);
            definition.input_schema_json = Value::Object(schema).to_string();
        }
        definition
    }

    fn is_python(&self) -> bool {
        self.source == Source::Sandbox(Builtin::Python)
    }
}

impl Source {
    pub fn needs_sandbox(&self) -> bool {
        match self {
            Self::Sandbox(_) => true,
            Self::Mcp { server, .. } => matches!(server.transport, Some(Transport::Command(_))),
            Self::Web(_) | Self::Session(_) | Self::Client => false,
        }
    }
}

fn can_work(state: &State, tool: Builtin) -> bool {
    let mode = state.environment.network.as_ref().map(|network| network.mode());
    let has_network = matches!(mode, Some(NetworkMode::Limited | NetworkMode::Open));
    match tool {
        Builtin::WebFetch => has_network,
        Builtin::WebSearch => has_network && !state.environment.search_url.is_empty(),
        Builtin::UpdateGoal => state.pursuit.has_had_goal,
        Builtin::LoadSkill => !state.created.skills.is_empty(),
        Builtin::MemorySearch | Builtin::MemorySave | Builtin::MemoryForget => {
            state.agent.memory.is_some()
        }
        _ => true,
    }
}

/// A tool that serves a feature comes with that feature, whatever the toolset says of the rest.
fn is_on_by_default(state: &State, tool: Builtin) -> bool {
    match tool {
        Builtin::AskUser => false,
        Builtin::UpdateGoal
        | Builtin::LoadSkill
        | Builtin::MemorySearch
        | Builtin::MemorySave
        | Builtin::MemoryForget => true,
        _ => state
            .agent
            .toolset
            .as_ref()
            .is_some_and(|toolset| toolset.default_enabled.unwrap_or(true)),
    }
}

/// Whether the turn, its speaker and the session's parent all leave the tool on.
fn is_allowed(state: &State, turn: &Turn, name: &str) -> bool {
    let lists = |allowed: &[String]| allowed.iter().any(|pattern| patterns::names(pattern, name));
    let by_turn = turn.options.allowed_tools.is_empty()
        || lists(&turn.options.allowed_tools)
        || name == Builtin::UpdateGoal.name();
    let by_speaker = turn.speaker().is_none_or(|speaker| {
        lists(&speaker.tools)
            || speaker.required_tool.as_ref().is_some_and(|tool| tool.name == name)
    });
    let parent = state.created.parent.as_ref().filter(|_| name != Builtin::LoadSkill.name());
    by_turn && by_speaker && parent.is_none_or(|parent| lists(&parent.allowed_tools))
}

fn client_definition(tool: &ClientTool) -> ToolDefinition {
    let schema = Some(tool.input_schema_json.trim()).filter(|schema| !schema.is_empty());
    ToolDefinition {
        name: tool.name.clone(),
        description: tool.description.clone(),
        input_schema_json: schema.unwrap_or(r#"{"type":"object","properties":{}}"#).into(),
    }
}
