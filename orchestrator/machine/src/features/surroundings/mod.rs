//! Tells the model where it is: its sandbox, the names of its secret variables, and the project's
//! instruction files (`AGENTS.md`, or else `CLAUDE.md`).
//!
//! What the configuration says is in the system prompt. The rest is found by a *survey* of the
//! sandbox, and is told in notices, which leave the cached prefix alone. A survey follows each of the
//! model's sandbox calls within the same effect, so it adds no commit to a step and is logged only if
//! it finds news. It is an effect of its own only when something else has changed the files.

mod facts;
mod places;
mod prompt;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use berth_api::v1::event::Kind;
use berth_api::v1::{RewindScope, SurveyFinished, SurveyStarted};

use self::facts::{Facts, READ_IT, TOPIC};
use crate::core::effect::{AnyResult, Completion, Recoverable, ToolRun};
use crate::core::feature::{Blocked, Sections};
use crate::core::notice::notice_ahead;
use crate::core::slots::slot;
use crate::core::workspace::Location;
use crate::core::{Activity, Boundary, Entry, Feature, Ruling, State, Turn};
use crate::core::{Effect, EffectId, EffectResult, Events};

pub(crate) struct Surroundings;

/// Survey the sandbox. Retried: it only reads.
#[derive(Clone, Debug, PartialEq)]
pub struct Work {
    /// `None` while it is not running. The survey then finds only the names of the secrets.
    pub sandbox: Option<Location>,
    pub describes_system: bool,
    pub reads_instructions: bool,
    /// The instruction files that were found earlier. One that is gone is reported with no text.
    pub known_files: Vec<String>,
    /// Paths that work has reached. They need not exist.
    pub places: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkResult(pub SurveyFinished);

impl Recoverable for Work {
    fn failure(&self, error: String) -> Option<EffectResult> {
        Some(WorkResult(SurveyFinished { error, ..Default::default() }).into())
    }
}

impl Completion for WorkResult {}

/// Why the next model call needs a survey first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Due {
    #[default]
    No,
    /// A vault may have changed.
    Secrets,
    /// The files have changed, so the sandbox is started if it is not running.
    Files,
}
slot!(Due, Lineage);

#[derive(Clone, Debug, Default, PartialEq)]
struct InFlight(Option<(EffectId, Option<Location>)>);
slot!(InFlight, Workspace);

/// The keys of the facts whose current form the conversation has.
#[derive(Clone, Debug, Default, PartialEq)]
struct Told(BTreeSet<String>);
slot!(Told, Conversation);

impl Feature for Surroundings {
    fn apply(&self, state: &mut State, Entry { kind, id, .. }: Entry) {
        if let Some(reason) = reason_to_survey(state, kind) {
            *state.get_mut() = reason.max(*state.get());
        }
        match kind {
            Kind::SurveyStarted(_) => {
                *state.get_mut() = Due::No;
                *state.get_mut() =
                    InFlight(Some((id, state.workspace.boot().map(|it| it.sandbox))));
            }
            Kind::SurveyFinished(survey) => {
                if survey.start_sequence != 0 {
                    *state.get_mut() = InFlight(None);
                }
                for key in state.get_mut::<Facts>().update(survey) {
                    state.get_mut::<Told>().0.remove(&key);
                }
            }
            // The files are back to none at all, so there is nothing to survey.
            Kind::SessionRewound(rewound)
                if rewound.scope() != RewindScope::Conversation && rewound.checkpoint.is_none() =>
            {
                for key in state.get_mut::<Facts>().remove_instructions() {
                    state.get_mut::<Told>().0.remove(&key);
                }
            }
            // The turn goes on without it, and its first sandbox call reports the failure.
            Kind::SandboxFailed(_) => {
                let rest = if has_vaults(state) { Due::Secrets } else { Due::No };
                *state.get_mut() = rest.min(*state.get());
            }
            Kind::SandboxReleased(_) if is_in_flight(state) => {
                *state.get_mut() = InFlight(None);
                *state.get_mut() = Due::Files;
            }
            Kind::NoticeAdded(notice) => {
                if let Some(key) = notice.topic.strip_prefix(TOPIC) {
                    state.get_mut::<Told>().0.insert(key.into());
                }
            }
            _ => {}
        }
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        if at != Boundary::BeforeModelCall || !turn.catalog(state).uses_sandbox() {
            return Ruling::Pass;
        }
        match state.get::<Due>() {
            _ if is_in_flight(state) => Ruling::WAIT,
            Due::No => announce(state).into(),
            // A survey only reads, so it need not wait for a checkpoint as a call does.
            Due::Files if state.workspace.boot().is_none() => {
                Ruling::Emit(state.workspace.request(turn.holds_sandbox(state)).unwrap_or_default())
            }
            Due::Files | Due::Secrets => Ruling::Emit(vec![Kind::SurveyStarted(SurveyStarted {})]),
        }
    }

