//! Whatever has been summarised or rewound, a request contains the running turn's messages, the
//! current named context and instructions and the active goal, and goes to the model that was chosen last.

use std::collections::BTreeMap;

use berth_api::v1::event::Kind;
use berth_api::v1::{GoalState, RewindScope};
use berth_machine::{Prompt, text_of};

use super::Findings;
use super::Invariant::{ContextIsCurrent, TheRequestSurvives};
use super::turns::Turn;
use crate::hooks::REWRITTEN;
use crate::surveys;

#[derive(Default)]
pub struct Context {
    latest: Promised,
    /// `latest` when the model call began. A client may change more before the request is sent.
    due: Promised,
}

#[derive(Clone, Default)]
struct Promised {
    /// The turn's request, and then its latest steer.
    requests: Vec<String>,
    sources: BTreeMap<String, String>,
    /// Empty once the file is gone.
    instructions: String,
    objective: Option<String>,
    model: Option<String>,
}

impl Context {
    pub fn logged(&mut self, kind: &Kind, turn: &Turn) {
        let latest = &mut self.latest;
        match kind {
            Kind::TurnStarted(started) => {
                (latest.requests, latest.model) = (vec![turn.text(&started.request_id)], None)
            }
            Kind::MessageSteered(steered) => {
                latest.requests.truncate(1);
                latest.requests.push(turn.text(&steered.request_id));
            }
            Kind::ContextSet(set) => {
                drop(latest.sources.insert(set.name.clone(), set.text.clone()))
            }
            Kind::SurveyFinished(survey) => {
                if let Some(file) = survey.instructions.last() {
                    latest.instructions.clone_from(&file.text);
                }
            }
            Kind::SessionRewound(rewound)
                if rewound.scope() != RewindScope::Conversation && rewound.checkpoint.is_none() =>
            {
                latest.instructions.clear()
            }
            Kind::ModelChanged(changed) if turn.options.round_robin.is_none() => {
                latest.model = changed.model.clone().map(|model| model.name)
            }
            Kind::ModelCallStarted(_) => {
                let active = turn.goal.as_ref().filter(|goal| goal.state() == GoalState::Active);
                latest.objective = active.map(|goal| goal.objective.clone());
                self.due = latest.clone();
            }
            _ => {}
        }
    }

    pub fn sent(&self, prompt: &Prompt, findings: &mut Findings) {
        let by = |author: &str| -> Vec<String> {
            let messages = prompt.messages.iter().filter(|message| message.author == author);
            messages.map(|message| text_of(&message.content)).collect()
        };
        let (said, notices) = (by("user"), by("berth"));
        for request in &self.due.requests {
            // A resumed request has been through the hooks once already.
            let request = request.trim_end_matches(REWRITTEN);
            let is_there = said.iter().any(|text| text.trim_end_matches(REWRITTEN) == request);
            findings.require(TheRequestSurvives, is_there, || {
                format!("{request:?} is not among {said:?}")
            });
        }
        for (name, text) in &self.due.sources {
            let heading = format!("Context {name:?}");
            let last = notices.iter().rev().find_map(|notice| notice.rsplit_once(&heading));
            let is_current = match last {
                Some((_, words)) if text.is_empty() => words.starts_with(" no longer"),
                Some((_, words)) => words.contains(text),
                None => text.is_empty(),
            };
            findings.require(ContextIsCurrent, is_current, || {
                format!("{heading} is {text:?}, and the model last reads {last:?}")
            });
        }
        let has_sandbox = prompt.context.system_prompt.contains("/workspace");
        let last = notices.iter().rev().find_map(|notice| notice.rsplit_once(surveys::PATH));
        let is_current = match (last, self.due.instructions.as_str()) {
            (Some((_, words)), "") => words.starts_with(" is gone"),
            (Some((_, words)), text) => words.contains(text),
            (None, text) => text.is_empty(),
        };
        findings.require(ContextIsCurrent, is_current || !has_sandbox, || {
            format!(
                "the instructions are {:?}, and the model reads {last:?}",
                self.due.instructions
            )
        });
        if let Some(objective) = &self.due.objective {
            let is_told = notices.iter().any(|notice| notice.contains(objective));
            findings.require(ContextIsCurrent, is_told, || format!("{objective} is not told"));
        }
        if let Some(model) = &self.due.model {
            findings.require(ContextIsCurrent, *model == prompt.settings.name, || {
                format!("the request goes to {}, not {model}", prompt.settings.name)
            });
        }
    }
}
