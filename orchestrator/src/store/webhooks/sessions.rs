//! What a commit to a session's log means to webhooks.

use berth_api::v1::event::Kind;
use berth_api::v1::{CloseReason, Event, Session, SessionState, StopReason};

use super::{EventType, Notification};

/// The notifications for `events`, which took a session from the state `before` to `session`.
/// A sub-agent has none of its own: its parent's log tells of it.
pub(in crate::store) fn of_commit(
    before: SessionState,
    events: &[Event],
    session: &Session,
) -> Vec<Notification> {
    let mut found = Vec::new();
    if !session.parent_session_id.is_empty() {
        return found;
    }
    let about = |event_type: EventType| event_type.of(&session.session_id);
    let about_thread = |event_type, id| about(event_type).with("session_thread_id", id);
    let mut has_asked = false;
    let mut has_changed_turn = false;
    for kind in events.iter().filter_map(|event| event.kind.as_ref()) {
        match kind {
            Kind::TurnStarted(_) => {
                has_changed_turn = true;
                found.push(about(EventType::SessionRunStarted));
            }
            Kind::TurnEnded(result) => {
                has_changed_turn = true;
                if result.stop_reason() == StopReason::BudgetReached {
                    found.push(about(EventType::SessionBudgetReached));
                }
                found.push(about(EventType::SessionIdled));
            }
            Kind::ApprovalRequested(_) | Kind::ToolCallDeferred(_) | Kind::InputRequested(_) => {
                has_asked = true;
            }
            Kind::ThreadWaiting(thread) => has_asked |= !thread.pending_actions.is_empty(),
            Kind::ModelCallFailed(failure) if failure.retry.is_some() => {
                found.push(about(EventType::SessionRescheduled));
            }
            Kind::SessionUpdated(_) => found.push(about(EventType::SessionUpdated)),
            Kind::EvaluationFinished(_) => found.push(about(EventType::SessionEvaluationEnded)),
            Kind::ThreadStarted(thread) => {
                found.push(about_thread(EventType::ThreadCreated, &thread.session_id));
            }
            Kind::ThreadEnded(thread) => {
                found.push(about_thread(EventType::ThreadIdled, &thread.session_id));
                found.push(about_thread(EventType::ThreadTerminated, &thread.session_id));
            }
            Kind::SessionClosed(closed) => {
                found.push(about(EventType::SessionTerminated));
                if closed.reason() != CloseReason::Expired {
                    found.push(about(EventType::SessionArchived));
                }
            }
            _ => {}
        }
    }
    if has_asked && !session.pending_actions.is_empty() {
        found.push(about(EventType::SessionRequiresAction));
    }
    // No event marks the start or the end of a wait.
    let was_waiting = before == SessionState::Waiting && !has_changed_turn;
    match session.state() {
        SessionState::Waiting if !was_waiting => found.push(about(EventType::SessionIdled)),
        SessionState::Running if was_waiting => found.push(about(EventType::SessionRunStarted)),
        _ => {}
    }
    found
}
