//! Tests several sandbox services together: placing sandboxes, draining a node and losing one.

use berth_api::sandbox::v1::{DrainNodeRequest, SandboxState};
use berth_api::v1::event::Kind;
use berth_api::v1::{ForkSessionRequest, SessionState, StopReason, ToolOutcome};
use berth_tests::model::{Barrier, Model, Reply};
use berth_tests::{Launch, Port, Service, eventually, reason};
use tempfile::TempDir;

use super::lifecycle::wait_until_empty;
use super::recovery::{assert_told, wait_for_sweep};
use super::{Chat, GATE, Gate, Stack, obey};

/// The first node has more capacity, so a single session is placed there.
struct Fleet {
    berth: Service,
    nodes: [Service; 2],
    model: Model,
    _store: TempDir,
}

impl Fleet {
    async fn start(flags: impl FnOnce(Launch) -> Launch) -> Self {
        Self::with_model(Model::start(obey).await, flags).await
    }

    async fn with_model(model: Model, flags: impl FnOnce(Launch) -> Launch) -> Self {
        let store = TempDir::new().unwrap();
        let node = |slots: u32| {
            let launch = Launch::sandbox().flag("snapshot-store", store.path().display());
            launch.flag("max-sandboxes", slots).start()
        };
        let nodes: [Service; 2] = tokio::join!(node(3), node(2)).into();
        nodes[1].sandbox("resident").create().await;
        let urls = format!("{},{}", nodes[0].url(), nodes[1].url());
        let launch = Launch::orchestrator_alone().model(&model).flag("sandbox", urls);
        let berth = flags(launch.flag("sweep-interval", "100ms")).start().await;
        let fleet = Self { berth, nodes, model, _store: store };
        fleet.seen(2).await;
        fleet
    }

    async fn seen(&self, up: usize) {
        let gauge = format!("berth_sandbox_services_up {up}");
        eventually(&gauge, async || self.berth.metrics().await.contains(&gauge).then_some(()))
            .await;
    }

    async fn node_of(&self, chat: &Chat) -> usize {
        let name = chat.get().await.sandbox.unwrap().node;
        self.nodes.iter().position(|node| node.instance() == name).unwrap()
    }
}

#[tokio::test]
async fn sandboxes_are_placed_where_there_is_capacity_and_are_found_again() {
    let mut fleet = Fleet::start(|launch| launch).await;
    let chats = ["a", "b", "c", "d", "e"].map(|name| Chat::new(&fleet.berth, name));
    let mut placed = Vec::new();
    for chat in &chats[..4] {
        chat.ask(&format!("$ name={}", chat.id)).await;
        placed.push(fleet.node_of(chat).await);
    }
    assert_eq!(placed, [0, 0, 1, 0]);

    // Nodes are identified by name, not by their position in the list.
    let [first, second] = [0, 1].map(|index| fleet.nodes[index].url());
    fleet
        .berth
        .set_flag("sandbox", format!("{second},{}", first.replace("127.0.0.1", "localhost")));
    fleet.berth.restart().await;
    for chat in &chats[..4] {
        assert_eq!(chat.ask("$ echo $name").await, chat.id);
    }

    // Every sandbox is busy, so none can be parked to free capacity.
    for chat in &chats[..4] {
        chat.send("$ sleep 100").await;
        let is_running = async || (chat.get().await.state() == SessionState::Running).then_some(());
        eventually("the turn to start", is_running).await;
    }
    let refused = chats[4].run("$ true").await.unwrap();
    assert!(!refused.success && refused.error.contains("--max-sandboxes"), "{refused:?}");
    assert!(refused.error.contains("None could be parked"), "{refused:?}");
}

