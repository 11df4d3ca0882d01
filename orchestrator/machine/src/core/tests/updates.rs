//! A client's changes to a session's title, labels and tools.

use crate::testing::*;
use crate::{Command, MAX_LABELS, Rejection, UpdateSession};

fn update(change: UpdateSession) -> Command {
    Command::Update(Box::new(change))
}

fn titled(title: &str) -> Command {
    update(UpdateSession { title: Some(title.into()), ..Default::default() })
}

fn with_tool(name: &str) -> Agent {
    Agent { agent_id: "agent".into(), client_tools: vec![client_tool(name)], ..Default::default() }
}

fn retooled(name: &str) -> Command {
    update(UpdateSession { agent: Some(with_tool(name)), ..Default::default() })
}

#[test]
fn only_what_changed_is_logged() {
    let mut session = Scenario::new(with_tool("old"));
    session.command(titled("A")).command(titled("A")).command(retooled("old"));
    let expected = SessionUpdated { title: Some("A".into()), ..Default::default() };
    assert_eq!(session.events(Kind::SessionUpdated), [expected]);
}

#[test]
fn labels_are_patched_up_to_their_limit() {
    let labelled = |names: std::ops::Range<usize>, removed: &[&str]| {
        let labels = names.map(|name| (name.to_string(), String::new())).collect();
        let remove_labels = removed.iter().map(|name| (*name).into()).collect();
        update(UpdateSession { labels, remove_labels, ..Default::default() })
    };
    let mut session = Scenario::new(Agent::default());
    session.command(labelled(0..MAX_LABELS, &[]));
    assert_eq!(session.rejection(labelled(100..101, &[])), Rejection::TooManyLabels);
    let labels = session.command(labelled(100..101, &["0"])).state().summary().labels;
    assert!(labels.contains_key("100") && labels.contains_key("1") && !labels.contains_key("0"));
}

#[test]
fn tools_change_between_turns_and_open_an_epoch() {
    let mut session = Scenario::new(with_tool("old"));
    assert_eq!(
        session.send("One").command(titled("A")).rejection(retooled("new")),
        Rejection::Busy
    );
    assert_eq!(session.reply("Done.").command(retooled("new")).send("Two").tool_names(), ["new"]);
    assert_eq!(session.count(Kind::ContextOpened), 2);
}

#[test]
fn a_rewind_keeps_an_update_and_a_fork_has_those_before_its_moment() {
    let mut session = Scenario::new(with_tool("old"));
    session.turn("One", "Done.").command(retooled("new")).command(titled("A"));
    assert_eq!(session.fork().send("Two").tool_names(), ["new"]);
    assert_eq!(session.fork_at(1).send("Two").tool_names(), ["old"]);
    assert_eq!(session.rewind(0).send("Two").tool_names(), ["new"]);
    assert_eq!(session.state().summary().title, "A");
}

#[test]
fn running_time_leaves_out_idle_time_and_waits_for_a_client() {
    let mut session = Scenario::new(with_tool("ask"));
    session.send("One").wait(seconds(2)).call("ask", json!({})).wait(seconds(100)).submit("Yes");
    session.wait(seconds(3)).reply("Done.").wait(seconds(100));
    session.send("Two").wait(seconds(4)).reply("Done.");
    assert_eq!(session.state().summary().running_time, proto_seconds(9));
}
