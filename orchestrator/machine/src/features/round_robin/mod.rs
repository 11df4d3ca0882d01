//! Round-robin turns: participants share one transcript and speak in order.
//!
//! Each speech is a context epoch of its own, with the participant's model, prompt and tools. A
//! participant reads the others' replies as messages under their names, without their tool calls.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{
    Message, ModelSettings, Participant, Role, RoundEnd, RoundMode, RoundRobin as Round,
    RoundRobinResult, Speech, SpeechStarted, StopReason, ToolOutcome, TurnOptions,
};

use crate::core::feature::Sections;
use crate::core::notice::notice;
use crate::core::slots::slot;
use crate::core::tools::{Tool, pin_beneath};
use crate::core::turn::stop;
use crate::core::{Boundary, Entry, Events, Feature, Ruling, State, Turn};
use crate::core::{block, settings, text_of};

const MAX_SPEECHES: i32 = 3;

pub(crate) struct RoundRobin;

#[derive(Clone, Debug, Default, PartialEq)]
struct Progress {
    speeches: Vec<Speech>,
    is_speaking: bool,
    called_required_tool: bool,
}
slot!(Progress, Turn);

/// Whether the conversation may have replies by more than one author.
#[derive(Clone, Debug, Default, PartialEq)]
struct HasHadRound(bool);
slot!(HasHadRound, Lineage);

impl Feature for RoundRobin {
    fn apply(&self, state: &mut State, entry: Entry) {
        match entry.kind {
            Kind::SpeechStarted(speech) => {
                let progress = state.get_mut::<Progress>();
                progress.is_speaking = true;
                progress.called_required_tool = false;
                *state.get_mut() = HasHadRound(true);
                if let Some(turn) = &mut state.turn {
                    turn.hand_to(speech.agent_id.clone(), speech.model.clone().unwrap_or_default());
                }
            }
            Kind::SpeechEnded(speech) => {
                let progress = state.get_mut::<Progress>();
                progress.speeches.push(speech.clone());
                progress.is_speaking = false;
                state.refresh_tools();
            }
            Kind::ToolCallFinished(finished) if finished.outcome() == ToolOutcome::Ran => {
                if let Some(required) = speaker(state).and_then(|it| it.required_tool.as_ref())
                    && let Some(result) = &finished.result
                    && state
                        .open_call(&result.call_id)
                        .is_some_and(|it| it.call.name == required.name)
                {
                    state.get_mut::<Progress>().called_required_tool = true;
                }
            }
            _ => {}
        }
    }

    fn annotate(&self, state: &State, kind: &mut Kind) {
        if let Kind::TurnEnded(result) = kind
            && let Some(round) = round(state)
        {
            let progress = state.get::<Progress>();
            let end = progress.end(round).unwrap_or(RoundEnd::Stopped).into();
            result.round = Some(RoundRobinResult { speeches: progress.speeches.clone(), end });
        }
    }

    fn other_models(&self, _: &State, options: &TurnOptions, models: &mut Vec<ModelSettings>) {
        let participants = options.round_robin.iter().flat_map(|round| &round.participants);
        models.extend(participants.filter_map(|it| it.model.clone()));
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        let Some(round) = &turn.options.round_robin else { return Ruling::Pass };
        match (at, speaker(state)) {
            (Boundary::PrepareStep | Boundary::AfterAnswer, None) => {
                start_speech(state, turn, round).into()
            }
            (Boundary::CheckAnswer, Some(speaker)) if round.mode() == RoundMode::Strict => {
                require_tool(state, speaker)
            }
            (Boundary::AfterAnswer, Some(speaker)) => {
                Ruling::Emit(vec![Kind::SpeechEnded(Speech {
                    agent_id: speaker.agent_id.clone(),
                    output: turn.answer.text.clone(),
                    called_required_tool: state.get::<Progress>().called_required_tool,
                })])
            }
            _ => Ruling::Pass,
        }
    }

    fn system_prompt(&self, state: &State, _: &Turn, sections: &mut Sections) {
        if let Some((round, speaker)) = round(state).zip(speaker(state)) {
            sections.closing.push(instructions(round, speaker));
        }
    }

    fn edit_request(&self, state: &State, messages: &mut Vec<Arc<Message>>) {
        if state.get::<HasHadRound>().0 {
            *messages = view(messages, state.author());
        }
    }

    fn restrict_tools(&self, state: &State, _: &Turn, tools: &mut Vec<Tool>) {
        let Some(speaker) = speaker(state) else { return };
        let required = speaker.required_tool.as_ref();
        tools.retain_mut(|tool| {
            if let Some(required) = required.filter(|required| required.name == tool.name()) {
                pin_beneath(&mut tool.settings, &required.arguments_json);
            }
            tool.is_listed(&speaker.tools)
                || required.is_some_and(|required| required.name == tool.listed_as())
        });
    }
}

impl Progress {
    fn next<'a>(&self, round: &'a Round) -> Option<&'a Participant> {
        round.participants.get(self.speeches.len().checked_rem(round.participants.len())?)
    }

    fn end(&self, round: &Round) -> Option<RoundEnd> {
        if closes(&self.speeches.last()?.output, &round.closing_phrase) {
            return Some(RoundEnd::ClosingPhrase);
        }
        (self.speeches.len() as i32 >= round.max_speeches.unwrap_or(MAX_SPEECHES))
            .then_some(RoundEnd::Limit)
    }
}

fn round(state: &State) -> Option<&Round> {
    state.turn.as_ref()?.options.round_robin.as_ref()
}

fn speaker(state: &State) -> Option<&Participant> {
    let round = round(state)?;
    let progress = state.get::<Progress>();
    if progress.is_speaking { progress.next(round) } else { None }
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

/// Starts the next speech, unless the round is over.
fn start_speech(state: &State, turn: &Turn, round: &Round) -> Option<Events> {
    let progress = state.get::<Progress>();
    if progress.end(round).is_some() {
        return None;
    }
    let next = progress.next(round)?;
    let model = Some(settings::instead(next.model.clone(), &turn.own_model));
    let started = Kind::SpeechStarted(SpeechStarted { agent_id: next.agent_id.clone(), model });
    let cue = match progress.speeches.last() {
        Some(last) if turn.answer.is_tool_result => {
            Some(format!("{}: {}", last.agent_id, last.output))
        }
        // A request must not end with the speaker's own words.
        _ => view(state.conversation.messages(), &next.agent_id)
            .last()
            .filter(|last| last.role() == Role::Assistant)
            .map(|_| format!("It is {}'s turn to speak.", next.agent_id)),
    };
    Some([started].into_iter().chain(cue.map(|text| notice("round", text))).collect())
}

fn require_tool(state: &State, speaker: &Participant) -> Ruling {
    match &speaker.required_tool {
        Some(tool) if !state.get::<Progress>().called_required_tool => {
            let error = format!(
                "the participant {:?} did not run its required tool {:?}",
                speaker.agent_id, tool.name
            );
            Ruling::Emit(vec![stop(StopReason::PolicyViolation, error)])
        }
        _ => Ruling::Pass,
    }
}

fn instructions(round: &Round, speaker: &Participant) -> String {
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
    format!("{text}\n\n{}", speaker.system_prompt)
}

/// The conversation for `author`, without the others' calls and results.
fn view(messages: &[Arc<Message>], author: &str) -> Vec<Arc<Message>> {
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
mod closing_tests {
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
