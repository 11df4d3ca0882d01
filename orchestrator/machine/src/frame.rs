//! The task in hand, kept from the log, so that "continue" picks up the work even once the
//! messages about it have been summarised.

use berth_api::v1::event::Kind;
use berth_api::v1::{RewindScope, TaskFrame, ToolOutcome};

use crate::seams::{Ruling, notice_ahead};
use crate::tools::clip;
use crate::turn::Turn;
use crate::{State, projection, text_of};

const TOPIC: &str = "task_frame";
const MAX_REQUEST_CHARACTERS: usize = 1_000;
const MAX_LINE_CHARACTERS: usize = 160;
const MAX_PROGRESS: usize = 5;
const RESUME: &str = "If the user's latest message asks you to go on, pick the work up from there. Otherwise that message comes first.";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Frame {
    pub task: TaskFrame,
    /// Why the turn before this one stopped with work in hand.
    inherited: String,
    has_unfinished_call: bool,
}

impl State {
    pub fn task_frame(&self) -> &TaskFrame {
        &self.frame.task
    }
}

/// Runs before the turn and the conversation take the event in.
pub fn apply(state: &mut State, kind: &Kind) {
    let Frame { task, inherited, has_unfinished_call } = &mut state.frame;
    match kind {
        Kind::TurnStarted(started) => {
            let message = state.conversation.queued(&started.request_id);
            let request = clip(
                message.map(|message| text_of(&message.content)).unwrap_or_default(),
                MAX_REQUEST_CHARACTERS,
            );
            *inherited = std::mem::take(&mut task.stopped);
            if inherited.is_empty() || (task.progress.is_empty() && task.next_action.is_empty()) {
                (*task, *inherited) =
                    (TaskFrame { objective: request, ..Default::default() }, String::new());
            } else {
                task.latest_request = request;
            }
        }
        Kind::ModelCallFinished(reply) => {
            let said = if reply.held { String::new() } else { text_of(&reply.content) };
            (task.next_action, *has_unfinished_call) = (clip(said, MAX_LINE_CHARACTERS), false);
        }
        Kind::ToolCallFinished(finished) if finished.parent_call_id.is_empty() => {
            let Some((turn, result)) = state.turn.as_ref().zip(finished.result.as_ref()) else {
                return;
            };
            let Some(open) = turn.calls.get(&result.call_id) else { return };
            let is_held = !turn.answer.is_public && projection::speaks_to_user(&open.call.name);
            let arguments = if is_held { "{}" } else { &open.call.arguments_json };
            let call =
                format!("{} {}", open.call.name, clip(arguments.into(), MAX_LINE_CHARACTERS));
            if finished.outcome() == ToolOutcome::Ran || turn.stopping.is_none() {
                task.progress.push(if result.is_error { format!("{call} (failed)") } else { call });
                task.progress.drain(..task.progress.len().saturating_sub(MAX_PROGRESS));
            } else if !std::mem::replace(has_unfinished_call, true) {
                task.next_action = call;
            }
        }
        Kind::TurnEnded(result) => {
            task.stopped = clip(result.error.clone(), MAX_REQUEST_CHARACTERS)
        }
        Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
            *task = rewound.task_frame.clone().unwrap_or_default()
        }
        _ => {}
    }
}

/// The rest of the frame is still in the conversation, or in its summary.
pub fn tell(state: &State, turn: &Turn) -> Ruling {
    let why = &state.frame.inherited;
    if why.is_empty() || turn.notices(TOPIC) > 0 {
        return Ruling::Pass;
    }
    let why = why.split_once("; ").map_or(why.as_str(), |(cause, _advice)| cause);
    Ruling::Emit(vec![notice_ahead(
        TOPIC,
        format!("Your last turn stopped unfinished: {why}. {RESUME}"),
    )])
}

pub fn carried(state: &State) -> Vec<String> {
    let TaskFrame { objective, latest_request, progress, next_action, stopped } = &state.frame.task;
    if state.turn.is_none() && stopped.is_empty() {
        return Vec::new();
    }
    // The running turn's own request survives word for word.
    let is_own = state.turn.is_some() && latest_request.is_empty();
    let lines = [
        ("Objective", if is_own { "" } else { objective }),
        ("Latest calls", &progress.join("; ")),
        ("Next", next_action),
        ("Stopped because", stopped),
    ];
    let lines = lines.iter().filter(|(_, text)| !text.is_empty());
    let frame: String = lines.map(|(name, text)| format!("\n{name}: {text}")).collect();
    Vec::from_iter(
        (!frame.is_empty())
            .then(|| format!("The task in hand, which the user's latest message outranks:{frame}")),
    )
}
