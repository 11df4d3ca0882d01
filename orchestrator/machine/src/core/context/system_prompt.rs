//! Builds the system prompt: Berth's own text first, then the features', then the agent's.

use crate::core::feature::Sections;
use crate::core::{State, Turn};

pub fn build(state: &State, turn: &Turn) -> String {
    let catalog = turn.catalog(state);
    let mut sections = Sections::default();
    if catalog.offers_tools() {
        sections.main.push(include_str!("behaviour.txt").into());
    }
    let language = state.agent.language.trim();
    if !language.is_empty() {
        sections.main.push(format!("Answer in {language}."));
    }
    if catalog.offers_tools() {
        sections.main.push(include_str!("data.txt").into());
    }
    for feature in state.features() {
        feature.system_prompt(state, turn, &mut sections);
    }
    let all = sections.main.iter().chain([&state.agent.system_prompt]).chain(&sections.closing);
    let texts: Vec<&str> = all.map(|text| text.trim()).filter(|text| !text.is_empty()).collect();
    texts.join("\n\n")
}
