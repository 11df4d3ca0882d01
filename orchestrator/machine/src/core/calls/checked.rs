//! A call whose tool exists and whose arguments fit it.

use berth_api::v1::ToolOutcome;
use berth_api::v1::event::Kind;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::OpenCall;
use super::finish::{ToolOutput, returned};
use crate::core::tools::{ArgumentError, Invocation, Tool, typed};
use crate::core::workspace::Boot;
use crate::core::{State, Turn};

pub struct Call<'a> {
    pub open: &'a OpenCall,
    pub tool: &'a Tool,
    /// With pins and caps applied, and secrets masked. Only these may be logged or shown.
    pub masked: Value,
}

/// Why a call cannot run. The message is for the model, and quotes no secret.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error(
        "Not run: your reply reached its length limit and the arguments were cut off. Do the work in smaller calls."
    )]
    CutOff,
    #[error("The tool {name:?} does not exist. Your tools are: [{}].", .tools.join(", "))]
    UnknownTool { name: String, tools: Vec<String> },
    #[error(
        "Not run: its arguments are encrypted under a key that this server lacks. Make the call again."
    )]
    MissingKey,
    #[error("Not run: an argument that holds a secret does not fit the tool.")]
    InvalidSecret,
    #[error("Not run: {0}.")]
    Arguments(#[from] ArgumentError),
}

impl<'a> Call<'a> {
    pub fn check(state: &State, turn: &'a Turn, open: &'a OpenCall) -> Result<Self, CallError> {
        if open.call.incomplete {
            return Err(CallError::CutOff);
        }
        let reachable = || turn.catalog(state).reachable(open.parent.is_some());
        let Some(tool) = reachable().find(|tool| tool.name() == open.call.name) else {
            let tools = reachable().map(|tool| tool.name().into()).collect();
            return Err(CallError::UnknownTool { name: open.call.name.clone(), tools });
        };
        let json = &open.call.arguments_json;
        // It is the arguments that the tool will get that must fit. `exact` checks the others.
        let masked = if open.is_sealed() && !tool.takes_masked_arguments {
            tool.constrained(json)?
        } else {
            tool.arguments(json)?
        };
        Ok(Self { open, tool, masked })
    }

    /// The arguments as their author wrote them, with pins and caps applied. They may hold secrets.
    pub fn exact(&self) -> Result<Value, CallError> {
        if !self.open.is_sealed() {
            return Ok(self.masked.clone());
        }
        let written = self.open.written().ok_or(CallError::MissingKey)?;
        self.tool.arguments(written).map_err(|_may_quote_a_secret| {
            let masked = self.tool.arguments(&self.open.call.arguments_json);
            masked.map_or_else(CallError::Arguments, |_| CallError::InvalidSecret)
        })
    }

    /// The masked arguments, as the variant of `T` that has the tool's name.
    pub fn parse_masked<T: DeserializeOwned>(&self) -> Option<T> {
        typed(self.tool.name(), &self.masked).ok()
    }

    /// The exact arguments, as the variant of `T` that has the tool's name.
    pub fn parse_exact<T: DeserializeOwned>(&self) -> Option<T> {
        typed(self.tool.name(), &self.exact().ok()?).ok()
    }

    /// The masked arguments of a call to a sandbox tool.
    pub fn invocation(&self) -> Option<Invocation> {
        Invocation::parse(self.tool.sandbox_tool()?, &self.masked).ok()
    }

    pub fn id(&self) -> &'a str {
        &self.open.call.call_id
    }

    /// An id that stays the same however often a started call's work is tried.
    pub fn execution_id(&self) -> Option<&'a str> {
        Some(&self.open.run()?.execution_id)
    }

    /// The boot of the sandbox that a started call runs on, if it needs one.
    pub fn boot(&self) -> Option<&'a Boot> {
        self.open.run()?.boot.as_ref()
    }

    /// The event that gives the call its result.
    pub fn finish(&self, state: &State, outcome: ToolOutcome, output: ToolOutput) -> Kind {
        returned(state, self.open, outcome, output)
    }
}
