//! What clients see of a session whose answers are held until they have passed their checks.
//!
//! Whoever has read a held answer may quote it: a grader, a hook, the schema's validator, a provider
//! in an error. Their words go through [`comment`] or [`scrub`] before they are put in a public
//! field, so that whatever is later made from that field is safe too. The model is told the original,
//! in a field that [`for_clients`] removes.

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::{ContentBlock, Event, HookPoint, ToolResult};

use crate::guards::guardrails;
use crate::seams::notice;
use crate::tools::Builtin;
use crate::turn::Turn;
use crate::{EffectId, Outcome, State, Work, calls, hooks};

pub(crate) const WITHHELD: &str = "[withheld, since it may quote a held answer]";
/// Goes before the topic of a notice whose text is for the model alone.
const HELD_TOPIC: &str = "held/";
/// A shorter answer, such as "yes", is likely to be in any text by chance.
const MIN_QUOTE_BYTES: usize = 12;

/// What clients may read of a judgement of the answer in hand. A paraphrase would get past any
/// pattern, so they read none of it unless the answer itself could be released as it is.
pub(crate) fn comment(state: &State, turn: &Turn, text: &str) -> String {
    if turn.answer.is_public {
        return text.into();
    }
    match passed(state, &turn.answer.text) {
        Some(answer) if answer == turn.answer.text => passed(state, text),
        _ => None,
    }
    .unwrap_or_else(|| WITHHELD.into())
}

/// What clients may read of words of the model's that no hook is asked about.
pub(crate) fn passed(state: &State, text: &str) -> Option<String> {
    if hooks::holds_output(state) {
        return None;
    }
    guardrails::apply(&state.agent.output_guardrails, text.into()).ok()
}

/// For an error or a refusal, which is written for clients and which they need.
fn scrub(state: &State, text: &mut String) {
    if text.is_empty() {
        return;
    }
    if let Some(turn) = &state.turn
        && !turn.answer.is_public
        && turn.answer.text.trim().len() >= MIN_QUOTE_BYTES
    {
        *text = text.replace(turn.answer.text.trim(), "[the answer]");
    }
    *text = guardrails::apply(&state.agent.output_guardrails, std::mem::take(text))
        .unwrap_or_else(|_| WITHHELD.into());
}

/// Makes the outcome of an effect that may have been shown a held answer fit to log.
pub(crate) fn screen(state: &State, id: EffectId, outcome: &mut Outcome) {
    match outcome {
        Outcome::ModelFailed(failed) => scrub(state, &mut failed.error),
        Outcome::HookAnswered(answer) => {
            let work = state.pending().remove(&id).map(|effect| effect.work);
            let Some(Work::Decide { request, .. }) = work else { return };
            match (request.point(), &state.turn) {
                (HookPoint::Completion, Some(turn)) => {
                    answer.held = comment(state, turn, &answer.reason) != answer.reason
                }
                (HookPoint::Output | HookPoint::Summary, _) => scrub(state, &mut answer.reason),
                _ => return,
            }
            scrub(state, &mut answer.error);
        }
        _ => {}
    }
}

/// A notice for the model, which clients see too unless it `is_held`.
pub(crate) fn tell(topic: &str, text: String, is_held: bool) -> Kind {
    if is_held { notice(&format!("{HELD_TOPIC}{topic}"), text) } else { notice(topic, text) }
}

/// How often [`tell`] has been used in this turn.
pub(crate) fn times_told(turn: &Turn, topic: &str) -> i32 {
    turn.notices(topic) + turn.notices(&format!("{HELD_TOPIC}{topic}"))
}

/// The sequence of the model's message that `event` adds, if clients may not read its text.
pub fn held_message(event: &Event) -> Option<i64> {
    match event.kind.as_ref()? {
        Kind::ModelCallFinished(reply) if reply.held => Some(event.sequence),
        Kind::NoticeAdded(notice) if notice.topic.starts_with(HELD_TOPIC) => Some(event.sequence),
        // A summary stands before every event.
        Kind::ContextCompacted(compacted) if compacted.held => Some(0),
        _ => None,
    }
}

/// Leaves only the tool calls of a held message.
pub fn withhold(content: &mut Vec<ContentBlock>) {
    content.retain_mut(|part| {
        let Some(Block::ToolCall(call)) = &mut part.block else { return false };
        if is_speech(&call.name) {
            call.arguments_json = "{}".into();
            part.provider_json.clear();
        }
        true
    });
}

/// Whether the tool's arguments are words for the user. Clients get a goal's note with the goal.
pub(crate) fn is_speech(tool: &str) -> bool {
    tool == Builtin::UpdateGoal.name()
}

