//! The layers of the system prompt. Their order is in [`crate::seams::PROMPT`].

use crate::State;
use crate::turn::Turn;

pub fn base(_: &State, turn: &Turn) -> Option<String> {
    unless_blank(include_str!("base.txt")).filter(|_| turn.catalog.uses_sandbox())
}

pub fn behaviour(_: &State, turn: &Turn) -> Option<String> {
    unless_blank(include_str!("behaviour.txt")).filter(|_| has_tools(turn))
}

pub fn language(state: &State, _: &Turn) -> Option<String> {
    unless_blank(&state.agent.language).map(|language| format!("Answer in {language}."))
}

pub fn results_are_data(_: &State, turn: &Turn) -> Option<String> {
    unless_blank(include_str!("data.txt")).filter(|_| has_tools(turn))
}

pub fn stand_ins(_: &State, turn: &Turn) -> Option<String> {
    unless_blank(crate::stand_in::EXPLANATION).filter(|_| has_tools(turn))
}

pub fn knowledge(state: &State, _: &Turn) -> Option<String> {
    unless_blank(&state.created.knowledge)
}

pub fn agent(state: &State, _: &Turn) -> Option<String> {
    unless_blank(&state.agent.system_prompt)
}

pub fn has_tools(turn: &Turn) -> bool {
    turn.catalog.reachable(false).next().is_some()
}

fn unless_blank(text: &str) -> Option<String> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(Into::into)
}
