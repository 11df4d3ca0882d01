//! Goals: while one is active, the agent is sent back to work whenever it answers, until someone
//! changes the goal's state or its budget is spent.

#[cfg(test)]
mod tests;
mod tool;

use berth_api::v1::event::Kind;
use berth_api::v1::{Goal, GoalChanged, GoalState, RewindScope, SessionRewound, StopReason};

use crate::command::{ChangeGoal, Command, Rejection};
use crate::core::feature::Sections;
use crate::core::limits::Budget;
use crate::core::notice::{notice, notice_ahead};
use crate::core::slots::slot;
use crate::core::tools::Tool;
use crate::core::turn::stop;
use crate::core::{Boundary, Entry, Events, Feature, Ruling, State, Turn};
use crate::usage;

const MAX_CONTINUATIONS: i32 = 20;
const CHANGE_TOPIC: &str = "goal";
const CONTINUATION_TOPIC: &str = "goal_continuation";

pub(crate) struct Goals;

#[derive(Clone, Debug, Default, PartialEq)]
struct Current {
    goal: Option<Goal>,
    /// Whether the model has yet to be told of the latest change.
    is_untold: bool,
}
slot!(Current, Conversation);

/// Once true it stays true, so that `update_goal` does not come and go and break the prompt cache.
#[derive(Clone, Debug, Default, PartialEq)]
struct HasHadGoal(bool);
slot!(HasHadGoal, Lineage);

impl State {
    pub fn goal(&self) -> Option<&Goal> {
        self.get::<Current>().goal.as_ref()
    }
}

impl Feature for Goals {
    fn apply(&self, state: &mut State, Entry { kind, .. }: Entry) {
        match kind {
            Kind::GoalChanged(changed) => {
                *state.get_mut() =
                    Current { goal: changed.goal.clone(), is_untold: !changed.by_agent };
                *state.get_mut() = HasHadGoal(true);
                state.refresh_tools();
            }
            Kind::SessionRewound(rewound) if rewound.scope() == RewindScope::Files => {}
            Kind::SessionRewound(rewound) => {
                let goal = rewound.goal.clone();
                *state.get_mut() = Current { is_untold: goal.is_some(), goal };
            }
            Kind::NoticeAdded(notice) if notice.topic == CHANGE_TOPIC => {
                state.get_mut::<Current>().is_untold = false
            }
            _ if active(state).is_some() => {
                let Some(goal) = &mut state.get_mut::<Current>().goal else { return };
                if matches!(kind, Kind::NoticeAdded(notice) if notice.topic == CONTINUATION_TOPIC) {
                    goal.continuations += 1;
                } else {
                    usage::add(goal.usage.get_or_insert_default(), kind);
                }
            }
            _ => {}
        }
    }

    fn save_point(&self, state: &State, point: &mut SessionRewound) {
        point.goal = state.goal().cloned();
    }

    fn command(&self, state: &State, command: &Command) -> Option<Result<Events, Rejection>> {
        let Command::ChangeGoal(ChangeGoal { goal }) = command else { return None };
        Some(change(state, goal.clone()))
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        match at {
            Boundary::BeforeModelCall => check_budget(state).or_else(|| announce(state)).into(),
            // A round has its own rule for when it ends.
            Boundary::CheckAnswer if turn.options.round_robin.is_none() => {
                active(state).map(keep_working).into()
            }
            _ => Ruling::Pass,
        }
    }

    fn reminders(&self, state: &State, sections: &mut Sections) {
        sections.closing.extend(state.goal().map(describe));
    }

    fn tools(&self) -> Vec<Tool> {
        vec![tool::update_goal()]
    }

    fn budget(&self, state: &State, budget: &mut Budget) {
        if let Some(goal) = active(state)
            && let Some(max) = max_tokens(goal)
        {
            budget.limit_tokens(max - tokens_used(goal));
        }
    }
}

fn active(state: &State) -> Option<&Goal> {
    state.goal().filter(|goal| goal.state() == GoalState::Active)
}

fn max_tokens(goal: &Goal) -> Option<i64> {
    goal.budget?.max_total_tokens
}

fn tokens_used(goal: &Goal) -> i64 {
    usage::tokens(goal.usage.unwrap_or_default())
}

/// A goal with an objective replaces the current one, and one without changes its state.
fn change(state: &State, goal: Option<Goal>) -> Result<Events, Rejection> {
    let goal = match (goal, state.goal()) {
        (None, None) => return Ok(Vec::new()),
        (Some(change), current) if change.objective.is_empty() => {
            let mut goal = current.cloned().ok_or(Rejection::NoGoal)?;
            if goal.state() == GoalState::Spent && change.state() == GoalState::Active {
                goal.usage = None;
                goal.continuations = 0;
            }
            Some(Goal { state: change.state, note: change.note, ..goal })
        }
        (goal, _) => goal,
    };
    Ok(vec![Kind::GoalChanged(GoalChanged { goal, by_agent: false })])
}

fn check_budget(state: &State) -> Option<Events> {
    let goal = active(state)?;
    let max = max_tokens(goal)?;
    (tokens_used(goal) >= max).then(|| spent(goal, format!("{max} tokens")))
}

fn announce(state: &State) -> Option<Events> {
    let Current { goal, is_untold: true } = state.get() else { return None };
    let text = goal.as_ref().map_or("Your goal has been withdrawn.".into(), describe);
    Some(vec![notice_ahead(CHANGE_TOPIC, text)])
}

fn keep_working(goal: &Goal) -> Events {
    let max = goal.budget.and_then(|budget| budget.max_continuations).unwrap_or(MAX_CONTINUATIONS);
    if goal.continuations >= max {
        return spent(goal, format!("{max} continuations"));
    }
    let text = "Your goal is still active. Go on with it, or call update_goal if it is achieved, \
        if you are blocked, or if the user's latest message sets it aside.";
    vec![notice(CONTINUATION_TOPIC, text)]
}

fn describe(goal: &Goal) -> String {
    let status = match goal.state() {
        GoalState::Active => {
            "Work toward this goal, and call update_goal once it is achieved. The user's latest message comes before it"
        }
        GoalState::Completed => "This goal is completed",
        _ => "This goal is set aside for now",
    };
    format!("{status}:\n{}", goal.objective)
}

fn spent(goal: &Goal, budget: String) -> Events {
    let note = format!("the goal used its budget of {budget}; resume it to go on");
    let goal = Some(Goal { state: GoalState::Spent.into(), note: note.clone(), ..goal.clone() });
    vec![
        Kind::GoalChanged(GoalChanged { goal, by_agent: false }),
        stop(StopReason::GoalSpent, note),
    ]
}
