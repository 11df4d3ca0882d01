//! One tool: its definition, where its calls go, and how the core must treat them.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_api::v1::{ToolDefinition, ToolOverride};
use serde::Deserialize;
use serde_json::Value;

use super::arguments::{self, ArgumentError};
use super::{Invocation, SandboxTool, coercion};
use crate::core::calls::Call;
use crate::core::derived::Cached;
use crate::core::patterns::{self, Schema, SchemaError};
use crate::core::{Events, State, Turn, Work};

#[derive(Clone)]
pub struct Tool {
    pub(crate) definition: ToolDefinition,
    pub(crate) source: Source,
    /// Its place among the built-in tools. `None` for a tool that a user or a server defines.
    pub(crate) position: Option<u32>,
    pub(crate) enabled: Enabled,
    /// A tool that this one accompanies. Allowing or enabling that one covers this one too.
    pub(crate) companion_of: Option<&'static str>,
    /// The name that an earlier release gave it. Rules written for that name still apply to it.
    pub(crate) former_name: Option<String>,
    /// Its name without the hash that sets it apart. Other tools may have the same.
    pub(crate) unhashed_name: Option<String>,
    /// Its name before that was changed to suit the providers. An override may use either.
    pub(crate) original_name: Option<String>,
    /// Each call waits for a person's approval.
    pub(crate) requires_approval: bool,
    /// It changes nothing, so it can run beside other such calls and be repeated after a crash.
    pub(crate) read_only: bool,
    /// Another session does its work, and nothing runs here meanwhile.
    pub(crate) delegates: bool,
    /// Its arguments are prose that is stored or shown, so secrets in them stay masked.
    pub(crate) takes_masked_arguments: bool,
    /// Its result is of no use in part, so only the context window limits it.
    pub(crate) needs_full_result: bool,
    /// A turn's `allowed_tools` does not remove it.
    pub(crate) ignores_turn_list: bool,
    /// A session may have it even if the session that started it does not.
    pub(crate) ignores_parent_list: bool,
    /// A provider has rejected its schema, so the model is shown that in the description.
    pub(crate) has_rejected_schema: bool,
    /// The agent's override for it.
    pub(crate) settings: ToolOverride,
    pub(crate) schema: Cached<Arc<Result<Schema, SchemaError>>>,
    pub(crate) schema_json: Cached<Arc<Value>>,
}

#[derive(Clone)]
pub(crate) enum Source {
    Sandbox(SandboxTool),
    Client,
    Feature(Arc<dyn Handler>),
}

/// Whether a tool is on when the agent has no override for it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Enabled {
    Always,
    /// If the agent's toolset turns on tools by default.
    WithToolset,
    OnRequest,
}

/// Runs the calls to a feature's tool. A call that has passed the gate is prepared and logged as
/// started. It then needs either [`Self::work`] or [`Self::answer`].
#[allow(unused_variables, reason = "the names document the parameters")]
pub(crate) trait Handler: Send + Sync {
    /// Whether the tool can work in this session.
    fn is_available(&self, state: &State, tool: &str) -> bool {
        true
    }

    /// Checks a call's arguments. By default, against the tool's schema.
    fn check(&self, tool: &Tool, arguments: &Value) -> Result<(), ArgumentError> {
        tool.check_schema(arguments)
    }

    /// Whether the sandbox must be running before a call starts.
    fn needs_sandbox(&self) -> bool {
        false
    }

    /// Decides whether the call can start now.
    fn prepare(&self, state: &State, turn: &Turn, call: &Call) -> Prepared {
        Prepared::Ready(Vec::new())
    }

    /// The effect that runs a started call. It must end as `EffectResult::ToolEnded`.
    fn work(&self, state: &State, turn: &Turn, call: &Call) -> Option<Work> {
        None
    }

    /// For a call that needs no effect: the events that move it on, or `None` while it waits. They
    /// end with its result, from [`Call::finish`].
    fn answer(&self, state: &State, turn: &Turn, call: &Call) -> Option<Events> {
        None
    }

    /// What the feature must remember of a call that succeeded. It is logged with the result, where
    /// clients do not see it, and `apply` reads it with [`State::record_of`]. It must hold no secret.
    fn record(&self, state: &State, call: &Call) -> Option<String> {
        None
    }
}

pub(crate) enum Prepared {
    /// The call starts, and these events follow its start.
    Ready(Events),
    /// These events must come first; none if they are under way.
    Wait(Events),
    /// The call cannot work, and the model is given this text.
    Refused(String),
}

/// The contents of a `tools.json`: for each name, a `description`, a `schema` and a `position`.
///
/// The model is shown tools by position. Changing their order would invalidate the prompt cache of
/// every stored session, so a new tool takes a position after the others.
pub(crate) struct Definitions(BTreeMap<String, (u32, ToolDefinition)>);

