//! Named pieces of context that a client sets.
//!
//! The model is told of each change in an appended notice, which leaves the cached prefix alone.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use berth_api::v1::ContextSet;
use berth_api::v1::event::Kind;

use crate::command::{Command, Rejection};
use crate::core::feature::Sections;
use crate::core::notice::notice_ahead;
use crate::core::slots::slot;
use crate::core::{Boundary, Entry, Events, Feature, Ruling, State, Turn};

pub const MAX_SOURCES: usize = 32;
const TOPIC: &str = "context/";

pub(crate) struct NamedContext;

/// By name. A removed one stays, empty, since a rewind may bring back a message that states it.
#[derive(Clone, Debug, Default, PartialEq)]
struct Texts(BTreeMap<String, String>);
slot!(Texts, Lineage);

/// The names whose current text the conversation has.
#[derive(Clone, Debug, Default, PartialEq)]
struct Told(BTreeSet<String>);
slot!(Told, Conversation);

impl Feature for NamedContext {
    fn apply(&self, state: &mut State, entry: Entry) {
        match entry.kind {
            Kind::ContextSet(ContextSet { name, text }) => {
                state.get_mut::<Texts>().0.insert(name.clone(), text.clone());
                state.get_mut::<Told>().0.remove(name);
            }
            Kind::NoticeAdded(notice) => {
                if let Some(name) = notice.topic.strip_prefix(TOPIC) {
                    state.get_mut::<Told>().0.insert(name.into());
                }
            }
            _ => {}
        }
    }

    fn command(&self, state: &State, command: &Command) -> Option<Result<Events, Rejection>> {
        let Command::SetContext(set) = command else { return None };
        let texts = state.get::<Texts>();
        Some(match texts.0.get(&set.name).map_or("", String::as_str) {
            known if known == set.text => Ok(Vec::new()),
            "" if texts.current().count() >= MAX_SOURCES => Err(Rejection::TooMuchContext),
            _ => Ok(vec![Kind::ContextSet(set.clone())]),
        })
    }

    fn rule(&self, at: Boundary, state: &State, _: &Turn) -> Ruling {
        if at != Boundary::BeforeModelCall {
            return Ruling::Pass;
        }
        let Told(told) = state.get();
        let untold = state.get::<Texts>().0.iter().find(|(name, _)| !told.contains(*name));
        let Some((name, text)) = untold else { return Ruling::Pass };
        Ruling::Emit(vec![notice_ahead(&format!("{TOPIC}{name}"), describe(name, text))])
    }

    fn reminders(&self, state: &State, sections: &mut Sections) {
        let current = state.get::<Texts>().current();
        sections.main.extend(current.map(|(name, text)| describe(name, text)));
    }
}

impl Texts {
    fn current(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter().filter(|(_, text)| !text.is_empty())
    }
}

fn describe(name: &str, text: &str) -> String {
    if text.is_empty() {
        format!("Context {name:?} no longer applies.")
    } else {
        format!("Context {name:?}, in place of any earlier version:\n{text}")
    }
}
