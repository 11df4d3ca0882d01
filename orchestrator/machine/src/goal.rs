//! A goal sends the agent back to work whenever it answers, until someone settles the goal or its
//! budget is spent.

use berth_api::v1::event::Kind;
use berth_api::v1::{Goal, GoalChanged, GoalState, RewindScope, StopReason};

use crate::seams::{Ruling, notice, notice_ahead};
use crate::tools::GoalStatus;
use crate::turn::{Turn, stop};
use crate::{ChangeGoal, Events, Rejection, State, held, usage};

const MAX_CONTINUATIONS: i32 = 20;
const NEWS: &str = "goal";
const CONTINUATION: &str = "goal_continuation";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pursuit {
    pub goal: Option<Goal>,
    /// Once true, stays true, so that `update_goal` does not come and go and break the cache.
    pub has_had_goal: bool,
    is_untold: bool,
}

impl Pursuit {
    pub fn apply(&mut self, kind: &Kind) {
        match (kind, self.goal.as_mut().filter(|goal| goal.state() == GoalState::Active)) {
            (Kind::GoalChanged(changed), _) => {
                *self = Self {
                    goal: changed.goal.clone(),
                    has_had_goal: true,
                    is_untold: !changed.by_agent,
                }
            }
            (Kind::SessionRewound(rewound), _) if rewound.scope() != RewindScope::Files => {
                (self.goal, self.is_untold) = (rewound.goal.clone(), rewound.goal.is_some())
            }
            (Kind::NoticeAdded(notice), _) if notice.topic == NEWS => self.is_untold = false,
            (Kind::NoticeAdded(notice), Some(goal)) if notice.topic == CONTINUATION => {
                goal.continuations += 1
            }
            (Kind::SessionRewound(_), _) => {}
            (_, Some(goal)) => usage::add(goal.usage.get_or_insert_default(), kind),
            _ => {}
        }
    }

    pub fn tokens_left(&self) -> Option<i64> {
        let goal = self.active()?;
        Some(goal.budget?.max_total_tokens? - usage::tokens(goal.usage.unwrap_or_default()))
    }

    fn active(&self) -> Option<&Goal> {
        self.goal.as_ref().filter(|goal| goal.state() == GoalState::Active)
    }
}

impl State {
    pub fn goal(&self) -> Option<&Goal> {
        self.pursuit.goal.as_ref()
    }
}

/// A goal with an objective replaces the present one, and one without changes its state.
pub fn change(state: &State, ChangeGoal { goal }: ChangeGoal) -> Result<Events, Rejection> {
    let goal = match (goal, state.goal()) {
        (None, None) => return Ok(Vec::new()),
        (Some(change), present) if change.objective.is_empty() => {
            let mut goal = present.cloned().ok_or(Rejection::NoGoal)?;
            if (goal.state(), change.state()) == (GoalState::Spent, GoalState::Active) {
                (goal.usage, goal.continuations) = (None, 0);
            }
            Some(Goal { state: change.state, note: change.note, ..goal })
        }
        (goal, _) => goal,
    };
    Ok(vec![Kind::GoalChanged(GoalChanged { goal, by_agent: false })])
}

/// The agent can settle a goal, but never revive one.
pub fn update(state: &State, status: GoalStatus, note: String) -> Result<Kind, &'static str> {
    let goal = state.pursuit.active().ok_or("There is no active goal.")?.clone();
    let settled = match status {
        GoalStatus::Completed => GoalState::Completed,
        GoalStatus::Blocked => GoalState::Blocked,
        GoalStatus::Paused => GoalState::Paused,
    };
    // The note is the model's word to the user, like an answer.
    let note = match note.as_str() {
        "" => note,
        note => held::passed(state, note).unwrap_or_else(|| held::WITHHELD.into()),
    };
    let goal = Some(Goal { state: settled.into(), note, ..goal });
    Ok(Kind::GoalChanged(GoalChanged { goal, by_agent: true }))
}

pub fn before_step(state: &State, _: &Turn) -> Ruling {
    if let Some(goal) = state.pursuit.active()
        && let Some(max) = goal.budget.and_then(|budget| budget.max_total_tokens)
        && usage::tokens(goal.usage.unwrap_or_default()) >= max
    {
        return spent(goal, format!("{max} tokens"));
    }
    if !state.pursuit.is_untold {
        return Ruling::Pass;
    }
    let news = state.goal().map_or("Your goal has been withdrawn.".into(), words);
    Ruling::Emit(vec![notice_ahead(NEWS, news)])
}

pub fn keep_working(state: &State, turn: &Turn) -> Ruling {
    let Some(goal) = state.pursuit.active().filter(|_| turn.options.round_robin.is_none()) else {
        return Ruling::Pass;
    };
    let max = goal.budget.and_then(|budget| budget.max_continuations).unwrap_or(MAX_CONTINUATIONS);
    if goal.continuations >= max {
        return spent(goal, format!("{max} continuations"));
    }
    let text = "Your goal is still active. Go on with it, or call update_goal if it is achieved, \
        if you are blocked, or if the user's latest message sets it aside.";
    Ruling::Emit(vec![notice(CONTINUATION, text)])
}

pub fn carried(state: &State) -> Vec<String> {
    state.goal().map(words).into_iter().collect()
}

fn words(goal: &Goal) -> String {
    let standing = match goal.state() {
        GoalState::Active => {
            "Work toward this goal, and call update_goal once it is achieved. The user's latest message comes before it"
        }
        GoalState::Completed => "This goal is completed",
        _ => "This goal is set aside for now",
    };
    format!("{standing}:\n{}", goal.objective)
}

fn spent(goal: &Goal, budget: String) -> Ruling {
    let note = format!("the goal used its budget of {budget}; resume it to go on");
    let goal = Some(Goal { state: GoalState::Spent.into(), note: note.clone(), ..goal.clone() });
    Ruling::Emit(vec![
        Kind::GoalChanged(GoalChanged { goal, by_agent: false }),
        stop(StopReason::GoalSpent, note),
    ])
}
