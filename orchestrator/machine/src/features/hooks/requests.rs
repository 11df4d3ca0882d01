//! What a hook is sent. The subject is captured when the call is logged, so that a retry sends the
//! same request even if the subject has changed or gone since.

use berth_api::v1::{
    DecideRequest, Event, HookCalled, HookCaller, HookPoint, ObserveRequest, ToolCall, ToolResult,
};
use serde_json::Value;

use super::{Key, Work, observers};
use crate::core::calls::Stage;
use crate::core::tools::parse_arguments;
use crate::core::{EffectId, State, text_of};
use crate::projection;

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    /// A message or an answer.
    Text(String),
    Tool(Box<ToolCall>, Option<ToolResult>),
    Observed(Box<Event>),
}

impl Subject {
    pub(super) fn capture(state: &mut State, key: &Key, called: &HookCalled) -> Option<Self> {
        Some(match key.point {
            HookPoint::Input => {
                Self::Text(text_of(&state.session.queue.get(&key.subject)?.content))
            }
            HookPoint::Output | HookPoint::Completion => {
                Self::Text(state.turn.as_ref()?.answer.text.clone())
            }
            HookPoint::BeforeTool | HookPoint::AfterTool => {
                let open = state.open_call(&key.subject)?;
                let mut call = open.call.clone();
                if !called.arguments_json.is_empty() {
                    call.arguments_json = called.arguments_json.clone();
                }
                let result = match &open.stage {
                    Stage::Returned(held) => held.result.clone(),
                    _ => None,
                };
                Self::Tool(Box::new(call), result)
            }
            _ => Self::Observed(Box::new(observers::dequeue(state, key)?)),
        })
    }

    pub fn is_observed(&self) -> bool {
        matches!(self, Self::Observed(_))
    }

    pub(super) fn work(&self, state: &State, id: EffectId, key: &Key) -> Option<Work> {
        let hook = state.agent.hooks.iter().find(|hook| hook.name == key.hook)?.clone();
        let mut request = decide_request(state, id, key.point);
        match self.clone() {
            Self::Text(text) => request.text = text,
            Self::Tool(mut call, result) => {
                // A hook gets compact JSON, however the model spaced it.
                if let Ok(arguments) = parse_arguments(&call.arguments_json) {
                    call.arguments_json = Value::Object(arguments).to_string();
                }
                request.tool_call = Some(*call);
                request.tool_result = result;
            }
            Self::Observed(event) => {
                let event = Some(projection::for_clients(*event));
                let request = Box::new(ObserveRequest { caller: request.caller, event });
                return Some(Work::Observe { hook, request });
            }
        }
        Some(Work::Decide { hook, request: Box::new(request) })
    }
}

/// A request that has no subject yet.
pub fn decide_request(state: &State, id: EffectId, point: HookPoint) -> DecideRequest {
    let caller = HookCaller {
        request_id: format!("{}-{}", state.id, id.0),
        session_id: state.created.session_id.clone(),
        agent_id: state.agent.agent_id.clone(),
        labels: state.created.labels.clone(),
        ..Default::default()
    };
    DecideRequest { caller: Some(caller), point: point.into(), ..Default::default() }
}
