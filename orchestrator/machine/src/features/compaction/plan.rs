//! Chooses where to cut a conversation.

use std::sync::Arc;

use berth_api::v1::{Message, Role};

use crate::core::context::size;

/// The messages before the tail that is to stay. A cut never separates a call from its results.
///
/// The tail holds at most `keep` tokens. The last reply with its results, or the last message,
/// stays even so, unless it holds over `most`.
pub fn head(messages: &[Arc<Message>], keep: i64, most: i64) -> &[Arc<Message>] {
    let (mut cut, mut tokens) = (messages.len(), 0);
    for (index, message) in messages.iter().enumerate().rev() {
        tokens += size::of_message(message);
        if tokens > if cut == messages.len() { most } else { keep } {
            break;
        }
        // A notice that went ahead of a message has that message's sequence.
        let is_tied = index > 0 && messages[index - 1].sequence == message.sequence;
        if message.role() != Role::Tool && !is_tied {
            cut = index;
        }
    }
    &messages[..cut]
}

#[cfg(test)]
mod tests {
    use berth_api::v1::content_block::Block;

    use super::*;
    use crate::core::block;

    #[test]
    fn a_cut_between_the_results_of_parallel_calls_moves() {
        use Role::{Assistant, Tool, User};
        let messages: Vec<_> = (1..)
            .zip([User, Assistant, Tool, Tool, Tool, Assistant, Tool])
            .map(|(sequence, role)| {
                let content = vec![block(Block::Text("x".repeat(276)))];
                Arc::new(Message { role: role.into(), sequence, content, ..Default::default() })
            })
            .collect();
        let cuts = [0, 300, 500, 600, 700].map(|keep| head(&messages, keep, 1_000).len());
        assert_eq!(cuts, [5, 5, 5, 1, 0]);
        assert_eq!(head(&messages, 0, 199).len(), 7);
    }
}
