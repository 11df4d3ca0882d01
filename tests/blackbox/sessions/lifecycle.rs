//! Tests creating, listing, reading, archiving and deleting sessions.

use berth_api::sandbox::v1::ListSnapshotsRequest;
use berth_api::v1::*;
use berth_tests::{Service, eventually, reason};

use super::{GATE, Gate, Stack};

pub async fn snapshots(node: &Service) -> Vec<String> {
    let listed = node.sandboxes().list_snapshots(ListSnapshotsRequest::default()).await;
    listed.unwrap().into_inner().snapshots.into_iter().map(|saved| saved.snapshot_id).collect()
}

pub async fn wait_until_empty(node: &Service) {
    let is_empty =
        async || (node.containers().is_empty() && node.volumes().is_empty()).then_some(());
    eventually("the containers and volumes to go", is_empty).await;
}

#[tokio::test]
async fn sessions_are_listed_newest_first_by_label_and_state() {
    let stack = Stack::start().await;
    let create = async |session_id: &str, request_id: &str, team: &str| {
        let request = CreateSessionRequest {
            session_id: session_id.into(),
            request_id: request_id.into(),
            title: "Título".into(),
            labels: [("team".into(), team.into())].into(),
            ..Default::default()
        };
        let created = stack.berth.sessions().create_session(request).await;
        created.map(|created| created.into_inner().session.unwrap())
    };
    let first = create("a", "r", "red").await.unwrap();
    assert_eq!((&*first.title, first.state()), ("Título", SessionState::Idle));
    assert_eq!(create("a", "r", "red").await.unwrap(), first);
    assert_eq!(reason(create("a", "other", "red").await), "SESSION_EXISTS");
    create("b", "", "blue' OR '1'='1").await.unwrap();
    create("c", "", "red").await.unwrap();
    stack.chat("c").archive().await.unwrap();

    let list = async |mut request: ListSessionsRequest| {
        let mut ids = String::new();
        request.page_size = 1;
        loop {
            let page = stack.berth.sessions().list_sessions(request.clone()).await;
            let page = page.unwrap().into_inner();
            ids.extend(page.sessions.into_iter().map(|session| session.session_id));
            request.page_token = page.next_page_token;
            if request.page_token.is_empty() {
                return ids;
            }
        }
    };
    let of = |team: &str| ListSessionsRequest {
        labels: [("team".into(), team.into())].into(),
        ..Default::default()
    };
    assert_eq!(list(ListSessionsRequest::default()).await, "cba");
    assert_eq!([list(of("red")).await, list(of("blue' OR '1'='1")).await], ["ca", "b"]);
    assert_eq!(
        list(ListSessionsRequest { state: SessionState::Idle.into(), ..of("red") }).await,
        "a"
    );

    let minted = create("", "same", "red").await.unwrap();
    assert_eq!(create("", "same", "red").await.unwrap(), minted);
}

#[tokio::test]
async fn archiving_removes_the_sandbox_and_keeps_the_conversation_and_checkpoint() {
    let stack = Stack::with(|launch| launch.flag("sweep-interval", "1d")).await;
    let chat = stack.chat("a").create().await;
    chat.send(&format!("$ {GATE}")).await;
    let gate = Gate::reached(&stack.sandbox).await;
    assert_eq!(reason(chat.archive().await), "SESSION_BUSY");
    gate.open();
    chat.turn(1).await;
    eventually("the sweep at start-up", async || {
        stack.berth.metrics().await.contains("berth_sweep_seconds_count").then_some(())
    })
    .await;

    assert_eq!(chat.archive().await.unwrap().state(), SessionState::Archived);
    wait_until_empty(&stack.sandbox).await;
    assert_eq!(snapshots(&stack.sandbox).await.len(), 1);
    assert_eq!(reason(chat.run("More").await), "SESSION_CLOSED");
    assert_eq!(reason(chat.download("runs").await), "SESSION_CLOSED");
    chat.archive().await.unwrap();

    let mut request =
        ListMessagesRequest { session_id: "a".into(), page_size: 3, ..Default::default() };
    let first = chat.client().list_messages(request.clone()).await.unwrap().into_inner();
    request.page_token = first.next_page_token;
    let rest = chat.client().list_messages(request).await.unwrap().into_inner();
    let roles = Vec::from_iter(first.messages.iter().chain(&rest.messages).map(Message::role));
    // The second user's message is Berth's description of the sandbox.
    assert_eq!(roles, [Role::User, Role::Assistant, Role::Tool, Role::User, Role::Assistant]);
    assert_eq!(rest.next_page_token, "");
}

#[tokio::test]
async fn deleting_in_mid_turn_leaves_nothing_and_frees_the_name() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    chat.ask("$ touch old").await;
    let (watcher, task) = (chat.watch(0).await, format!("$ {GATE}"));
    let (waiting, ()) = tokio::join!(chat.run(&task), async {
        Gate::reached(&stack.sandbox).await;
        chat.delete().await;
    });
    assert_eq!([reason(waiting), reason(watcher.end().await)], ["SESSION_NOT_FOUND"; 2]);
    assert_eq!(reason(chat.try_get().await), "SESSION_NOT_FOUND");
    let node = &stack.sandbox;
    assert_eq!([node.containers(), node.volumes(), snapshots(node).await], [[""; 0]; 3]);

    assert_eq!(chat.ask("$ ls").await, "[No output.]");
    assert_eq!(chat.get().await.turns, 1);
}
