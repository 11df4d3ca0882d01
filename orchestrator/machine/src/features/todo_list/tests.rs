use serde_json::Value;

use crate::Command;
use crate::testing::*;

fn list(items: &[(&str, &str)]) -> Value {
    let item = |(content, status): &(&str, &str)| json!({ "content": content, "status": status });
    json!({ "todos": Vec::from_iter(items.iter().map(item)) })
}

fn shown(session: &Scenario) -> Vec<(String, TodoStatus)> {
    let todos = session.state().summary().todos;
    todos.iter().map(|todo| (todo.content.clone(), todo.status())).collect()
}

fn planned() -> Scenario {
    let mut session = Scenario::new(agent_with(&["todo_write"]));
    session.send("Go").call("todo_write", list(&[("Build", "completed"), ("Test", "pending")]));
    session
}

#[test]
fn clients_see_the_latest_list() {
    let mut session = planned();
    session.assert_tool_result(CallStatus::Ran, "Saved: 1 of 2 completed.");
    session.call("todo_write", list(&[("Test\nit", "in_progress")]));
    assert_eq!(shown(&session), [("Test it".into(), TodoStatus::InProgress)]);
}

#[test]
fn the_list_is_repeated_beside_a_summary() {
    let mut session = planned();
    session.reply("Later.").send("And?").reply("Soon.");
    session.command(Command::Compact(Default::default())).reply_to_side_call("Work began.");
    session.send("Go on");
    assert!(session.sent()[0].ends_with("[Your to-do list:\n- completed: Build\n- pending: Test]"));
}

#[test]
fn a_fork_and_a_rewind_have_the_list_of_their_turn() {
    let mut session = planned();
    session.reply("Later.");
    let first = shown(&session);
    session.send("Stop").call("todo_write", list(&[])).reply("Stopped.");
    assert_eq!(shown(&session.fork_at(1)), first);
    assert_eq!(shown(session.rewind_only(RewindScope::Files, 1)), []);
    assert_eq!(shown(session.rewind(1)), first);
}

#[test]
fn a_list_past_its_limits_is_refused_and_the_old_one_stays() {
    let mut session = planned();
    let (long, longest) = ("é".repeat(301), "é".repeat(300));
    for (items, problem) in [
        (vec![("a", "pending"); 51], "50 items"),
        (vec![(long.as_str(), "pending")], "300 characters"),
        (vec![(" ", "pending")], "300 characters"),
        (vec![("a", "done")], "expected one of `pending`"),
    ] {
        session.call("todo_write", list(&items));
        assert!(session.tool_result().text.contains(problem), "{}", session.tool_result().text);
        assert_eq!(shown(&session).len(), 2);
    }
    session.call("todo_write", list(&[(longest.as_str(), "pending"); 50]));
    assert_eq!(shown(&session).len(), 50);
}

#[test]
fn an_agents_own_tool_of_that_name_is_kept() {
    let toolset = Some(Toolset::default());
    let agent =
        Agent { toolset, client_tools: vec![client_tool("todo_write")], ..Default::default() };
    let mut session = Scenario::new(agent);
    session.send("Go").call("todo_write", json!({}));
    assert_eq!(session.count(Kind::ToolCallDeferred), 1);
}
