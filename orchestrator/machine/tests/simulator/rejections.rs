//! A provider that rejects some of what its own model has written, for as long as that is sent, and
//! now and then every request of a turn.

use berth_api::v1::content_block::Block;
use berth_api::v1::{MessagePart, ModelCallFailed, ModelFailure, RequestRejection};
use berth_machine::{EffectResult, Prompt};

use crate::world::World;

/// No request that has this text is accepted.
pub const POISON: &str = "poison";
pub const POISONED: &str = "the history is poisoned";

/// What the provider sees in a request.
#[derive(Default)]
pub struct Inspection {
    turn: i32,
    poisoned: Vec<MessagePart>,
    tool: Option<String>,
}

impl Inspection {
    pub fn of(prompt: &Prompt) -> Self {
        let mut poisoned = Vec::new();
        for message in &prompt.messages {
            for (block, part) in (0..).zip(&message.content) {
                if matches!(&part.block, Some(Block::Text(text)) if text == POISON) {
                    let (sequence, author) = (message.sequence, message.author.clone());
                    poisoned.push(MessagePart { sequence, author, block, image: None });
                }
            }
        }
        let turn = prompt.messages.iter().map(|message| message.turn).max().unwrap_or_default();
        Self { turn, poisoned, tool: prompt.context.tools.last().map(|tool| tool.name.clone()) }
    }

    pub fn rejection(&self, world: &mut World) -> Option<EffectResult> {
        if world.risk(0.01) {
            world.rejected_turn = Some(self.turn);
        }
        let mut rejection = RequestRejection::default();
        let error = if world.rejected_turn == Some(self.turn) {
            if world.chance(0.1) {
                rejection.tools.extend(self.tool.clone());
            }
            "nothing is accepted"
        } else if self.poisoned.is_empty() {
            return None;
        } else {
            if world.chance(0.3) {
                rejection.parts.clone_from(&self.poisoned);
            }
            POISONED
        };
        Some(EffectResult::ModelFailed(ModelCallFailed {
            failure: ModelFailure::Rejected.into(),
            error: error.into(),
            rejection: Some(rejection),
            ..Default::default()
        }))
    }
}
