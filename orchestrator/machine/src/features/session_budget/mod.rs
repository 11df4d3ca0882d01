//! A limit on what a session spends, over all of its turns and sub-agents.
//!
//! No model call starts once the budget is reached, or while a model that the turn may call has no
//! price. Each sub-agent gets a share of what is left as its own limit. Raising or removing the budget
//! resumes the work that it stopped. A rewind refunds nothing, and a fork has spent nothing.

#[cfg(test)]
mod tests;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{Delivery, MessageReceived, ModelSettings, Session, StopReason, TurnOptions};

use crate::command::{Command, Rejection};
use crate::core::feature::Priority;
use crate::core::limits::{self, Budget};
use crate::core::slots::slot;
use crate::core::turn::stop;
use crate::core::{Boundary, Entry, Events, Feature, Ruling, State, Turn, block};

/// The start of the request id of a message that resumes stopped work. No client's id has a slash.
pub const RESUME_ID_PREFIX: &str = "budget/";
const RESUME: &str = "[The budget has been raised. Go on with this request.]\n\n";

pub(crate) struct SessionBudgets;

/// The last turn, if the budget stopped it.
#[derive(Clone, Debug, Default, PartialEq)]
struct Stopped(Option<StoppedTurn>);
slot!(Stopped, Session);

#[derive(Clone, Debug, PartialEq)]
struct StoppedTurn {
    request: String,
    options: TurnOptions,
    /// Whether the budget has changed since.
    may_resume: bool,
}

/// Whether the evaluation of the current answer has begun.
#[derive(Clone, Debug, Default, PartialEq)]
struct IsJudged(bool);
slot!(IsJudged, Turn);

impl Feature for SessionBudgets {
    fn apply(&self, state: &mut State, entry: Entry) {
        match entry.kind {
            Kind::TurnStopping(stopping) if stopping.stop_reason() == StopReason::BudgetReached => {
                let options = state.turn.as_ref().map(|turn| turn.options.clone());
                let (request, options) = (state.request(), options.unwrap_or_default());
                *state.get_mut() =
                    Stopped(Some(StoppedTurn { request, options, may_resume: false }));
            }
            Kind::SessionUpdated(updated) if updated.budget.is_some() || updated.budget_removed => {
                if let Stopped(Some(stopped)) = state.get_mut() {
                    stopped.may_resume = true;
                }
            }
            Kind::MessageReceived(message) if message.request_id.starts_with(RESUME_ID_PREFIX) => {
                *state.get_mut() = Stopped(None)
            }
            Kind::TurnStarted(_) | Kind::SessionRewound(_) | Kind::SessionClosed(_) => {
                *state.get_mut() = Stopped(None)
            }
            Kind::EvaluationStarted(_) => *state.get_mut() = IsJudged(true),
            Kind::ModelCallFinished(_) => *state.get_mut() = IsJudged(false),
            _ => {}
        }
    }

    fn command(&self, state: &State, command: &Command) -> Option<Result<Events, Rejection>> {
        let rejection = match command {
            Command::Update(update) => {
                let wanted = update.budget?;
                if state.created.budget.is_none() {
                    Some(Rejection::NoBudget)
                } else {
                    (wanted.max_cost <= state.session.usage.cost).then_some(Rejection::BudgetTooLow)
                }
            }
            // Before the first turn there is no model, and nothing to summarise.
            Command::Compact(_) if state.lineage.turns > 0 => {
                obstacle(state, state.model(), &TurnOptions::default())
                    .map(|_| Rejection::BudgetReached)
            }
            _ => None,
        };
        rejection.map(Err)
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        let has_grader =
            turn.options.outcome.as_ref().is_some_and(|it| !it.rubric.trim().is_empty());
        let calls_model = match at {
            Boundary::PrepareStep => true,
            Boundary::JudgeAnswer => has_grader && !state.get::<IsJudged>().0,
            _ => false,
        };
        if !calls_model {
            return Ruling::Pass;
        }
        let error = obstacle(state, &turn.own_model, &turn.options);
        error.map(|error| vec![stop(StopReason::BudgetReached, error)]).into()
    }

    fn background(&self, priority: Priority, state: &State) -> Option<Events> {
        let stopped = state.get::<Stopped>().0.as_ref()?;
        let is_due = priority == Priority::BetweenTurns
            && stopped.may_resume
            && state.session.queue.is_empty();
        is_due.then(|| vec![resume(state, stopped)])
    }

    fn budget(&self, state: &State, budget: &mut Budget) {
        if let Some(own) = state.created.budget {
            budget.limit_cost(own.max_cost - state.session.usage.cost);
        }
    }

    fn describe(&self, state: &State, session: &mut Session) {
        session.budget = state.created.budget;
    }
}

/// Why the budget allows no call for a turn on `model`.
fn obstacle(state: &State, model: &ModelSettings, options: &TurnOptions) -> Option<String> {
    let max = state.created.budget?.max_cost;
    if let Some(model) = limits::unpriced_model(state, model, options) {
        return Some(format!(
            "the session's budget cannot be kept, because the price of {} is unknown; set its \
             prices in its settings or in the server's config file, or remove the budget",
            model.name
        ));
    }
    limits::budget(state)
        .is_spent()
        .then(|| format!("the session reached its budget of ${max}; raise or remove it to go on"))
}

/// Repeats the request, because a grader reads only the messages of its own turn.
fn resume(state: &State, stopped: &StoppedTurn) -> Kind {
    let request = stopped.request.strip_prefix(RESUME).unwrap_or(&stopped.request);
    Kind::MessageReceived(MessageReceived {
        request_id: format!("{RESUME_ID_PREFIX}{}", state.head + 1),
        content: vec![block(Block::Text(format!("{RESUME}{request}")))],
        delivery: Delivery::NextTurn.into(),
        model: Some(ModelSettings { facts: None, ..state.lineage.last_model.clone() }),
        options: Some(stopped.options.clone()),
        ..Default::default()
    })
}
