//! The tools that a turn had in format 1. Frozen, like the rest of the reader.

use berth_api::sandbox::v1::NetworkMode;
use berth_api::v1::{ClientTool, Participant, ToolOverride};
use serde_json::{Map, Value};
use wildmatch::WildMatch;

use super::Seen;
use crate::core::State;

/// In order, each with whether it is read-only.
const BUILT_IN: [(&str, bool); 17] = [
    ("bash", false),
    ("python", false),
    ("read", true),
    ("write", false),
    ("edit", false),
    ("glob", true),
    ("grep", true),
    ("web_fetch", true),
    ("web_search", true),
    ("ask_user", false),
    ("spawn_agent", false),
    ("check_agent", false),
    ("update_goal", false),
    ("load_skill", true),
    ("memory_search", true),
    ("memory_save", false),
    ("memory_forget", false),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    BuiltIn,
    Client,
    Mcp,
}

struct Tool {
    name: String,
    source: Source,
    read_only: bool,
}

/// Works out each answer when it is asked for, since most events need none.
pub struct Catalog<'a> {
    state: &'a State,
    seen: &'a Seen,
}

impl<'a> Catalog<'a> {
    pub(super) fn of(state: &'a State, seen: &'a Seen) -> Self {
        Self { state, seen }
    }

    pub fn source(&self, name: &str) -> Option<Source> {
        Some(self.get(name)?.source)
    }

    /// Whether a call to it could be in flight beside others of which the same was true.
    pub fn overlaps(&self, name: &str) -> bool {
        self.get(name).is_none_or(|tool| {
            tool.read_only
                || tool.source == Source::Client
                || ["ask_user", "spawn_agent", "check_agent"].contains(&name)
        })
    }

    pub fn ends_turn(&self, name: &str) -> bool {
        self.chosen(name).is_some_and(|chosen| chosen.ends_turn) && self.get(name).is_some()
    }

    pub fn names(&self, only_read_only: bool) -> Vec<String> {
        let mut all: Vec<Tool> = Vec::new();
        for tool in self.candidates().filter(|tool| self.is_on(tool)) {
            if all.iter().all(|other| other.name != tool.name) {
                all.push(tool);
            }
        }
        all.into_iter().filter(|it| it.read_only || !only_read_only).map(|it| it.name).collect()
    }

    /// A call's arguments, with caps and pins applied.
    pub fn arguments(&self, name: &str, json: &str) -> Option<Value> {
        let mut arguments = object(json)?;
        let chosen = self.chosen(name).cloned().unwrap_or_default();
        let required = self.speaker().and_then(|speaker| speaker.required_tool.as_ref());
        let required = required.filter(|required| required.name == name);
        let mut pinned = required.and_then(|it| object(&it.arguments_json)).unwrap_or_default();
        for (argument, cap) in &chosen.max_arguments {
            for value in
                [&mut arguments, &mut pinned].into_iter().filter_map(|it| it.get_mut(argument))
            {
                if !value.is_null() && value.as_f64().is_none_or(|number| number > *cap) {
                    *value = if cap.fract() == 0.0 { (*cap as i64).into() } else { (*cap).into() };
                }
            }
        }
        arguments.extend(pinned);
        arguments.extend(object(&chosen.pinned_arguments_json).unwrap_or_default());
        Some(Value::Object(arguments))
    }

    fn get(&self, name: &str) -> Option<Tool> {
        self.candidates().find(|tool| tool.name == name && self.is_on(tool))
    }

    fn candidates(&self) -> impl Iterator<Item = Tool> {
        let agent = &self.state.agent;
        let built_in = BUILT_IN.into_iter().filter(|(name, _)| self.can_work(name));
        let built_in = built_in.map(|(name, read_only)| Tool {
            name: name.into(),
            source: Source::BuiltIn,
            read_only,
        });
        let client = |it: &ClientTool| Tool {
            name: it.name.clone(),
            source: Source::Client,
            read_only: false,
        };
        let served = agent.mcp_servers.iter().flat_map(|server| {
            self.seen.listings.get(&server.name).into_iter().flatten().map(|(tool, read_only)| {
                let mut name = format!("{}__{tool}", server.name)
                    .replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
                name.truncate(64);
                Tool { name, source: Source::Mcp, read_only: *read_only }
            })
        });
        let of_turn = self.state.turn.iter().flat_map(|turn| &turn.options.client_tools);
        built_in
            .chain(agent.client_tools.iter().map(client))
            .chain(served)
            .chain(of_turn.map(client))
    }

    fn can_work(&self, name: &str) -> bool {
        let environment = &self.state.environment;
        let mode = environment.network.as_ref().map(|network| network.mode());
        let has_network = matches!(mode, Some(NetworkMode::Limited | NetworkMode::Open));
        match name {
            "web_fetch" => has_network,
            "web_search" => has_network && !environment.search_url.is_empty(),
            "update_goal" => self.seen.has_had_goal,
            "load_skill" => !self.state.created.skills.is_empty(),
            "memory_search" | "memory_save" | "memory_forget" => self.state.agent.memory.is_some(),
            _ => true,
        }
    }

    fn is_on(&self, tool: &Tool) -> bool {
        let toolset = self.state.agent.toolset.as_ref();
        let by_default = match tool.name.as_str() {
            _ if tool.source != Source::BuiltIn => true,
            "ask_user" => false,
            "update_goal" | "load_skill" | "memory_search" | "memory_save" | "memory_forget" => {
                true
            }
            _ => toolset.is_some_and(|toolset| toolset.default_enabled.unwrap_or(true)),
        };
        let switch = if tool.name == "check_agent" { "spawn_agent" } else { &tool.name };
        let enabled = |name| self.chosen(name)?.enabled;
        enabled(&tool.name).or(enabled(switch)).unwrap_or(by_default) && self.is_allowed(switch)
    }

    fn is_allowed(&self, name: &str) -> bool {
        let lists = |allowed: &[String]| {
            allowed
                .iter()
                .any(|pattern| pattern.is_empty() || WildMatch::new(pattern).matches(name))
        };
        let of_turn = self.state.turn.as_ref().map_or(&[][..], |turn| &turn.options.allowed_tools);
        let by_turn = of_turn.is_empty() || lists(of_turn) || name == "update_goal";
        let by_speaker = self.speaker().is_none_or(|speaker| {
            lists(&speaker.tools)
                || speaker.required_tool.as_ref().is_some_and(|it| it.name == name)
        });
        let parent = self.state.created.parent.as_ref();
        let by_parent = name == "load_skill" || parent.is_none_or(|it| lists(&it.allowed_tools));
        by_turn && by_speaker && by_parent
    }

    fn chosen(&self, name: &str) -> Option<&'a ToolOverride> {
        self.state.agent.toolset.as_ref()?.overrides.iter().find(|chosen| chosen.name == name)
    }

    fn speaker(&self) -> Option<&'a Participant> {
        let all = &self.state.turn.as_ref()?.options.round_robin.as_ref()?.participants;
        all.get(self.seen.speeches.checked_sub(1)?.checked_rem(all.len())?)
    }
}

fn object(json: &str) -> Option<Map<String, Value>> {
    let json = if json.trim().is_empty() { "null" } else { json.trim() };
    Some(serde_json::from_str::<Option<_>>(json).ok()?.unwrap_or_default())
}
