//! The `todo_write` tool.

use std::sync::LazyLock;

use berth_api::v1::event::Kind;
use berth_api::v1::{Todo, TodoStatus, TodosChanged, ToolOutcome};
use serde::Deserialize;
use serde_json::Value;

use crate::core::calls::{Call, ToolOutput};
use crate::core::text::one_line;
use crate::core::tools::{ArgumentError, Definitions, Handler, Source, Tool, typed};
use crate::core::{Events, State, Turn};

/// The list is part of every listing of its session, so it is kept small.
const MAX_ITEMS: usize = 50;
const MAX_ITEM_CHARACTERS: usize = 300;

static TOOLS: LazyLock<Definitions> =
    LazyLock::new(|| Definitions::parse(include_str!("tools.json")));

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Arguments {
    TodoWrite { todos: Vec<Item> },
}

#[derive(Deserialize)]
struct Item {
    content: String,
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Pending,
    InProgress,
    Completed,
}

pub fn todo_write() -> Tool {
    Tool {
        read_only: true,
        takes_masked_arguments: true,
        ..TOOLS.tool("todo_write", Source::handler(TodoWrite))
    }
}

struct TodoWrite;

impl Handler for TodoWrite {
    /// An agent that was saved before the name was reserved keeps its own tool.
    fn is_available(&self, state: &State, tool: &str) -> bool {
        state.agent.client_tools.iter().all(|own| own.name != tool)
    }

    fn check(&self, tool: &Tool, arguments: &Value) -> Result<(), ArgumentError> {
        let Arguments::TodoWrite { todos } = typed(tool.name(), arguments)?;
        let fits =
            |item: &Item| (1..=MAX_ITEM_CHARACTERS).contains(&item.content.trim().chars().count());
        if todos.len() > MAX_ITEMS {
            Err(ArgumentError::Rule("todos: the limit is 50 items; drop those that are done"))
        } else if !todos.iter().all(fits) {
            Err(ArgumentError::Rule("todos: each `content` must have 1 to 300 characters"))
        } else {
            Ok(())
        }
    }

    fn answer(&self, state: &State, _: &Turn, call: &Call) -> Option<Events> {
        let Arguments::TodoWrite { todos } = call.parse_masked()?;
        let todos = Vec::from_iter(todos.into_iter().map(Todo::from));
        let done = todos.iter().filter(|todo| todo.status() == TodoStatus::Completed).count();
        let report = ToolOutput::ok(format!("Saved: {done} of {} completed.", todos.len()));
        Some(vec![
            Kind::TodosChanged(TodosChanged { todos }),
            call.finish(state, ToolOutcome::Ran, report),
        ])
    }
}

impl From<Item> for Todo {
    fn from(Item { content, status }: Item) -> Self {
        let status = match status {
            Status::Pending => TodoStatus::Pending,
            Status::InProgress => TodoStatus::InProgress,
            Status::Completed => TodoStatus::Completed,
        };
        Self { content: one_line(&content), status: status.into() }
    }
}
