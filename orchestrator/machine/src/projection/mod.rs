//! What clients may see of a session's event log.
//!
//! The log holds things that are for the model or the server alone: answers that have not passed
//! their checks ("held" answers), text that may quote them, the encrypted originals of masked text,
//! and decisions that are recorded only for replay. Every event goes through [`for_clients`] before
//! a client or an observer hook gets it.
//!
//! The projection is private by default. An event whose kind is not listed here keeps its sequence
//! and time, so that the log has no gaps, and loses everything else. A new field of a listed kind
//! fails a test until it is cleared here or named in `public_fields.txt`.

mod history;
#[cfg(test)]
mod public_fields;

use berth_api::v1::content_block::Block;
use berth_api::v1::event::Kind;
use berth_api::v1::pending_action::Action;
use berth_api::v1::{
    ContentBlock, Event, ThreadEnded, ThreadReport, ThreadWaiting, ToolCallDeferred, ToolResult,
    TurnResult,
};

pub use self::history::History;

/// The author of a user's messages.
pub(crate) const USER: &str = "user";
/// The author of notices, summaries and tool results.
pub(crate) const BERTH: &str = "berth";
/// The prefix on the topic of a notice whose text only the model may read.
pub(crate) const HELD_TOPIC: &str = "held/";
const HELD_NOTICE: &str = "[The answer was sent back. Only the model is told why.]";

/// The event as clients see it.
pub fn for_clients(mut event: Event) -> Event {
    for call in client_calls(&mut event) {
        call.sealed_arguments.clear();
    }
    if let Some(
        Kind::ThreadWaiting(ThreadWaiting { pending_actions, .. })
        | Kind::ParentTold(ThreadReport { pending_actions, .. }),
    ) = &mut event.kind
    {
        for pending in pending_actions {
            if let Some(Action::Input(question)) = &mut pending.action {
                question.sealed_continuation.clear();
            }
        }
    }
    event.format = 0;
    event.kind = event.kind.and_then(redact);
    event
}

/// Removes the private fields of an event. Returns `None` if the whole of it is private.
fn redact(mut kind: Kind) -> Option<Kind> {
    match &mut kind {
        Kind::ModelCallFinished(reply) => {
            strip_sealed(&mut reply.content);
            reply.concurrent_call_ids.clear();
            reply.address_id = 0;
            if reply.held {
                withhold(&mut reply.content);
            }
        }
        Kind::MessageReceived(message) => strip_sealed(&mut message.content),
        Kind::NoticeAdded(notice) => {
            if let Some(topic) = notice.topic.strip_prefix(HELD_TOPIC) {
                notice.topic = topic.into();
                notice.text = HELD_NOTICE.into();
            }
        }
        Kind::CellCalledTool(called) => {
            called.concurrent = false;
            if let Some(call) = &mut called.call {
                call.sealed_arguments.clear();
            }
        }
        // Hooks have not approved this result yet.
        Kind::ToolCallReturned(returned) => {
            if let Some(result) = returned.result.take() {
                returned.result =
                    Some(ToolResult { call_id: result.call_id, ..Default::default() });
            }
        }
        Kind::ToolCallStarted(started) => {
            started.only_reads_files = false;
            started.delegated = false;
        }
        Kind::ToolCallFinished(finished) => {
            finished.whole_text_path.clear();
            finished.ends_turn = false;
            finished.record.clear();
            if let Some(result) = &mut finished.result {
                result.sealed_text.clear();
            }
        }
        Kind::HookAnswered(answer) => {
            answer.sealed_replacement.clear();
            if let Some(replacement) = &mut answer.replacement {
                replacement.clear();
            }
            if answer.held {
                answer.reason.clear();
            }
        }
        Kind::ContextCompacted(compacted) => {
            if compacted.held {
                compacted.text.clear();
            }
        }
        Kind::WorkspaceChanged(changed) => {
            for file in &mut changed.uploaded_files {
                file.sealed_path.clear();
                // A digest would confirm a guess at a file that contains only a secret.
                file.digest.clear();
            }
        }
        Kind::ResultsPruned(pruned) => {
            pruned.note.clear();
            pruned.min_bytes = 0;
        }
        // Its error was checked for quotes of a held answer before it was logged.
        Kind::ModelCallFailed(failed) => {
            failed.backoff = None;
            failed.address_id = 0;
            failed.last_reply_time = None;
        }
        Kind::HookCalled(called) => called.arguments_json.clear(),
        // A hook may have rewritten it.
        Kind::JobChanged(job) => job.command.clear(),
        Kind::ThreadStarted(started) => started.task = None,
        Kind::SideCallFinished(finished) => {
            finished.text.clear();
            finished.address_id = 0;
        }
        Kind::EvaluationFinished(evaluation)
        | Kind::TurnEnded(TurnResult { evaluation: Some(evaluation), .. })
        | Kind::ThreadEnded(ThreadEnded {
            result: Some(TurnResult { evaluation: Some(evaluation), .. }),
            ..
        })
        | Kind::ParentTold(ThreadReport {
            result: Some(TurnResult { evaluation: Some(evaluation), .. }),
            ..
        }) => evaluation.held_feedback.clear(),
        Kind::SessionRewound(rewound) => rewound.messages.clear(),
        Kind::ThreadAnswered(answer) => {
            answer.text.clear();
            if let Some(input) = &mut answer.input {
                input.sealed_content.clear();
            }
        }
        Kind::InputRequested(question) => question.sealed_continuation.clear(),
        Kind::InputAnswered(answer) => answer.sealed_content.clear(),
        other => {
            if !(is_screened(other) || is_tool_activity(other) || has_no_model_text(other)) {
                return None;
            }
        }
    }
    Some(kind)
}

