//! Formats milestones: events that are not part of the conversation but help a reader follow it,
//! such as a compaction or the start of a sub-agent.

use berth_api::v1::{Goal, ModelChangeReason, RewindScope, Todo, TodoStatus, event::Kind};

use super::{one_line, stop_reason, tokens};
use crate::schema;

const DETAIL_CHARACTERS: usize = 120;

/// The text for such an event, and `None` for any other.
pub fn milestone(kind: &Kind) -> Option<String> {
    let line = match kind {
        Kind::ThreadStarted(it) => {
            format!("sub-agent {} started: session {}", it.thread, it.session_id)
        }
        Kind::ThreadEnded(it) => {
            let result = it.result.as_ref()?;
            let (reason, used) = (stop_reason(result.stop_reason()), tokens(result.usage));
            format!(
                "sub-agent {} ended: {reason}; steps: {}; tokens: {used}",
                it.thread, result.steps
            )
        }
        Kind::SpeechStarted(it) => format!("{} speaks", it.agent_id),
        Kind::EvaluationStarted(it) => format!("evaluation {} started", it.attempt),
        Kind::EvaluationFinished(it) => {
            let verdict = schema::short_name("EvaluationVerdict", it.verdict().as_str_name());
            let head = format!("evaluation {}: {}", it.attempt, verdict.replace('_', " "));
            detailed(&head, &it.feedback)
        }
        Kind::ModelChanged(it) => match it.reason() {
            ModelChangeReason::Fallback => {
                format!("falling back to {} instead", it.model.as_ref()?.name)
            }
            ModelChangeReason::Return => format!("returning to {}", it.model.as_ref()?.name),
            ModelChangeReason::Unspecified => return None,
        },
        Kind::RequestRepaired(it) => detailed("request repaired", &it.description),
        Kind::ResultsPruned(_) => "old tool results were dropped from the context".into(),
        Kind::ContextCompacted(it) if it.error.is_empty() => {
            compacted(it.tokens_before, it.tokens_after)
        }
        Kind::ContextCompacted(it) => detailed("the context was not compacted", &it.error),
        Kind::GoalChanged(it) => it.goal.as_ref().map_or("goal cleared".into(), goal),
        Kind::SessionForked(it) => {
            format!("forked from {} after turn {}", it.source_session_id, it.turn)
        }
        Kind::SkillProposed(it) if it.error.is_empty() => {
            format!("skill candidate {}", it.candidate_id)
        }
        Kind::SkillProposed(it) => detailed("no skill was learned", &it.error),
        Kind::SurveyFinished(it) => {
            let files = it.instructions.iter().filter(|file| !file.text.is_empty());
            let paths = Vec::from_iter(files.map(|file| file.path.as_str()));
            if paths.is_empty() {
                return None;
            }
            detailed("project instructions", &paths.join(", "))
        }
        Kind::TodosChanged(it) => return Some(todos(&it.todos)),
        Kind::SessionRewound(it) => rewound(it.scope(), it.turn),
        _ => return None,
    };
    Some(format!("[{line}]"))
}

pub fn compacted(before: i64, after: i64) -> String {
    format!("compacted from {before} to {after} tokens")
}

pub fn rewound(scope: RewindScope, turn: i32) -> String {
    let what = match scope {
        RewindScope::Conversation => "the conversation",
        RewindScope::Files => "the files",
        RewindScope::Both | RewindScope::Unspecified => "the conversation and files",
    };
    format!("rewound {what} to the end of turn {turn}")
}

fn todos(todos: &[Todo]) -> String {
    let line = |todo: &Todo| {
        let mark = match todo.status() {
            TodoStatus::Unspecified | TodoStatus::Pending => ' ',
            TodoStatus::InProgress => '>',
            TodoStatus::Completed => 'x',
        };
        format!("\n  [{mark}] {}", one_line(&todo.content, DETAIL_CHARACTERS))
    };
    format!("[to-do list]{}", String::from_iter(todos.iter().map(line)))
}

fn goal(goal: &Goal) -> String {
    let state = schema::short_name("GoalState", goal.state().as_str_name());
    let detail = if goal.note.is_empty() { &goal.objective } else { &goal.note };
    detailed(&format!("goal {state}"), detail)
}

fn detailed(head: &str, detail: &str) -> String {
    match one_line(detail, DETAIL_CHARACTERS) {
        detail if detail.is_empty() => head.into(),
        detail => format!("{head}: {detail}"),
    }
}
