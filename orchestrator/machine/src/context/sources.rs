//! Named context that a client sets. A change is appended, which leaves the cached prefix alone.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::v1::event::Kind;
use berth_api::v1::{ContextSet, RewindScope};

use crate::seams::{Ruling, notice_ahead};
use crate::turn::Turn;
use crate::{Events, Rejection, State};

pub const MAX_SOURCES: usize = 32;
const TOPIC: &str = "context/";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sources {
    /// A removed one stays, empty, since a rewind may bring back a message that states it.
    texts: BTreeMap<String, String>,
    untold: BTreeSet<String>,
}

impl Sources {
    pub fn apply(&mut self, kind: &Kind) {
        match kind {
            Kind::ContextSet(ContextSet { name, text }) => {
                self.texts.insert(name.clone(), text.clone());
                self.untold.insert(name.clone());
            }
            Kind::NoticeAdded(notice) => {
                self.untold.retain(|name| notice.topic.strip_prefix(TOPIC) != Some(name))
            }
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
                self.untold.extend(self.texts.keys().cloned())
            }
            _ => {}
        }
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.texts.iter().filter(|(_, text)| !text.is_empty()).map(|(name, _)| name)
    }

    fn words(&self, name: &str) -> String {
        match self.texts.get(name).filter(|text| !text.is_empty()) {
            Some(text) => format!("Context {name:?}, in place of any earlier version:\n{text}"),
            None => format!("Context {name:?} no longer applies."),
        }
    }
}

pub fn set(state: &State, set: ContextSet) -> Result<Events, Rejection> {
    match state.sources.texts.get(&set.name).map_or("", String::as_str) {
        known if known == set.text => Ok(Vec::new()),
        "" if state.sources.names().count() >= MAX_SOURCES => Err(Rejection::TooMuchContext),
        _ => Ok(vec![Kind::ContextSet(set)]),
    }
}

pub fn tell(state: &State, _: &Turn) -> Ruling {
    let Some(name) = state.sources.untold.first() else { return Ruling::Pass };
    Ruling::Emit(vec![notice_ahead(&format!("{TOPIC}{name}"), state.sources.words(name))])
}

pub fn carried(state: &State) -> Vec<String> {
    state.sources.names().map(|name| state.sources.words(name)).collect()
}
