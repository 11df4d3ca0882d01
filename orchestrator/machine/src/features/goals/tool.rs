//! The `update_goal` tool. The agent can complete, block or pause its goal, but never resume one.

use std::sync::LazyLock;

use berth_api::v1::event::Kind;
use berth_api::v1::{Goal, GoalChanged, GoalState, ToolOutcome};
use serde::Deserialize;
use serde_json::Value;

use super::{HasHadGoal, active};
use crate::core::calls::{Call, ToolOutput};
use crate::core::tools::{ArgumentError, Definitions, Enabled, Handler, Source, Tool, typed};
use crate::core::{Events, State, Turn, held};

static TOOLS: LazyLock<Definitions> =
    LazyLock::new(|| Definitions::parse(include_str!("tools.json")));

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Arguments {
    UpdateGoal { status: Status, note: Option<String> },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Completed,
    Blocked,
    Paused,
}

pub fn update_goal() -> Tool {
    Tool {
        enabled: Enabled::Always,
        takes_masked_arguments: true,
        // Without it, nothing that the agent did could end the turn.
        ignores_turn_list: true,
        ..TOOLS.tool("update_goal", Source::handler(UpdateGoal))
    }
}

struct UpdateGoal;

impl Handler for UpdateGoal {
    fn is_available(&self, state: &State, _: &str) -> bool {
        state.get::<HasHadGoal>().0
    }

    fn check(&self, tool: &Tool, arguments: &Value) -> Result<(), ArgumentError> {
        typed::<Arguments>(tool.name(), arguments).map(drop)
    }

    fn answer(&self, state: &State, _: &Turn, call: &Call) -> Option<Events> {
        let Arguments::UpdateGoal { status, note } = call.parse_masked()?;
        let finish = |output| call.finish(state, ToolOutcome::Ran, output);
        let Some(goal) = active(state) else {
            return Some(vec![finish(ToolOutput::error("There is no active goal."))]);
        };
        let mut goal = Goal { note: note.unwrap_or_default(), ..goal.clone() };
        goal.set_state(match status {
            Status::Completed => GoalState::Completed,
            Status::Blocked => GoalState::Blocked,
            Status::Paused => GoalState::Paused,
        });
        // The note is text for the user, so it is checked like an answer.
        if !goal.note.is_empty() {
            goal.note = held::for_clients(state, &goal.note);
        }
        let changed = Kind::GoalChanged(GoalChanged { goal: Some(goal), by_agent: true });
        Some(vec![changed, finish(ToolOutput::ok("The goal is updated."))])
    }
}
