//! Tests several orchestrator replicas on one PostgreSQL database.

use berth_api::v1::delta::Content;
use berth_api::v1::{StopReason, StreamTurnsRequest, ToolOutcome};
use berth_tests::model::Model;
use berth_tests::{Launch, Postgres, Service, docker, eventually};

use super::inbox::waiting_model;
use super::recovery::{assert_ran_once, assert_told, running};
use super::{Chat, Stack, obey};

/// The second replica is started later, so that the first is known to hold the session's lease.
struct Replicas {
    first: Stack,
    postgres: Postgres,
}

impl Replicas {
    async fn start(model: Model, lease: &str) -> Self {
        let postgres = Postgres::start().await;
        let flags = |launch: Launch| launch.flag("database", postgres.url()).flag("lease", lease);
        Self { first: Stack::of(model, Launch::sandbox(), flags).await, postgres }
    }

    async fn second(&self) -> (Service, Chat) {
        let launch = Launch::orchestrator(&self.first.sandbox).model(&self.first.model);
        let second = launch.flag("database", self.postgres.url()).start().await;
        let chat = Chat::new(&second, "a");
        (second, chat)
    }
}

#[tokio::test]
async fn any_replica_serves_any_call_including_live_text() {
    let (model, barrier) = waiting_model().await;
    let replicas = Replicas::start(model, "1h").await;
    let (_, gate) = running(&replicas.first).await;
    let (second, chat) = replicas.second().await;
    let mut watcher = chat.watch(chat.get().await.last_sequence).await;
    let mut turns = chat.client().stream_turns(StreamTurnsRequest::default()).await.unwrap();
    // A replica keeps the lease while the session has work, so the same one runs this turn too.
    chat.send("Wait").await;
    watcher.next().await.unwrap();
    gate.open();
    assert_eq!(watcher.delta().await, Content::Stdout("through\n".into()));
    watcher.rest_of_turn().await;
    assert!(matches!(watcher.delta().await, Content::Text(text) if text.starts_with('H')));

    assert_eq!(chat.interrupt().await.unwrap().stop_reason(), StopReason::Interrupted);
    barrier.abandoned().await;
    for turn in [1, 2] {
        assert_eq!(turns.get_mut().message().await.unwrap().unwrap().result.unwrap().turn, turn);
    }
    assert!(!second.logs().contains("turn ended"));

    assert_eq!(chat.ask("$ echo $kept").await, "yes");
    assert_eq!(replicas.first.chat("a").ask("$ cat runs").await, "x");
    assert!(replicas.first.model.last_request().user_texts().contains(&"$ echo $kept"));
}

#[tokio::test]
async fn a_command_that_outlasts_many_leases_and_its_replica_runs_once() {
    let mut replicas = Replicas::start(Model::start(obey).await, "500ms").await;
    let (_, gate) = running(&replicas.first).await;
    let (second, chat) = replicas.second().await;
    tokio::time::sleep(std::time::Duration::from_millis(1_500)).await;
    replicas.first.berth.kill();
    second.wait_for_log("resuming a turn").await;
    gate.open();
    assert_ran_once(&chat).await;
}

#[tokio::test]
async fn a_replica_that_stops_hands_its_turns_over_without_waiting_for_the_lease() {
    let mut replicas = Replicas::start(Model::start(obey).await, "1h").await;
    let (_, gate) = running(&replicas.first).await;
    let (second, chat) = replicas.second().await;
    assert!(replicas.first.berth.terminate().await.success());
    second.wait_for_log("resuming a turn").await;
    gate.open();
    assert_ran_once(&chat).await;
}

#[tokio::test]
async fn a_result_that_arrives_after_recovery_has_ended_its_call_is_dropped() {
    let replicas = Replicas::start(Model::start(obey).await, "1s").await;
    let Stack { berth: first, sandbox, .. } = &replicas.first;
    let (_, gate) = running(&replicas.first).await;
    // The real result is waiting in the frozen replica's socket, and the replica that takes over
    // cannot get one.
    first.freeze();
    gate.open();
    let id = replicas.postgres.query("SELECT sandbox_id FROM sessions");
    sandbox.sandbox(&id).sh("true").await;
    docker(&["rm", "--force", &gate.container]);
    let (_second, chat) = replicas.second().await;
    assert_told(&chat.turn(1).await, &["outcome is unknown"]);
    let settled = chat.events().await;

    first.thaw();
    let is_fenced =
        async || first.metrics().await.contains("berth_leases_lost_total 1").then_some(());
    eventually("the old holder to be fenced", is_fenced).await;
    assert_eq!((chat.events().await, chat.outcomes().await), (settled, vec![ToolOutcome::Unknown]));
    assert!(replicas.first.chat("a").ask("$ cat runs").await.starts_with("x\n["));
}

#[tokio::test]
async fn a_second_server_on_one_sqlite_file_is_refused() {
    let first = Launch::orchestrator_alone().start().await;
    let second = Launch::orchestrator_alone().flag("database", first.flag("database").unwrap());
    assert!(second.refusal().await.contains("replicas need PostgreSQL"));
}