/// Events whose text is a released answer, or was checked for quotes of a held answer before it
/// was logged.
fn is_screened(kind: &Kind) -> bool {
    matches!(
        kind,
        Kind::OutputReleased(_)
            | Kind::TurnStopping(_)
            | Kind::TurnEnded(_)
            | Kind::GoalChanged(_)
            | Kind::MemoryAccessStarted(_)
            | Kind::SkillProposed(_)
            | Kind::SpeechEnded(_)
            | Kind::ThreadEnded(_)
            | Kind::ParentTold(_)
    )
}

/// Events about tool calls, their results and files, none of which are held.
fn is_tool_activity(kind: &Kind) -> bool {
    matches!(
        kind,
        Kind::ToolCallDeferred(_)
            | Kind::ApprovalRequested(_)
            | Kind::ThreadWaiting(_)
            | Kind::InspectionFinished(_)
            | Kind::SurveyStarted(_)
            | Kind::SurveyFinished(_)
            | Kind::MemoryStoresSyncing(_)
            | Kind::MemoryStoresSynced(_)
            | Kind::TodosChanged(_)
    )
}

fn has_no_model_text(kind: &Kind) -> bool {
    matches!(
        kind,
        Kind::SessionCreated(_)
            | Kind::SessionUpdated(_)
            | Kind::SessionClosed(_)
            | Kind::MessageSteered(_)
            | Kind::MessageDropped(_)
            | Kind::TurnStarted(_)
            | Kind::TurnWaiting(_)
            | Kind::ContextOpened(_)
            | Kind::ModelsDescribed(_)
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
            | Kind::FilesDelivering(_)
            | Kind::FilesDelivered(_)
            | Kind::ResourceChanged(_)
            | Kind::ResourcesMounting(_)
            | Kind::ResourcesMounted(_)
            | Kind::ContextSet(_)
            | Kind::ModelChanged(_)
            | Kind::SideCallStarted(_)
            | Kind::CompactionRequested(_)
            | Kind::RequestRepaired(_)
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
            | Kind::BaselineAmended(_)
    )
}

