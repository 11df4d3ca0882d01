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
    texts: BTreeMap<String, String>,
    untold: BTreeSet<String>,
}

impl Sources {
    pub fn apply(&mut self, kind: &Kind) {
        match kind {
            Kind::ContextSet(ContextSet { name, text }) => {
                self.texts.insert(name.clone(), text.clone());
                self.texts.retain(|_, text| !text.is_empty());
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

    fn words(&self, name: &str) -> String {
        match self.texts.get(name) {
            Some(text) => format!("Context {name:?}, in place of any earlier version:\n{text}"),
            None => format!("Context {name:?} no longer applies."),
        }
    }
}

pub fn set(state: &State, set: ContextSet) -> Result<Events, Rejection> {
    let texts = &state.sources.texts;
    match texts.get(&set.name) {
        known if known.map_or("", String::as_str) == set.text => Ok(Vec::new()),
        None if texts.len() >= MAX_SOURCES => Err(Rejection::TooMuchContext),
        _ => Ok(vec![Kind::ContextSet(set)]),
    }
}

pub fn tell(state: &State, _: &Turn) -> Ruling {
    let Some(name) = state.sources.untold.first() else { return Ruling::Pass };
    Ruling::Emit(vec![notice_ahead(&format!("{TOPIC}{name}"), state.sources.words(name))])
}

pub fn carried(state: &State) -> Vec<String> {
    state.sources.texts.keys().map(|name| state.sources.words(name)).collect()
}
