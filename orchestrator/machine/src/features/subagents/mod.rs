//! Sub-agents. Each is an ordinary session that runs one task within one turn of its parent's. The
//! API calls them threads.
//!
//! The two sessions talk through each other's inboxes, so a parent that only waits holds no task,
//! lease or pool slot. A sub-agent never has more tools, rights or budget than its parent, apart from
//! the tools that `members` allows.

mod limits;
mod members;
mod outbox;
mod reporting;
mod roster;
mod spawn;
#[cfg(test)]
mod tests;
mod tools;

use berth_api::v1::event::Kind;
use berth_api::v1::{PendingAction, Session};

pub use self::outbox::{Message, Work, WorkResult};
use self::roster::{Roster, Subagent};
pub use self::spawn::Spawn;
use crate::command::{Command, Rejection};
use crate::core::feature::{Priority, Sections};
use crate::core::limits::Budget;
use crate::core::notice::notice;
use crate::core::tools::Tool;
use crate::core::{Activity, Boundary, Entry, Feature, Ruling, State, Turn};
use crate::core::{Effect, EffectId, EffectResult, Events};

const TOPIC: &str = "threads";

pub(crate) struct Subagents;

impl Feature for Subagents {
    fn apply(&self, state: &mut State, entry: Entry) {
        roster::apply(state, entry.kind);
        spawn::apply(state, entry.kind);
        outbox::apply(state, entry);
        reporting::apply(state, entry.kind);
        match entry.kind {
            Kind::ThreadWaiting(_) => state.session.active_time = entry.time,
            Kind::ParentTold(report) if report.wants_checkpoint => {
                state.workspace.files.note_owner_asked(entry.time);
            }
            Kind::ThreadAnswered(_) => state.workspace.note_woken(),
            Kind::ThreadEnded(_) if state.workspace.placement().is_some() => {
                state.workspace.note_woken();
                state.workspace.files.note_write();
            }
            _ => {}
        }
    }

    fn command(&self, state: &State, command: &Command) -> Option<Result<Events, Rejection>> {
        if reporting::refuses(state, command) {
            return Some(Err(Rejection::Thread));
        }
        let roster = state.get::<Roster>();
        let events = match command {
            Command::Report(report) => roster.take_report(report),
            Command::SubmitResult(it) => {
                roster.forward(&it.call_id, false, !it.is_error, &it.text)?
            }
            Command::AnswerInput(it) => roster.forward_input(state, it)?,
            Command::ResolveApproval(it) => {
                roster.forward(&it.call_id, true, it.approve, &it.reason)?
            }
            _ => return None,
        };
        Some(Ok(events))
    }

    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        match at {
            Boundary::Stopping => stop_next(state).into(),
            // A model that answers while sub-agents are running is warned once.
            Boundary::CheckAnswer => match reminder(state) {
                None => Ruling::Pass,
                Some(text) if turn.notices(TOPIC) == 0 => {
                    let text = format!("{text} They are stopped if you answer again first.");
                    Ruling::Emit(vec![notice(TOPIC, text)])
                }
                Some(_) => Ruling::Emit(stop_next(state).unwrap_or_default()),
            },
            _ => Ruling::Pass,
        }
    }

    fn background(&self, priority: Priority, state: &State) -> Option<Events> {
        if priority == Priority::Last { reporting::report_or_close(state) } else { None }
    }

    fn pending(&self, state: &State, effects: &mut Vec<(EffectId, Effect)>) {
        effects.extend(outbox::pending(state));
    }

    fn settle(&self, state: &State, id: EffectId, result: EffectResult) -> Events {
        result.get().map(|result| outbox::settle(state, id, result)).unwrap_or_default()
    }

    fn activity(&self, state: &State, activity: &mut Activity) {
        activity.needs_driver |= !outbox::is_empty(state);
        for subagent in state.get::<Roster>().running() {
            activity.keeps_turn_open = true;
            activity.has_delegates = true;
            activity.has_working_delegates |= subagent.pending_actions().is_empty();
            activity.shares_sandbox |= subagent.shares_workspace;
        }
    }

    fn system_prompt(&self, state: &State, turn: &Turn, sections: &mut Sections) {
        if turn.catalog(state).get(tools::SPAWN).is_some() {
            sections.main.extend(members::prompt(&state.agent));
        }
    }

    fn reminders(&self, state: &State, sections: &mut Sections) {
        sections.main.extend(reminder(state));
    }

    fn tools(&self) -> Vec<Tool> {
        tools::all()
    }

    fn restrict_tools(&self, state: &State, _: &Turn, tools: &mut Vec<Tool>) {
        if let Some(parent) = &state.created.parent {
            tools.retain(|tool| tool.ignores_parent_list || tool.is_listed(&parent.allowed_tools));
        }
    }

    fn budget(&self, state: &State, budget: &mut Budget) {
        for Subagent { limits, .. } in state.get::<Roster>().running() {
            budget.reserved_tokens =
                budget.reserved_tokens.saturating_add(limits.max_total_tokens());
            budget.reserved_cost += limits.max_cost();
        }
    }

    fn pending_actions(&self, state: &State) -> Vec<PendingAction> {
        state.get::<Roster>().running().flat_map(Subagent::pending_actions).cloned().collect()
    }

    fn describe(&self, state: &State, session: &mut Session) {
        if let Some(parent) = &state.created.parent {
            session.parent_session_id = parent.session_id.clone();
        }
    }
}

fn stop_next(state: &State) -> Option<Events> {
    state.get::<Roster>().running().find_map(Subagent::stop).map(|stop| vec![stop])
}

fn reminder(state: &State) -> Option<String> {
    let handles: Vec<i32> = state.get::<Roster>().running().map(|it| it.number).collect();
    (!handles.is_empty()).then(|| {
        format!("The agents {handles:?} are still running; call check_agent to wait for them.")
    })
}