#[tokio::test]
async fn each_address_of_a_dns_name_is_a_node_and_one_added_later_is_found() {
    let (store, model, port) = (TempDir::new().unwrap(), Model::start(obey).await, Port::reserve());
    let node = |host: &str| {
        let launch = Launch::sandbox().flag("snapshot-store", store.path().display());
        launch.flag("listen", format!("{host}:{}", port.number())).start()
    };
    let nodes: [Service; 2] = tokio::join!(node("127.0.0.1"), node("127.0.0.2")).into();
    // nss_wrapper answers the orchestrator's look-ups from this file.
    let hosts = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&hosts, "127.0.0.1 nodes.localhost\n").unwrap();
    let launch = Launch::orchestrator_alone()
        .model(&model)
        .flag("sandbox", format!("http://nodes.localhost:{}", port.number()))
        .env("LD_PRELOAD", "libnss_wrapper.so")
        .env("NSS_WRAPPER_HOSTS", hosts.path().display());
    let fleet = Fleet { berth: launch.start().await, nodes, model, _store: store };
    assert!(!fleet.berth.logs().contains("LD_PRELOAD"), "install libnss-wrapper: tests/run does");
    let place = async |name| {
        let chat = Chat::new(&fleet.berth, name);
        chat.ask("$ true").await;
        fleet.node_of(&chat).await
    };
    assert_eq!(place("a").await, 0);

    // It rereads the file only if its modification time, in whole seconds, has changed.
    std::fs::write(&hosts, "127.0.0.1 nodes.localhost\n127.0.0.2 nodes.localhost\n").unwrap();
    hosts
        .as_file()
        .set_modified(std::time::UNIX_EPOCH + std::time::Duration::from_secs(1))
        .unwrap();
    fleet.seen(2).await;
    assert_eq!(place("b").await, 1);
}

#[tokio::test]
async fn a_node_that_is_down_gets_no_new_sandbox() {
    let mut fleet = Fleet::start(|launch| launch).await;
    fleet.nodes[0].kill();
    fleet.seen(1).await;
    let chat = Chat::new(&fleet.berth, "a");
    chat.ask("$ true").await;
    assert_eq!(fleet.node_of(&chat).await, 1);
}

#[tokio::test]
async fn draining_lets_a_command_finish_and_moves_its_session_with_its_files() {
    let fleet = Fleet::start(|launch| launch).await;
    let chat = Chat::new(&fleet.berth, "a").create().await;
    chat.send(&format!("$ {GATE}\n$ cat runs")).await;
    let gate = Gate::reached(&fleet.nodes[0]).await;
    fleet.nodes[0].sandboxes().drain_node(DrainNodeRequest { cancel: false }).await.unwrap();
    let moving = |kind| matches!(kind, Kind::SandboxMoving(_)).then_some(());
    chat.until("the move to be asked for", moving).await;
    gate.open();

    assert_told(&chat.turn(1).await, &["through\nx\n", "was reset", "files are still there"]);
    assert_eq!(fleet.node_of(&chat).await, 1);
    wait_until_empty(&fleet.nodes[0]).await;
}

#[tokio::test]
async fn draining_moves_a_parked_session_too() {
    let fleet = Fleet::start(|launch| launch.flag("idle-timeout", "10ms")).await;
    let chat = Chat::new(&fleet.berth, "a");
    chat.ask("$ echo kept > f").await;
    chat.until("parking", |kind| matches!(kind, Kind::SandboxStopped(_)).then_some(())).await;
    fleet.nodes[0].sandboxes().drain_node(DrainNodeRequest { cancel: false }).await.unwrap();
    wait_until_empty(&fleet.nodes[0]).await;
    assert!(chat.ask("$ cat f").await.starts_with("kept"));
    assert_eq!(fleet.node_of(&chat).await, 1);
}

#[tokio::test]
async fn the_only_node_is_never_declared_lost_and_its_session_continues_when_it_returns() {
    let mut stack = Stack::start().await;
    let chat = stack.chat("a");
    chat.ask("$ kept=yes; echo x > f").await;
    stack.sandbox.kill();
    stack.berth.set_flag("node-deadline", "200ms");
    stack.berth.restart().await;
    let answer = chat.run("$ echo y >> f").await.unwrap();
    assert_eq!(answer.stop_reason(), StopReason::SandboxError, "{answer:?}");

    stack.sandbox.restart().await;
    stack.berth.set_flag("node-deadline", "2m");
    stack.berth.restart().await;
    assert_eq!(chat.ask("$ echo $kept; cat f").await, "yes\nx");
}

