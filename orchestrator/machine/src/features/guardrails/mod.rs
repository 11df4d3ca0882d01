//! Guardrails: the agent's patterns, which block or rewrite text on its way in or out.
//!
//! Input is screened before it is stored (see [`inbound`]), so a blocked text never reaches the log.
//! With output guardrails, the model's replies are held until the answer has passed them. A pattern
//! that does not compile blocks everything.

pub mod inbound;
mod patterns;
#[cfg(test)]
mod tests;

use self::patterns::Patterns;
use crate::command::SendMessage;
use crate::core::feature::{Blocked, OutputCheck};
use crate::core::{Feature, State};

pub(crate) struct Guardrails;

struct Input(Patterns);
struct Output(Patterns);

impl Feature for Guardrails {
    /// For a message that the server has not screened, such as a task from a parent session.
    fn screen_message(&self, state: &State, send: &mut SendMessage) {
        inbound::screen_message(&state.agent.input_guardrails, send, &[], Vec::new());
    }

    fn screen_input(&self, state: &State, text: String) -> Result<String, Blocked> {
        state.compiled.get(|| Input(Patterns::new(&state.agent.input_guardrails))).0.apply(text)
    }

    fn screen_output(&self, state: &State, text: String) -> Result<String, Blocked> {
        state.compiled.get(|| Output(Patterns::new(&state.agent.output_guardrails))).0.apply(text)
    }

    fn output_check(&self, state: &State) -> OutputCheck {
        if state.agent.output_guardrails.is_empty() {
            OutputCheck::None
        } else {
            OutputCheck::Local
        }
    }
}
