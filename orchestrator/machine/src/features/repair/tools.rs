//! Repairs tools that a provider rejects. A tool's schema first moves to its description, and a
//! tool that is rejected even then is left out.

use std::collections::BTreeMap;

use berth_api::v1::{Repair, RepairedTool, RequestRepaired};

use super::{counted, event};
use crate::core::slots::slot;
use crate::core::tools::Tool;
use crate::core::{State, Turn};

/// By model and name. Tools are no part of the conversation, so a rewind keeps these.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RepairedTools(BTreeMap<(String, String), RepairedTool>);
slot!(RepairedTools, Lineage);

impl RepairedTools {
    pub fn add(&mut self, model: &str, tools: &[RepairedTool]) {
        self.0.extend(tools.iter().map(|tool| ((model.into(), tool.name.clone()), tool.clone())));
    }

    pub fn restrict(&self, model: &str, tools: &mut Vec<Tool>) {
        if self.0.is_empty() {
            return;
        }
        tools.retain_mut(|tool| match self.0.get(&(model.into(), tool.name().into())) {
            Some(repaired) if repaired.input_schema_json == tool.definition.input_schema_json => {
                tool.has_rejected_schema = true;
                !repaired.omitted
            }
            _ => true,
        });
    }
}

/// Takes the next step with each of the tools that a rejection names.
pub fn named(state: &State, turn: &Turn, names: &[String]) -> Option<RequestRepaired> {
    let found = names.iter().filter_map(|name| turn.catalog(state).get(name));
    let tools = Vec::from_iter(found.map(|tool| repaired(tool, tool.has_rejected_schema)));
    let describe = |RepairedTool { name, omitted, .. }: &RepairedTool| match omitted {
        true => format!("the tool {name} is left out"),
        false => format!("the schema of {name} moves to its description"),
    };
    let description = Vec::from_iter(tools.iter().map(describe)).join("; ");
    let omitted = Vec::from_iter(tools.iter().filter(|it| it.omitted).map(|it| it.name.as_str()));
    let notice = match omitted.join(", ").as_str() {
        "" => String::new(),
        names => format!("[Your provider rejects these tools, so you do not have them: {names}.]"),
    };
    (!tools.is_empty()).then(|| RequestRepaired {
        tools,
        notice,
        ..event(Repair::Named, description)
    })
}

/// Simplifies every tool that a client or a server defines, if it takes arguments.
pub fn guess(state: &State, turn: &Turn) -> Option<RequestRepaired> {
    let is_suspect = |tool: &&Tool| {
        let schema = serde_json::from_str(&tool.definition.input_schema_json).unwrap_or_default();
        let is_bare = |schema: serde_json::Map<String, serde_json::Value>| {
            schema.iter().all(|(key, value)| key == "type" || *value == serde_json::json!({}))
        };
        tool.position.is_none() && !is_bare(schema)
    };
    let suspects = turn.catalog(state).reachable(false).filter(is_suspect);
    let tools = Vec::from_iter(suspects.map(|tool| repaired(tool, false)));
    let what = counted(
        tools.len(),
        "tool's schema moves to its description",
        "tools' schemas move to their descriptions",
    );
    (!tools.is_empty()).then(|| RequestRepaired { tools, ..event(Repair::ToolSchemas, what) })
}

fn repaired(tool: &Tool, omitted: bool) -> RepairedTool {
    let input_schema_json = tool.definition.input_schema_json.clone();
    RepairedTool { name: tool.name().into(), input_schema_json, omitted }
}