#[tokio::test]
async fn a_lost_nodes_session_continues_from_its_checkpoint_and_the_old_copy_is_fenced() {
    let mut fleet = Fleet::start(|launch| launch.flag("node-deadline", "3s")).await;
    let chat = Chat::new(&fleet.berth, "a");
    chat.ask("$ touch saved").await;
    let old = chat.get().await.sandbox.unwrap().sandbox_id;
    chat.send(&format!("$ {GATE}")).await;
    let gate = Gate::reached(&fleet.nodes[0]).await;
    fleet.nodes[0].kill();

    assert_told(&chat.turn(2).await, &["outcome is unknown", "checkpoint of turn 1"]);
    assert_eq!(chat.outcomes().await, [ToolOutcome::Ran, ToolOutcome::Unknown]);
    assert_eq!((chat.ask("$ ls").await, fleet.node_of(&chat).await), ("saved".into(), 1));
    assert_eq!(fleet.model.last_request().user_texts().len(), 3, "the model is told once");

    fleet.nodes[0].restart().await;
    fleet.seen(2).await;
    wait_for_sweep(&fleet.berth).await;
    assert_eq!(fleet.nodes[0].sandbox(&old).get().await.state(), SandboxState::Quarantined);
    assert!(!gate.is_waiting() && !fleet.nodes[0].volumes().is_empty());
    assert_eq!((chat.ask("$ ls").await, fleet.node_of(&chat).await), ("saved".into(), 1));

    // The old copy is deleted with its session, not with a fork that has the same log.
    let fork = ForkSessionRequest {
        session_id: "a".into(),
        new_session_id: "b".into(),
        ..Default::default()
    };
    chat.client().fork_session(fork).await.unwrap();
    Chat::new(&fleet.berth, "b").delete().await;
    assert!(!fleet.nodes[0].volumes().is_empty());
    chat.delete().await;
    wait_until_empty(&fleet.nodes[0]).await;
}

#[tokio::test]
async fn a_node_lost_in_a_long_turn_costs_only_the_steps_since_its_last_checkpoint() {
    let (saved, lost) = (Barrier::new(), Barrier::new());
    let replies = [
        Reply::bash("touch /tmp/step-1"),
        Reply::bash("touch /tmp/step-2").held(&saved),
        Reply::bash("true").held(&lost),
        Reply::bash("echo /tmp/step-*"),
        Reply::text("done"),
    ];
    let model = Model::replies(replies).await;
    let mut fleet = Fleet::with_model(model, |launch| launch.flag("node-deadline", "1s")).await;
    let chat = Chat::new(&fleet.berth, "a").create().await;
    chat.send("Work").await;
    let is_saved = |kind| matches!(kind, Kind::CheckpointFinished(_)).then_some(());
    chat.until("a checkpoint, a minute into the turn", is_saved).await;
    saved.release();
    lost.arrived().await;
    fleet.nodes[0].kill();
    lost.release();

    assert!(chat.turn(1).await.success);
    let request = fleet.model.last_request();
    assert_eq!(request.new_results()[0].text.lines().next(), Some("/tmp/step-1"));
    let conversation = format!("{:?}", request.messages);
    assert!(conversation.contains("the checkpoint after step 1 of turn 1"), "{conversation}");
    assert_eq!(fleet.node_of(&chat).await, 1);
}

#[tokio::test]
async fn an_archive_abandons_no_sandbox_on_a_node_that_is_down() {
    let mut fleet = Fleet::start(|launch| launch.flag("node-deadline", "1s")).await;
    let chat = Chat::new(&fleet.berth, "a");
    chat.ask("$ true").await;
    let sandbox = chat.get().await.sandbox.unwrap();
    fleet.nodes[0].sandbox(&sandbox.sandbox_id).sh("touch unsaved").await;
    fleet.nodes[0].kill();
    assert_eq!(reason(chat.archive().await), "FILES_NOT_SAVED");
    fleet.nodes[0].restart().await;
    fleet.seen(2).await;
    assert_eq!(chat.ask("$ ls").await, "unsaved");
}