/// An event without the parts that checks have yet to pass, or have refused. Every kind is listed,
/// so that a new one does not compile until someone has decided what clients see of it.
pub fn for_clients(mut event: Event) -> Event {
    calls::sealed::strip(&mut event);
    let Some(kind) = &mut event.kind else { return event };
    match kind {
        Kind::ModelCallFinished(reply) => {
            if reply.held {
                withhold(&mut reply.content);
            }
        }
        Kind::NoticeAdded(notice) => {
            if let Some(topic) = notice.topic.strip_prefix(HELD_TOPIC) {
                notice.topic = topic.into();
                notice.text = "[The answer was sent back. Only the model is told why.]".into();
            }
        }
        Kind::ToolCallReturned(held) => {
            held.result = held
                .result
                .take()
                .map(|result| ToolResult { call_id: result.call_id, ..Default::default() });
        }
        Kind::HookAnswered(answer) => {
            answer.replacement = answer.replacement.take().map(|_| String::new());
            if answer.held {
                answer.reason.clear();
            }
        }
        Kind::ContextCompacted(compacted) => {
            if compacted.held {
                compacted.text.clear();
            }
        }
        Kind::SideCallFinished(finished) => finished.text.clear(),
        Kind::EvaluationFinished(evaluation) => evaluation.held_feedback.clear(),
        Kind::SessionRewound(rewound) => rewound.messages.clear(),
        Kind::ThreadAnswered(answer) => answer.text.clear(),
        // Made only of released answers, and of what `comment`, `passed` or `scrub` let through.
        Kind::OutputReleased(_)
        | Kind::ModelCallFailed(_)
        | Kind::TurnStopping(_)
        | Kind::TurnEnded(_)
        | Kind::GoalChanged(_)
        | Kind::MemoryAccessStarted(_)
        | Kind::SkillProposed(_)
        | Kind::SpeechEnded(_)
        | Kind::ThreadEnded(_)
        | Kind::ParentTold(_) => {}
        // Tool calls, their results and files, which are not held.
        Kind::ToolCallStarted(_)
        | Kind::ToolCallFinished(_)
        | Kind::ToolCallDeferred(_)
        | Kind::ApprovalRequested(_)
        | Kind::CellCalledTool(_)
        | Kind::ThreadStarted(_)
        | Kind::ThreadWaiting(_)
        | Kind::InspectionFinished(_) => {}
        // Nothing in these comes from the model.
        Kind::SessionCreated(_)
        | Kind::SessionClosed(_)
        | Kind::MessageReceived(_)
        | Kind::MessageSteered(_)
        | Kind::MessageDropped(_)
        | Kind::TurnStarted(_)
        | Kind::ContextOpened(_)
        | Kind::ModelCallStarted(_)
        | Kind::ToolCallCancelling(_)
        | Kind::ToolCallRequeued(_)
        | Kind::SandboxRequested(_)
        | Kind::SandboxPlaced(_)
        | Kind::SandboxReady(_)
        | Kind::SandboxFailed(_)
        | Kind::SandboxParking(_)
        | Kind::SandboxStopped(_)
        | Kind::SandboxMoving(_)
        | Kind::SandboxReleased(_)
        | Kind::WorkspaceChanged(_)
        | Kind::WorkspaceHeld(_)
        | Kind::WorkspaceReleased(_)
        | Kind::CheckpointRequested(_)
        | Kind::CheckpointStarted(_)
        | Kind::CheckpointFinished(_)
        | Kind::ApprovalGranted(_)
        | Kind::CellResumed(_)
        | Kind::CellYielded(_)
        | Kind::CellStopping(_)
        | Kind::CellStopped(_)
        | Kind::McpListingStarted(_)
        | Kind::McpListingFinished(_)
        | Kind::HookCalled(_)
        | Kind::FilesDelivering(_)
        | Kind::FilesDelivered(_)
        | Kind::ContextSet(_)
        | Kind::ModelChanged(_)
        | Kind::SideCallStarted(_)
        | Kind::CompactionRequested(_)
        | Kind::ResultsPruned(_)
        | Kind::SessionForked(_)
        | Kind::MemoryAccessFinished(_)
        | Kind::ThreadStopping(_)
        | Kind::MailDelivered(_)
        | Kind::SpeechStarted(_)
        | Kind::OutcomeOpened(_)
        | Kind::EvaluationStarted(_)
        | Kind::CopyRefused(_)
        | Kind::CopyPlaced(_)
        | Kind::CopyRemoving(_)
        | Kind::CopyRemoved(_)
        | Kind::BaselineAmending(_)
        | Kind::BaselineAmended(_) => {}
    }
    event
}
