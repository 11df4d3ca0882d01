//! Context epochs. The model, system prompt and tools are logged and stay fixed for an epoch, so
//! that each request starts with the one before: prompt caches and signed reasoning need that.

use std::sync::Arc;

use berth_api::v1::event::Kind;
use berth_api::v1::{ContextOpened, StopReason};
use prost::Message;

use crate::seams::{self, Ruling};
use crate::turn::{Turn, stop};
use crate::{EffectId, State};

const BYTES_PER_TOKEN: usize = 4;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Context {
    pub opened: Arc<ContextOpened>,
    pub sequence: i64,
    /// The size of the last request and its reply, as the provider counted it.
    counted_tokens: i64,
    counted_sequence: i64,
}

impl Context {
    pub fn apply(&mut self, kind: &Kind, id: EffectId) {
        match kind {
            Kind::ContextOpened(opened) => {
                *self =
                    Self { opened: Arc::new(opened.clone()), sequence: id.0, ..Self::default() };
            }
            Kind::ModelCallFinished(reply) => {
                let tokens = crate::model::tokens(reply.usage.unwrap_or_default());
                if tokens > 0 {
                    (self.counted_tokens, self.counted_sequence) = (tokens, id.0);
                }
            }
            _ => {}
        }
    }
}

/// Opens an epoch when a turn needs another model, prompt or set of tools than the last.
pub fn open(state: &State, turn: &Turn) -> Ruling {
    if turn.steps > 0 {
        return Ruling::Pass;
    }
    let sections: Vec<String> =
        seams::PROMPT.iter().filter_map(|section| section(state, turn)).collect();
    let wanted = ContextOpened {
        model: turn.model.name.clone(),
        system_prompt: sections.join("\n\n"),
        tools: turn.catalog.definitions(),
    };
    if wanted == *state.context.opened {
        Ruling::Pass
    } else {
        Ruling::Emit(vec![Kind::ContextOpened(wanted)])
    }
}

/// Some servers silently cut a request that is too long, so a known window is checked here.
pub fn fits_window(state: &State, turn: &Turn) -> Ruling {
    let Some(window) = turn.model.context_window else { return Ruling::Pass };
    let tokens = estimated_tokens(state);
    if tokens < window.into() {
        return Ruling::Pass;
    }
    let error = format!(
        "the conversation holds about {tokens} tokens and the model {window}; start a new session or use a larger model"
    );
    Ruling::Emit(vec![stop(StopReason::ContextOverflow, error)])
}

fn estimated_tokens(state: &State) -> i64 {
    let context = &state.context;
    let uncounted = state
        .conversation
        .messages()
        .iter()
        .rev()
        .take_while(|message| message.sequence > context.counted_sequence);
    let preamble = if context.counted_sequence == 0 { context.opened.encoded_len() } else { 0 };
    let bytes = preamble + uncounted.map(|message| message.encoded_len()).sum::<usize>();
    context.counted_tokens.saturating_add((bytes / BYTES_PER_TOKEN) as i64)
}

pub fn sandbox_section(_: &State, turn: &Turn) -> Option<String> {
    turn.catalog.uses_sandbox().then(|| include_str!("context.txt").trim_end().to_owned())
}

pub fn agent_section(state: &State, _: &Turn) -> Option<String> {
    Some(state.agent.system_prompt.clone()).filter(|prompt| !prompt.trim().is_empty())
}
