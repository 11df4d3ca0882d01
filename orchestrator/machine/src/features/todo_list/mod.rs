//! The agent's to-do list. It is repeated beside every summary, and clients see it in the session.

#[cfg(test)]
mod tests;
mod tool;

use berth_api::v1::event::Kind;
use berth_api::v1::{RewindScope, Session, SessionRewound, Todo, TodoStatus};

use crate::core::feature::Sections;
use crate::core::slots::slot;
use crate::core::tools::Tool;
use crate::core::{Entry, Feature, State};

pub(crate) struct TodoList;

#[derive(Clone, Debug, Default, PartialEq)]
struct List(Vec<Todo>);
slot!(List, Conversation);

impl Feature for TodoList {
    fn apply(&self, state: &mut State, Entry { kind, .. }: Entry) {
        match kind {
            Kind::TodosChanged(changed) => *state.get_mut() = List(changed.todos.clone()),
            Kind::SessionRewound(rewound) if rewound.scope() != RewindScope::Files => {
                *state.get_mut() = List(rewound.todos.clone())
            }
            _ => {}
        }
    }

    fn save_point(&self, state: &State, point: &mut SessionRewound) {
        point.todos.clone_from(&state.get::<List>().0);
    }

    fn reminders(&self, state: &State, sections: &mut Sections) {
        let List(todos) = state.get();
        if !todos.is_empty() {
            let lines = Vec::from_iter(todos.iter().map(line));
            sections.closing.push(format!("Your to-do list:\n{}", lines.join("\n")));
        }
    }

    fn tools(&self) -> Vec<Tool> {
        vec![tool::todo_write()]
    }

    fn describe(&self, state: &State, session: &mut Session) {
        session.todos.clone_from(&state.get::<List>().0);
    }
}

fn line(todo: &Todo) -> String {
    let status = match todo.status() {
        TodoStatus::Unspecified | TodoStatus::Pending => "pending",
        TodoStatus::InProgress => "in_progress",
        TodoStatus::Completed => "completed",
    };
    format!("- {status}: {}", todo.content)
}