    fn pending(&self, state: &State, effects: &mut Vec<(EffectId, Effect)>) {
        if let InFlight(Some((id, sandbox))) = state.get() {
            effects.push((*id, Effect::new(work(state, sandbox.clone(), Vec::new()))));
        }
    }

    fn settle(&self, state: &State, id: EffectId, result: EffectResult) -> Events {
        let Some(WorkResult(survey)) = result.get() else { return Vec::new() };
        vec![Kind::SurveyFinished(SurveyFinished { start_sequence: id.0, ..news(state, survey) })]
    }

    fn observe(&self, state: &State, finding: &AnyResult) -> Events {
        let Some(WorkResult(survey)) = finding.get() else { return Vec::new() };
        let news = news(state, survey);
        let is_news = !news.system.is_empty()
            || !news.instructions.is_empty()
            || state.get::<Facts>().has_other_secrets(&news);
        if is_news { vec![Kind::SurveyFinished(news)] } else { Vec::new() }
    }

    fn activity(&self, state: &State, activity: &mut Activity) {
        if is_in_flight(state) {
            activity.needs_driver = true;
            activity.uses_sandbox = true;
        }
    }

    fn system_prompt(&self, state: &State, turn: &Turn, sections: &mut Sections) {
        if turn.catalog(state).uses_sandbox() {
            sections.main.push(prompt::sandbox(state));
        }
    }

    fn reminders(&self, state: &State, sections: &mut Sections) {
        sections.main.extend(state.get::<Facts>().reminders(state));
    }
}

/// The survey that follows a sandbox call. A cell's calls have none, since the cell's own covers them.
pub fn after_call(state: &State, run: &ToolRun) -> Option<Work> {
    if run.is_nested {
        return None;
    }
    let open = state.open_call(&run.call_id)?;
    Some(work(state, Some(run.sandbox.clone()), places::of_call(&open.call.arguments_json)))
}

fn work(state: &State, sandbox: Option<Location>, places: Vec<String>) -> Work {
    let facts = state.get::<Facts>();
    Work {
        sandbox,
        describes_system: facts.system.is_empty(),
        reads_instructions: !state.agent.skip_project_instructions,
        known_files: facts.paths().cloned().collect(),
        places,
    }
}

fn is_in_flight(state: &State) -> bool {
    state.get::<InFlight>().0.is_some()
}

fn has_vaults(state: &State) -> bool {
    !state.created.vault_ids.is_empty()
}

fn reason_to_survey(state: &State, kind: &Kind) -> Option<Due> {
    let has_other_files = match kind {
        Kind::SessionCreated(created) => {
            created.repository.is_some() || created.checkpoint.is_some()
        }
        Kind::WorkspaceChanged(_) => true,
        Kind::SessionRewound(rewound) => {
            rewound.scope() != RewindScope::Conversation && rewound.checkpoint.is_some()
        }
        // A sub-agent that shared the sandbox may have written to it.
        Kind::ThreadEnded(_) => state.workspace.boot().is_some(),
        // A sub-agent that shares one starts among its parent's files.
        Kind::TurnStarted(started) => started.turn == 1 && state.workspace.is_borrowed(),
        _ => false,
    };
    if has_other_files {
        return Some(Due::Files);
    }
    (has_vaults(state) && matches!(kind, Kind::TurnStarted(_))).then_some(Due::Secrets)
}

/// The part of a survey that the session does not know yet.
fn news(state: &State, survey: &SurveyFinished) -> SurveyFinished {
    let facts = state.get::<Facts>();
    let mut news = survey.clone();
    if !facts.system.is_empty() {
        news.system.clear();
    }
    // A file's text must not get around the features that review what tools return.
    let is_reviewed = !news.instructions.is_empty() && state.reviews_sandbox_results();
    news.instructions.retain_mut(|file| {
        if !file.text.is_empty() && is_reviewed {
            file.text = READ_IT.into();
        } else if !file.text.is_empty() {
            file.text = state
                .screen_input(std::mem::take(&mut file.text))
                .unwrap_or_else(|Blocked(_)| "(A guardrail has withheld this file.)".into());
        }
        facts.instructions.get(&file.path).map_or("", String::as_str) != file.text
    });
    news
}

fn announce(state: &State) -> Option<Events> {
    let (facts, Told(told)) = (state.get::<Facts>(), state.get());
    let key = facts.keys().into_iter().find(|key| !told.contains(*key))?;
    Some(vec![notice_ahead(&format!("{TOPIC}{key}"), facts.describe(state, key))])
}