impl Definitions {
    pub fn parse(json: &'static str) -> Self {
        #[derive(Deserialize)]
        struct Written {
            position: u32,
            description: String,
            schema: Value,
        }
        let all: BTreeMap<String, Written> =
            serde_json::from_str(json).expect("tools.json is valid");
        let define = |(name, Written { position, description, schema }): (String, Written)| {
            let input_schema_json = schema.to_string();
            (name.clone(), (position, ToolDefinition { name, description, input_schema_json }))
        };
        Self(all.into_iter().map(define).collect())
    }

    pub fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    /// The tool `name`, which comes with the agent's toolset.
    pub fn tool(&self, name: &str, source: Source) -> Tool {
        let (position, definition) = self.0[name].clone();
        Tool {
            position: Some(position),
            enabled: Enabled::WithToolset,
            ..Tool::external(definition, source)
        }
    }
}

impl Source {
    pub fn handler(handler: impl Handler + 'static) -> Self {
        Self::Feature(Arc::new(handler))
    }
}

impl Tool {
    /// A tool that a user or a server defines.
    pub(crate) fn external(definition: ToolDefinition, source: Source) -> Self {
        Self {
            definition,
            source,
            position: None,
            enabled: Enabled::Always,
            companion_of: None,
            former_name: None,
            unhashed_name: None,
            original_name: None,
            requires_approval: false,
            read_only: false,
            delegates: false,
            takes_masked_arguments: false,
            needs_full_result: false,
            ignores_turn_list: false,
            ignores_parent_list: false,
            has_rejected_schema: false,
            settings: ToolOverride::default(),
            schema: Cached::default(),
            schema_json: Cached::default(),
        }
    }

    pub fn name(&self) -> &str {
        &self.definition.name
    }

    pub fn definition(&self) -> &ToolDefinition {
        &self.definition
    }

    /// The name that a list of allowed tools must cover.
    pub(crate) fn listed_as(&self) -> &str {
        self.companion_of.unwrap_or(self.name())
    }

    pub(crate) fn is_listed(&self, patterns: &[String]) -> bool {
        let covers = |pattern| patterns::names(pattern, self.listed_as()) || self.was(pattern);
        patterns.iter().map(String::as_str).any(covers)
    }

    /// Whether `pattern` covers the tool's former name.
    pub(super) fn was(&self, pattern: &str) -> bool {
        self.former_name.as_ref().is_some_and(|name| patterns::names(pattern, name))
    }

    pub(crate) fn sandbox_tool(&self) -> Option<SandboxTool> {
        match self.source {
            Source::Sandbox(tool) => Some(tool),
            Source::Client | Source::Feature(_) => None,
        }
    }

    pub(crate) fn needs_sandbox(&self) -> bool {
        match &self.source {
            Source::Sandbox(_) => true,
            Source::Client => false,
            Source::Feature(handler) => handler.needs_sandbox(),
        }
    }

    /// The model's arguments with pins and caps applied, if they fit the tool.
    pub(crate) fn arguments(&self, json: &str) -> Result<Value, ArgumentError> {
        let value = self.constrained(json)?;
        // Any other tool is given every argument, and its schema says which it allows.
        if self.position.is_some() {
            coercion::check_known(&value, self.schema_json()).map_err(ArgumentError::Unknown)?;
        }
        if self.sandbox_tool() == Some(SandboxTool::Bash) {
            super::bash::check_pins(&value, &self.settings)?;
        }
        match &self.source {
            Source::Sandbox(tool) => _ = Invocation::parse(*tool, &value)?,
            Source::Client => self.check_schema(&value)?,
            Source::Feature(handler) => handler.check(self, &value)?,
        }
        Ok(value)
    }

    /// The model's arguments with pins and caps applied, whether or not they fit the tool.
    pub(crate) fn constrained(&self, json: &str) -> Result<Value, ArgumentError> {
        let mut object = arguments::parse(json)?;
        coercion::coerce(&mut object, self.schema_json());
        arguments::constrain(&mut object, &self.settings);
        if self.sandbox_tool() == Some(SandboxTool::Bash) {
            super::bash::unpin_for_job(&mut object, &self.settings);
            super::bash::imply_background(&mut object, &self.settings);
        }
        Ok(Value::Object(object))
    }

    /// The definition without the arguments that the agent has pinned.
    pub(super) fn shown(&self) -> ToolDefinition {
        let mut definition = self.definition.clone();
        let pinned = arguments::parse(&self.settings.pinned_arguments_json).unwrap_or_default();
        if !pinned.is_empty()
            && let Ok(mut schema) = serde_json::from_str(&definition.input_schema_json)
        {
            arguments::hide(&mut schema, &pinned);
            definition.input_schema_json = Value::Object(schema).to_string();
        }
        definition
    }

    fn schema_json(&self) -> &Value {
        let json = &self.definition.input_schema_json;
        self.schema_json.get(|| Arc::new(serde_json::from_str(json).unwrap_or_default()))
    }

    fn check_schema(&self, arguments: &Value) -> Result<(), ArgumentError> {
        let compile = || Arc::new(patterns::schema(&self.definition.input_schema_json));
        patterns::fits(self.schema.get(compile), arguments).map_err(ArgumentError::Mismatch)
    }
}
