//! The questions that a server has sent over a connection and that have no answer yet.
//!
//! Before revision 2026-07-28 a question is a request of the server's, which does not say what call
//! it is for. Any call in flight may therefore claim it. If that call ends first, another does.

use std::sync::Arc;

use serde_json::Value;
use tokio::sync::{oneshot, watch};

use super::prompt::{self, Prompt};

/// One for each call that can be in flight.
const MAX_OPEN: usize = 16;

#[derive(Default)]
pub struct Questions(watch::Sender<Board>);

#[derive(Default)]
struct Board {
    calls: usize,
    unclaimed: Vec<Question>,
}

struct Question {
    prompt: Prompt,
    reply: oneshot::Sender<Value>,
}

/// Held by each call in flight.
pub struct Listener {
    questions: Arc<Questions>,
    claimed: Option<Question>,
}

impl Questions {
    /// Waits for the answer. A question that no call can take to a client is dismissed.
    pub async fn ask(&self, prompt: Prompt) -> Value {
        let (reply, answer) = oneshot::channel();
        self.0.send_modify(|board| {
            if board.calls > 0 && board.unclaimed.len() < MAX_OPEN {
                board.unclaimed.push(Question { prompt, reply });
            }
        });
        answer.await.unwrap_or_else(|_| prompt::dismissal())
    }

    pub fn listen(self: &Arc<Self>) -> Listener {
        self.0.send_modify(|board| board.calls += 1);
        Listener { questions: self.clone(), claimed: None }
    }
}

impl Listener {
    /// Claims the next question, once the last one is answered or the server has withdrawn it.
    /// Cancel-safe.
    pub async fn next(&mut self) -> Prompt {
        if let Some(question) = &mut self.claimed {
            question.reply.closed().await;
        }
        let board = &self.questions.0;
        let mut changes = board.subscribe();
        loop {
            let mut first = None;
            board.send_if_modified(|board| {
                board.unclaimed.retain(|question| !question.reply.is_closed());
                first = (!board.unclaimed.is_empty()).then(|| board.unclaimed.remove(0));
                false
            });
            if let Some(question) = first {
                return self.claimed.insert(question).prompt.clone();
            }
            drop(changes.changed().await);
        }
    }

    pub fn answer(&mut self, response: Value) {
        if let Some(question) = self.claimed.take() {
            drop(question.reply.send(response));
        }
    }

    /// Dismisses the claimed question, so that no other call takes it up.
    pub fn dismiss(&mut self) {
        self.claimed = None;
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.questions.0.send_modify(|board| {
            board.calls -= 1;
            board.unclaimed.extend(self.claimed.take());
            if board.calls == 0 {
                board.unclaimed.clear();
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn a_question_passes_to_another_call_and_is_dismissed_when_none_is_left() {
        let questions = Arc::new(Questions::default());
        assert_eq!(questions.ask(Prompt::default()).await, prompt::dismissal());

        let (mut first, mut second) = (questions.listen(), questions.listen());
        let mut answer = questions.ask(Prompt::default()).boxed();
        assert!((&mut answer).now_or_never().is_none());
        first.next().await;
        assert!(second.next().now_or_never().is_none());
        drop(first);
        second.next().await;
        second.answer(json!("yes"));
        assert_eq!(answer.await, "yes");

        let mut answer = questions.ask(Prompt::default()).boxed();
        assert!((&mut answer).now_or_never().is_none());
        drop(second);
        assert_eq!(answer.await, prompt::dismissal());
    }
}
