//! The task frame: a short record of the task in progress.
//!
//! It lets "continue" pick the work up after a stopped turn, even once the messages about it have
//! been summarised. It reaches the model only in logged notices.
//!
//! The frame is an excerpt of the log that is made on replay, and clients can read it. Its lengths
//! and wording are therefore part of the stored format, and the tests pin them.

#[cfg(test)]
mod tests;

use berth_api::v1::event::Kind;
use berth_api::v1::{RewindScope, SessionRewound, TaskFrame, ToolCallFinished, ToolOutcome};

use crate::core::feature::Sections;
use crate::core::notice::notice_ahead;
use crate::core::slots::slot;
use crate::core::text::clip;
use crate::core::{Boundary, Entry, Feature, Ruling, State, Turn, text_of};
use crate::projection;

const TOPIC: &str = "task_frame";
const MAX_REQUEST_CHARACTERS: usize = 1_000;
const MAX_LINE_CHARACTERS: usize = 160;
const MAX_PROGRESS: usize = 5;
const RESUME: &str = "If the user's latest message asks you to go on, pick the work up from there. Otherwise that message comes first.";

pub(crate) struct TaskFrames;

#[derive(Clone, Debug, Default, PartialEq)]
struct Frame(TaskFrame);
slot!(Frame, Conversation);

#[derive(Clone, Debug, Default, PartialEq)]
struct ThisTurn {
    /// Why the previous turn stopped, if it left work unfinished.
    earlier_stop: String,
    /// Whether one of the last reply's calls has been cut short by the turn's stop.
    has_unfinished_call: bool,
}
slot!(ThisTurn, Turn);

impl State {
    pub fn task_frame(&self) -> &TaskFrame {
        &self.get::<Frame>().0
    }
}

impl Feature for TaskFrames {
    fn apply(&self, state: &mut State, entry: Entry) {
        match entry.kind {
            Kind::TurnStarted(started) => start_turn(state, &started.request_id),
            Kind::ModelCallFinished(reply) => {
                let text = if reply.held { String::new() } else { text_of(&reply.content) };
                state.get_mut::<Frame>().0.next_action = clip(text, MAX_LINE_CHARACTERS);
                state.get_mut::<ThisTurn>().has_unfinished_call = false;
            }
            Kind::ToolCallFinished(finished) if finished.parent_call_id.is_empty() => {
                finish_call(state, finished)
            }
            // The frame quotes the refused request, and a summary would bring it back.
            Kind::RequestRepaired(repaired) if !repaired.turns.is_empty() => {
                *state.get_mut() = Frame::default()
            }
            Kind::TurnEnded(result) => {
                let error = clip(result.error.clone(), MAX_REQUEST_CHARACTERS);
                state.get_mut::<Frame>().0.stopped = error;
            }
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
                *state.get_mut() = Frame(rewound.task_frame.clone().unwrap_or_default())
            }
            _ => {}
        }
    }

    fn save_point(&self, state: &State, point: &mut SessionRewound) {
        point.task_frame = Some(state.task_frame().clone());
    }

    /// Gives only the cause. The rest of the frame is still in the conversation, or in its summary.
    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        if at != Boundary::BeforeModelCall {
            return Ruling::Pass;
        }
        let why = &state.get::<ThisTurn>().earlier_stop;
        if why.is_empty() || turn.notices(TOPIC) > 0 {
            return Ruling::Pass;
        }
        let cause = why.split_once("; ").map_or(why.as_str(), |(cause, _advice)| cause);
        let text = format!("Your last turn stopped unfinished: {cause}. {RESUME}");
        Ruling::Emit(vec![notice_ahead(TOPIC, text)])
    }

    fn reminders(&self, state: &State, sections: &mut Sections) {
        let TaskFrame { objective, latest_request, progress, next_action, stopped } =
            state.task_frame();
        if state.turn.is_none() && stopped.is_empty() {
            return;
        }
        // Compaction keeps the running turn's own request word for word.
        let is_own = state.turn.is_some() && latest_request.is_empty();
        let lines = [
            ("Objective", if is_own { "" } else { objective }),
            ("Latest calls", &progress.join("; ")),
            ("Next", next_action),
            ("Stopped because", stopped),
        ];
        let lines = lines.iter().filter(|(_, text)| !text.is_empty());
        let frame: String = lines.map(|(name, text)| format!("\n{name}: {text}")).collect();
        if !frame.is_empty() {
            let heading = "The task in hand, which the user's latest message outranks:";
            sections.main.push(format!("{heading}{frame}"));
        }
    }
}

/// A turn begins a new task, unless the previous one stopped with work unfinished.
fn start_turn(state: &mut State, request_id: &str) {
    let request = state.session.queue.get(request_id).map(|message| text_of(&message.content));
    let request = clip(request.unwrap_or_default(), MAX_REQUEST_CHARACTERS);
    let Frame(task) = state.get_mut();
    let stopped = std::mem::take(&mut task.stopped);
    if stopped.is_empty() || (task.progress.is_empty() && task.next_action.is_empty()) {
        *task = TaskFrame { objective: request, ..Default::default() };
    } else {
        task.latest_request = request;
        state.get_mut::<ThisTurn>().earlier_stop = stopped;
    }
}

fn finish_call(state: &mut State, finished: &ToolCallFinished) {
    let Some((turn, result)) = state.turn.as_ref().zip(finished.result.as_ref()) else { return };
    let Some(open) = turn.calls.get(&result.call_id) else { return };
    let is_held = !turn.answer.is_public && projection::speaks_to_user(&open.call.name);
    let arguments = if is_held { "{}" } else { &open.call.arguments_json };
    let call = format!("{} {}", open.call.name, clip(arguments.into(), MAX_LINE_CHARACTERS));
    if finished.outcome() == ToolOutcome::Ran || turn.stopping.is_none() {
        let progress = &mut state.get_mut::<Frame>().0.progress;
        progress.push(if result.is_error { format!("{call} (failed)") } else { call });
        progress.drain(..progress.len().saturating_sub(MAX_PROGRESS));
    } else if !state.get::<ThisTurn>().has_unfinished_call {
        state.get_mut::<ThisTurn>().has_unfinished_call = true;
        state.get_mut::<Frame>().0.next_action = call;
    }
}
