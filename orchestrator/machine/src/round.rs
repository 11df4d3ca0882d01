//! RoundRobinResult-robin turns: participants share the transcript and speak in order. Each is a context epoch
//! of its own, and reads the others' words as messages under their names.

use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    Message, Participant, Role, RoundEnd, RoundMode, RoundRobin, RoundRobinResult, Speech,
    SpeechStarted, StopReason,
};

use crate::seams::{Ruling, notice};
use crate::turn::{Turn, stop};
use crate::{State, block, settings, text_of};

const MAX_SPEECHES: i32 = 3;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Floor {
    speeches: Vec<Speech>,
    is_taken: bool,
    pub called_required_tool: bool,
}

impl Floor {
    pub fn apply(&mut self, kind: &Kind) {
        match kind {
            Kind::SpeechStarted(_) => (self.is_taken, self.called_required_tool) = (true, false),
            Kind::SpeechEnded(speech) => {
                self.speeches.push(speech.clone());
                self.is_taken = false;
            }
            _ => {}
        }
    }

    fn next<'a>(&self, round: &'a RoundRobin) -> Option<&'a Participant> {
        round.participants.get(self.speeches.len().checked_rem(round.participants.len())?)
    }

    fn end(&self, round: &RoundRobin) -> Option<RoundEnd> {
        if closes(&self.speeches.last()?.output, &round.closing_phrase) {
            return Some(RoundEnd::ClosingPhrase);
        }
        (self.speeches.len() as i32 >= round.max_speeches.unwrap_or(MAX_SPEECHES))
            .then_some(RoundEnd::Limit)
    }
}

impl Turn {
    pub fn speaker(&self) -> Option<&Participant> {
        self.floor.next(self.options.round_robin.as_ref().filter(|_| self.floor.is_taken)?)
    }

    pub fn round(&self) -> Option<RoundRobinResult> {
        let end = self.floor.end(self.options.round_robin.as_ref()?).unwrap_or(RoundEnd::Stopped);
        Some(RoundRobinResult { speeches: self.floor.speeches.clone(), end: end.into() })
    }
}

/// Whether the phrase is the speech's last sentence, so that "not approved" is no approval.
fn closes(speech: &str, phrase: &str) -> bool {
    let bare = |text: &str| {
        text.trim_matches(|c: char| c.is_whitespace() || ".!*_`'\"".contains(c)).to_lowercase()
    };
    let phrase = bare(phrase);
    let is_break = |before: &str| {
        !before.trim_end_matches([' ', '*', '_', '`', '"']).ends_with(char::is_alphanumeric)
    };
    !phrase.is_empty() && bare(speech).strip_suffix(&phrase).is_some_and(is_break)
}

pub fn give_floor(state: &State, turn: &Turn) -> Ruling {
    let floor = &turn.floor;
    let round = turn
        .options
        .round_robin
        .as_ref()
        .filter(|round| !floor.is_taken && floor.end(round).is_none());
    let Some(next) = round.and_then(|round| floor.next(round)) else { return Ruling::Pass };
    let model = Some(settings::instead(next.model.clone(), &turn.own_model));
    let started = Kind::SpeechStarted(SpeechStarted { agent_id: next.agent_id.clone(), model });
    let cue = match floor.speeches.last() {
        Some(last) if turn.answer.is_tool_result => {
            Some(format!("{}: {}", last.agent_id, last.output))
        }
        // A request must not end with the speaker's own words.
        _ => view(state.conversation.messages(), &next.agent_id)
            .last()
            .filter(|last| last.role() == Role::Assistant)
            .map(|_| format!("It is {}'s turn to speak.", next.agent_id)),
    };
    let cue = cue.map(|text| notice("round", text));
    Ruling::Emit([started].into_iter().chain(cue).collect())
}

pub fn require_tool(_: &State, turn: &Turn) -> Ruling {
    let is_strict =
        turn.options.round_robin.as_ref().is_some_and(|round| round.mode() == RoundMode::Strict);
    match turn.speaker().filter(|_| is_strict && !turn.floor.called_required_tool) {
        Some(Participant { agent_id, required_tool: Some(tool), .. }) => {
            let error = format!(
                "the participant {agent_id:?} did not run its required tool {:?}",
                tool.name
            );
            Ruling::Emit(vec![stop(StopReason::PolicyViolation, error)])
        }
        _ => Ruling::Pass,
    }
}

pub fn end_speech(_: &State, turn: &Turn) -> Ruling {
    let Some(speaker) = turn.speaker() else { return Ruling::Pass };
    Ruling::Emit(vec![Kind::SpeechEnded(Speech {
        agent_id: speaker.agent_id.clone(),
        output: turn.answer.text.clone(),
        called_required_tool: turn.floor.called_required_tool,
    })])
}

pub fn section(_: &State, turn: &Turn) -> Option<String> {
    let (speaker, round) = turn.speaker().zip(turn.options.round_robin.as_ref())?;
    let names: Vec<&str> = round.participants.iter().map(|one| one.agent_id.as_str()).collect();
    let mut text = format!(
        "You are {}, one of these participants, who speak in turn: {}. The others' words come under their names. Speak only for yourself.",
        speaker.agent_id,
        names.join(", ")
    );
    if !round.closing_phrase.trim().is_empty() {
        text += &format!(
            " To end the discussion, put {:?} alone on your last line.",
            round.closing_phrase.trim()
        );
    }
    if let Some(tool) = &speaker.required_tool {
        text += &format!(" Each time that you speak, call {} before you answer.", tool.name);
    }
    Some(format!("{text}\n\n{}", speaker.system_prompt).trim_end().into())
}

/// The conversation for `author`, without the others' calls and results.
pub fn view(messages: &[Arc<Message>], author: &str) -> Vec<Arc<Message>> {
    let mut is_own = true;
    let seen = |message: &Arc<Message>| match message.role() {
        Role::Assistant => {
            is_own = message.author == author;
            if is_own {
                return Some(message.clone());
            }
            let words = Some(text_of(&message.content)).filter(|words| !words.trim().is_empty())?;
            let content = vec![block(Block::Text(format!("{}: {words}", message.author)))];
            Some(Arc::new(Message {
                role: Role::User.into(),
                content,
                author: message.author.clone(),
                ..**message
            }))
        }
        Role::Tool if !is_own => None,
        _ => Some(message.clone()),
    };
    messages.iter().filter_map(seen).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_last_sentence_that_is_the_phrase_closes() {
        for speech in ["APPROVED", "Fine work. approved!", "Good\n\n**APPROVED**\n"] {
            assert!(closes(speech, "Approved"), "{speech}");
        }
        for speech in ["NOT APPROVED", "not **approved**", "Disapproved.", "Approved if you cut it"]
        {
            assert!(!closes(speech, "Approved"), "{speech}");
        }
        assert!(!closes("Anything.", " "));
    }
}