/// If `event` adds a message to the model's conversation whose text clients may not read, the
/// sequence of that message.
pub fn held_message(event: &Event) -> Option<i64> {
    match event.kind.as_ref()? {
        Kind::ModelCallFinished(reply) if reply.held => Some(event.sequence),
        Kind::NoticeAdded(notice) if notice.topic.starts_with(HELD_TOPIC) => Some(event.sequence),
        // A summary is placed before every other message, with sequence 0.
        Kind::ContextCompacted(compacted) if compacted.held => Some(0),
        _ => None,
    }
}

/// Removes everything but the tool calls from a held message.
pub(crate) fn withhold(content: &mut Vec<ContentBlock>) {
    content.retain_mut(|part| {
        let Some(Block::ToolCall(call)) = &mut part.block else { return false };
        if speaks_to_user(&call.name) {
            call.arguments_json = "{}".into();
            part.provider_json.clear();
        }
        true
    });
}

/// Whether a tool's arguments are text for the user, and so are held like an answer. Clients get
/// this tool's note in a later event, once it has been checked.
pub(crate) fn speaks_to_user(tool: &str) -> bool {
    tool == "update_goal"
}

/// Removes the encrypted originals from the tool calls and results in a message.
pub(crate) fn strip_sealed(content: &mut [ContentBlock]) {
    for part in content {
        match &mut part.block {
            Some(Block::ToolCall(call)) => call.sealed_arguments.clear(),
            Some(Block::ToolResult(result)) => result.sealed_text.clear(),
            _ => {}
        }
    }
}

/// The calls in an event that wait for a client to run them. The server decrypts their arguments
/// for the client before it projects the event.
pub fn client_calls(event: &mut Event) -> Vec<&mut ToolCallDeferred> {
    match &mut event.kind {
        Some(Kind::ToolCallDeferred(call)) => vec![call],
        Some(
            Kind::ThreadWaiting(ThreadWaiting { pending_actions, .. })
            | Kind::ParentTold(ThreadReport { pending_actions, .. }),
        ) => {
            let calls = pending_actions.iter_mut().filter_map(|it| match &mut it.action {
                Some(Action::ToolCall(call)) => Some(call),
                _ => None,
            });
            calls.collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use berth_api::v1::{ModelCallFinished, NoticeAdded, ToolCall};

    use super::*;

    fn project(kind: Kind) -> Option<Kind> {
        for_clients(Event { sequence: 1, kind: Some(kind), ..Default::default() }).kind
    }

    fn reply(held: bool, blocks: Vec<Block>) -> Kind {
        let content = blocks
            .into_iter()
            .map(|block| ContentBlock { block: Some(block), ..Default::default() });
        Kind::ModelCallFinished(ModelCallFinished {
            content: content.collect(),
            held,
            ..Default::default()
        })
    }

    fn call(name: &str, arguments: &str, sealed: &'static str) -> Block {
        Block::ToolCall(ToolCall {
            name: name.into(),
            arguments_json: arguments.into(),
            sealed_arguments: sealed.into(),
            ..Default::default()
        })
    }

    #[test]
    fn a_reply_loses_only_its_encrypted_arguments() {
        let with =
            |sealed| reply(false, vec![Block::Text("Hi".into()), call("bash", "ls", sealed)]);
        assert_eq!(project(with("ciphertext")), Some(with("")));
    }

    #[test]
    fn a_held_reply_keeps_its_tool_calls_but_no_text_for_the_user() {
        let stored =
            vec![Block::Text("Hi".into()), call("bash", "ls", ""), call("update_goal", "Hi", "")];
        let shown = vec![call("bash", "ls", ""), call("update_goal", "{}", "")];
        assert_eq!(project(reply(true, stored)), Some(reply(true, shown)));
    }

    #[test]
    fn a_held_notice_keeps_its_topic_but_not_its_text() {
        let notice = |topic: &str, text: &str| {
            Kind::NoticeAdded(NoticeAdded {
                topic: topic.into(),
                text: text.into(),
                ..Default::default()
            })
        };
        assert_eq!(
            project(notice("held/revision", "a quote")),
            Some(notice("revision", HELD_NOTICE))
        );
    }
}
