//! Tests the CLI's commands that list, show, interrupt, archive and delete sessions.

use berth_api::v1::CreateSessionRequest;
use berth_tests::{Launch, model::Model};

use super::{User, obedient};

#[tokio::test]
async fn sessions_are_listed_shown_archived_and_deleted() {
    let model = Model::start(obedient).await;
    let user = User::without_sandbox(&model).await;
    user.ok("run -s old --label team=red 'Count\n  the files'").await;
    user.ok("run -s new hello").await;
    let ids = async |flags: &str| -> Vec<String> {
        let table = user.ok(&format!("sessions list {flags}")).await;
        table.lines().skip(1).map(|row| row.split(' ').next().unwrap().into()).collect()
    };
    assert_eq!(ids("").await, ["new", "old"]);
    assert_eq!(ids("--label team=red").await, ["old"]);
    let shown = user.ok("sessions show old").await;
    for part in ["Count the files\n", "team=red\n", "completed\n", "default:\n  You said: Count\n"]
    {
        assert!(shown.contains(part), "no {part:?} in:\n{shown}");
    }

    assert_eq!(user.ok("sessions archive old").await, "archived old\n");
    assert_eq!(ids("--state archived").await, ["old"]);
    user.berth("run -s old more").await.exited(1).said("archived");
    let partly = user.berth("sessions delete missing new").await.exited(1);
    assert_eq!(partly.said("not deleted: missing").stdout, "deleted new\n");
    assert_eq!(ids("").await, ["old"]);
}

#[tokio::test]
async fn a_long_list_says_that_it_was_truncated_and_a_closed_pipe_ends_it_quietly() {
    let user = User::of(Launch::orchestrator_alone()).await;
    let sessions = user.server.sessions();
    let create = async |_| sessions.clone().create_session(CreateSessionRequest::default()).await;
    futures::future::try_join_all((0..102).map(create)).await.unwrap();
    let cut = user.berth("sessions list").await.exited(0).said("raise --limit");
    assert_eq!(cut.stdout.lines().count(), 101);
    assert_eq!(user.json("sessions list --json --limit 500").await.as_array().unwrap().len(), 102);

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = user.command("sessions list --limit 500");
    let child = command.stdout(writer).stderr(std::process::Stdio::piped()).spawn().unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(141), vec![]));
}

#[tokio::test]
async fn a_running_turn_is_interrupted_from_another_terminal() {
    let thinking = berth_tests::model::Barrier::new();
    let model = Model::replies([berth_tests::model::Reply::empty().held(&thinking)]).await;
    let user = User::without_sandbox(&model).await;
    let running = user.start("run --session a hi");
    thinking.arrived().await;
    assert_eq!(user.ok("sessions interrupt a").await, "interrupted turn 1\n");
    running.finish().await.exited(130);
    user.berth("sessions interrupt a").await.exited(1).said("no running turn");
}
