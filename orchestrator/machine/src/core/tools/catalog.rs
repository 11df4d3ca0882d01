//! The tools of one turn, from every source, with the agent's overrides applied.

use std::collections::HashSet;

use berth_api::v1::{ClientTool, CodeMode, ToolDefinition, ToolOverride, Toolset};

use super::{Enabled, SandboxTool, Source, Tool, portable};
use crate::core::{State, Turn, patterns};

#[derive(Clone)]
pub struct Catalog {
    tools: Vec<Tool>,
    code_mode: CodeMode,
}

impl Catalog {
    pub fn new(state: &State, turn: &Turn) -> Self {
        let mut tools = super::built_in(state.feature_list());
        tools.retain(|tool| match &tool.source {
            Source::Feature(handler) => handler.is_available(state, tool.name()),
            Source::Sandbox(_) | Source::Client => true,
        });
        tools.extend(state.agent.client_tools.iter().map(client_tool));
        tools.extend(state.features().flat_map(|feature| feature.discovered_tools(state)));
        tools.extend(turn.options.client_tools.iter().map(client_tool));

        tools.retain_mut(|tool| apply_override(state, tool));
        let allowed = &turn.options.allowed_tools;
        if !allowed.is_empty() {
            tools.retain(|tool| tool.ignores_turn_list || tool.is_listed(allowed));
        }
        for feature in state.features() {
            feature.restrict_tools(state, turn, &mut tools);
        }
        // The first of two with one name wins, so that a turn cannot replace its agent's tool.
        let mut names = HashSet::new();
        tools.retain(|tool| names.insert(tool.name().to_owned()));

        let has_python = tools.iter().any(is_python);
        Self { tools, code_mode: if has_python { state.agent.code_mode() } else { CodeMode::Off } }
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
            (true, mode) => mode != CodeMode::Off && !is_python(tool),
            (false, mode) => mode != CodeMode::Only || is_python(tool),
        })
    }

    /// Whether the model has any tool to call.
    pub fn offers_tools(&self) -> bool {
        self.reachable(false).next().is_some()
    }

    pub fn uses_sandbox(&self) -> bool {
        self.tools.iter().any(|tool| tool.sandbox_tool().is_some())
    }

    /// What the model is shown.
    pub fn definitions(&self) -> Vec<ToolDefinition> {
        let describe = |tool: &Tool| {
            let mut definition = tool.shown();
            if tool.has_rejected_schema {
                definition = portable::simplest(definition);
            } else if tool.position.is_none() {
                definition = portable::definition(definition);
            }
            if is_python(tool) && self.reachable(true).next().is_some() {
                definition.description += &self.code_mode_text();
            }
            definition
        };
        self.reachable(false).map(describe).collect()
    }

    /// Tells the model how a cell calls tools, and describes those that only a cell can call.
    fn code_mode_text(&self) -> String {
        let mut text = format!(" {}", include_str!("code_mode.txt").trim_end());
        if self.code_mode == CodeMode::Only {
            for tool in self.reachable(true) {
                let ToolDefinition { name, description, input_schema_json } = tool.shown();
                text += &format!("\n\ntools.{name}: {description} Arguments: {input_schema_json}");
            }
        }
        text
    }
}

impl State {
    /// Whether `pattern` covers the running turn's tool of this name, by that or its former name.
    pub(crate) fn covers_tool(&self, pattern: &str, name: &str) -> bool {
        let tool = || self.turn.as_ref()?.catalog(self).get(name);
        patterns::names(pattern, name) || tool().is_some_and(|tool| tool.was(pattern))
    }

    /// The same for a rule that restricts tools, which a hash in the name must not evade.
    pub(crate) fn may_cover_tool(&self, pattern: &str, name: &str) -> bool {
        let unhashed = || self.turn.as_ref()?.catalog(self).get(name)?.unhashed_name.as_ref();
        self.covers_tool(pattern, name) || unhashed().is_some_and(|it| patterns::names(pattern, it))
    }
}

/// Gives the tool the agent's override for it, and says whether the tool is on.
fn apply_override(state: &State, tool: &mut Tool) -> bool {
    let toolset = state.agent.toolset.as_ref();
    tool.settings = tool.override_in(toolset).cloned().unwrap_or_default();
    tool.requires_approval = tool.requires_approval_under(toolset);
    tool.is_enabled_by(toolset)
}

impl Tool {
    /// Whether an agent with this toolset has the tool, where it is available at all.
    pub fn is_enabled_by(&self, toolset: Option<&Toolset>) -> bool {
        let own = self.override_in(toolset).and_then(|chosen| chosen.enabled);
        let chosen = own.or_else(|| find_override(toolset, self.companion_of?)?.enabled);
        chosen.unwrap_or(match self.enabled {
            Enabled::Always => true,
            Enabled::WithToolset => toolset.is_some_and(|it| it.default_enabled.unwrap_or(true)),
            Enabled::OnRequest => false,
        })
    }

    pub fn requires_approval_under(&self, toolset: Option<&Toolset>) -> bool {
        let own = self.override_in(toolset).and_then(|chosen| chosen.requires_approval);
        let chosen = own.or_else(|| find_override(toolset, self.companion_of?)?.requires_approval);
        chosen.unwrap_or(match self.enabled {
            Enabled::WithToolset => toolset.is_some_and(|it| it.default_requires_approval()),
            Enabled::Always | Enabled::OnRequest => self.requires_approval,
        })
    }

    fn override_in<'a>(&self, toolset: Option<&'a Toolset>) -> Option<&'a ToolOverride> {
        find_override(toolset, self.name())
            .or_else(|| find_override(toolset, self.former_name.as_ref()?))
            .or_else(|| find_override(toolset, self.original_name.as_ref()?))
    }
}

fn find_override<'a>(toolset: Option<&'a Toolset>, name: &str) -> Option<&'a ToolOverride> {
    toolset?.overrides.iter().find(|chosen| chosen.name == name)
}

fn is_python(tool: &Tool) -> bool {
    tool.sandbox_tool() == Some(SandboxTool::Python)
}

fn client_tool(tool: &ClientTool) -> Tool {
    let schema = match tool.input_schema_json.trim() {
        "" => r#"{"type":"object","properties":{}}"#,
        schema => schema,
    };
    let definition = ToolDefinition {
        name: tool.name.clone(),
        description: tool.description.clone(),
        input_schema_json: schema.into(),
    };
    Tool::external(definition, Source::Client)
}
