//! Previews the next request, by running the real rules on a copy of the session.

use std::collections::BTreeSet;

use berth_api::v1::event::Kind;
use berth_api::v1::{GetPromptResponse, Message};

use super::size;
use crate::command::SendMessage;
use crate::core::{State, Time, inbox};
use crate::projection;

impl State {
    /// An idle session is shown as it would answer `message`. `hidden` has what
    /// [`projection::held_message`] found in the log.
    pub fn preview(
        mut self,
        message: SendMessage,
        mut hidden: BTreeSet<i64>,
        now: Time,
    ) -> GetPromptResponse {
        let unlogged = &mut Vec::new();
        if !self.has_turns_to_run() {
            self.record(inbox::receive(&self, message), now, unlogged);
        }
        self.run(now, unlogged, |kind| !matches!(kind, Kind::ModelCallStarted(_)));
        // A rule that waits for an effect may have come first.
        if let Some(opened) = self.turn.as_ref().and_then(|turn| super::open(&self, turn)) {
            self.record(opened, now, unlogged);
        }
        hidden.extend(unlogged.iter().filter_map(projection::held_message));
        let prompt = self.prompt();
        let mut messages = Vec::from_iter(prompt.messages.iter().map(|it| Message::clone(it)));
        for message in messages.iter_mut().filter(|message| hidden.contains(&message.sequence)) {
            projection::withhold(&mut message.content);
        }
        GetPromptResponse {
            tokens: Some(size::of_request(&self, &prompt.settings)),
            model: Some(prompt.settings),
            system_prompt: prompt.context.system_prompt.clone(),
            tools: prompt.context.tools.clone(),
            messages,
        }
    }
}
