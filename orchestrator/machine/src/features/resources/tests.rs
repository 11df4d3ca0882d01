use berth_api::v1::session_resource::Kind as ResourceKind;
use berth_api::v1::{FileResource, ResourceChanged, SessionCreated, SessionResource};

use super::{Change, Work, WorkResult, moved_note};
use crate::testing::*;
use crate::{Command, Rejection};

fn file(path: &str) -> SessionResource {
    let file = FileResource { filename: "data.csv".into(), size_bytes: 3, ..Default::default() };
    let (resource_id, kind) = (path.into(), Some(ResourceKind::File(file)));
    SessionResource { resource_id, path: path.into(), kind, ..Default::default() }
}

fn change(path: &str, removed: bool) -> Command {
    Command::ChangeResource(Box::new(ResourceChanged { resource: Some(file(path)), removed }))
}

fn with_file() -> Scenario {
    let (agent, files) = (Some(agent_with(&["bash"])), vec![file("/a")]);
    Scenario::create(SessionCreated { agent, files, ..Default::default() })
}

/// Finishes the work in flight, and returns what it was.
fn mount(session: &mut Scenario, error: &str) -> Vec<String> {
    assert!(session.running_tools().is_empty());
    let Work { changes, .. } = session.work(Kind::ResourcesMounting);
    let mounted = berth_api::v1::ResourcesMounted { error: error.into(), ..Default::default() };
    session.finish(Kind::ResourcesMounting, WorkResult(mounted));
    let describe = |change| match change {
        Change::Remove { path } => format!("remove {path}"),
        Change::Write { path, keep_existing: true, .. } => format!("ensure {path}"),
        Change::Write { path, .. } => format!("write {path}"),
    };
    changes.into_iter().map(describe).collect()
}

#[test]
fn the_model_is_told_of_a_file_and_no_sandbox_starts_for_it() {
    let mut session = with_file();
    session.turn("Hi", "Hello.").turn("Bye", "Bye.");
    assert_eq!(
        session.notices("resources"),
        ["[These are now the files that the user has given you:\n- /a (\"data.csv\", 3 bytes)]"]
    );
    assert_eq!(session.count(Kind::SandboxRequested), 0);
}

#[test]
fn each_change_is_made_once_before_the_next_command_even_across_a_crash() {
    let mut session = with_file();
    session.send("Look").call_bash("cat").assert_resumes_after_crash(Kind::ResourcesMounting);
    assert_eq!(mount(&mut session, ""), ["write /a"]);
    session.tool_returns("ok").call_bash("ls").tool_returns("ok");
    session.command(change("/b", false)).command(change("/a", true)).call_bash("ls");
    assert_eq!(mount(&mut session, ""), ["remove /a", "write /b"]);
}

#[test]
fn a_file_that_was_never_written_is_not_removed() {
    let mut session = with_file();
    session.command(change("/a", true)).command(change("/b", false));
    assert_eq!(mount(session.send("Look").call_bash("ls"), "/b: the disk is full"), ["write /b"]);
    session.tool_returns("ok").command(change("/b", true)).command(change("/c", false));
    assert_eq!(mount(session.call_bash("ls"), ""), ["write /c"]);
}

#[test]
fn a_file_that_had_to_go_elsewhere_is_removed_only_there() {
    let mut session = with_file();
    session.send("Look").call_bash("ls");
    let moved = vec![moved_note("/a")];
    let mounted = berth_api::v1::ResourcesMounted { moved, ..Default::default() };
    session.finish(Kind::ResourcesMounting, WorkResult(mounted));
    session.tool_returns("ok").command(change("/a", true));
    assert_eq!(mount(session.call_bash("ls"), ""), ["remove /mnt/session/uploads/a"]);
}

#[test]
fn a_fork_or_a_rewind_gets_a_missing_file_but_keeps_an_edited_one() {
    let mut session = with_file();
    mount(session.send("Edit").call_bash("sed"), "");
    session.tool_returns("ok").reply("Done.");
    assert_eq!(mount(session.fork().send("Look").call_bash("cat"), ""), ["ensure /a"]);
    session.rewind(0);
    assert_eq!(mount(session.send("Look").call_bash("cat"), ""), ["ensure /a"]);
}

#[test]
fn a_failure_is_reported_and_tried_again_in_the_next_turn() {
    let mut session = with_file();
    mount(session.send("Look").call_bash("cat"), "/a: the disk is full");
    session.tool_returns("ok").call_bash("ls").tool_returns("ok").reply("It is missing.");
    assert_eq!(session.notices("resources/problem").len(), 1);
    assert_eq!(mount(session.send("Again").call_bash("cat"), ""), ["ensure /a"]);
}

#[test]
fn a_file_cannot_go_where_another_is() {
    let session = with_file();
    assert_eq!(session.rejection(change("/a/b", false)), Rejection::PathTaken);
    assert_eq!(session.rejection(change("/mnt/session/uploads/a", false)), Rejection::PathTaken);
    assert_eq!(session.rejection(change("/b", true)), Rejection::NoSuchResource);
}
