//! Tests forking and rewinding a session's conversation and files.

use berth_api::sandbox::v1::ListSnapshotsRequest;
use berth_api::v1::*;
use berth_machine::text_of;
use berth_tests::model::Reply;
use berth_tests::{Postgres, eventually};
use tonic::{Code, Status};

use super::{compact, scripted, wants_summary};
use crate::sessions::{Chat, GATE, Gate, Stack, obey};

/// A command that prints every entry's kind, mode, link target and content.
const SURVEY: &str = r"$ find . -mindepth 1 -printf '%p %y %m %l\n' | sort; find . -type f | sort | xargs -r sha256sum";

pub(super) async fn fork(chat: &Chat, name: &str, turn: Option<i32>) -> Result<Chat, Status> {
    let request = ForkSessionRequest {
        session_id: chat.id.clone(),
        new_session_id: name.into(),
        turn,
        ..Default::default()
    };
    let mut fork = chat.clone();
    fork.id = chat.client().fork_session(request).await?.into_inner().session.unwrap().session_id;
    Ok(fork)
}

pub(super) async fn rewind(chat: &Chat, turn: i32, scope: RewindScope) -> Result<(), Status> {
    let request = RewindRequest {
        session_id: chat.id.clone(),
        turn: Some(turn),
        scope: scope.into(),
        ..Default::default()
    };
    chat.client().rewind(request).await.map(drop)
}

/// The user's messages in the model's last request.
fn user_messages(stack: &Stack) -> Vec<String> {
    let request = stack.model.last_request();
    request.user_texts().into_iter().filter(|text| !text.starts_with('[')).map(Into::into).collect()
}

async fn five_turns_rewound_and_forked(stack: Stack) {
    let chat = stack.chat("a");
    let turns = [
        "$ head -c 70000 /dev/urandom > data; mkdir -p src/empty; echo one > src/a",
        "$ echo two >> src/a; chmod 750 src/a; ln -s src/a link",
        "$ rm data; mv src/a src/b; printf '\\0\\377' > bytes",
        "$ ln -sfn /nowhere link; chmod 400 bytes; rmdir src/empty; echo four > data",
        "$ rm -rf src link; mkdir link; echo five > link/c",
    ]
    .map(|change| format!("{change}\n{SURVEY}"));
    let mut seen = Vec::new();
    for turn in &turns {
        seen.push(chat.ask(turn).await.lines().skip(1).collect::<Vec<_>>().join("\n"));
    }

    rewind(&chat, 2, RewindScope::Both).await.unwrap();
    assert_eq!(chat.ask(SURVEY).await, seen[1]);
    assert_eq!(user_messages(&stack), [&turns[0], &turns[1], SURVEY]);
    let forked = fork(&chat, "b", Some(4)).await.unwrap();
    chat.delete().await;
    assert_eq!(forked.ask(SURVEY).await, seen[3]);
    assert_eq!(user_messages(&stack)[..4], turns[..4]);
    assert_eq!(forked.get().await.turns, 5);

    rewind(&forked, 1, RewindScope::Both).await.unwrap();
    assert_eq!(forked.ask(SURVEY).await, seen[0]);
    forked.delete().await;
    eventually("everything to be removed", async || {
        let snapshots =
            stack.sandbox.sandboxes().list_snapshots(ListSnapshotsRequest::default()).await;
        (snapshots.unwrap().into_inner().snapshots.is_empty()
            && stack.sandbox.containers().is_empty())
        .then_some(())
    })
    .await;
}

#[tokio::test]
async fn rewinds_and_forks_have_the_exact_bytes_modes_and_links_on_sqlite() {
    five_turns_rewound_and_forked(Stack::start().await).await;
}

#[tokio::test]
async fn rewinds_and_forks_have_the_exact_bytes_modes_and_links_on_postgres() {
    let postgres = Postgres::start().await;
    five_turns_rewound_and_forked(
        Stack::with(|launch| launch.flag("database", postgres.url())).await,
    )
    .await;
}

#[tokio::test]
async fn the_conversation_or_the_files_can_be_rewound_alone_and_a_rewind_undone() {
    let mut stack =
        scripted(
            |request| {
                if wants_summary(request) { Reply::text("Two files.") } else { obey(request) }
            },
        )
        .await;
    let chat = stack.chat("a").create().await;
    chat.upload("given", b"x").await.unwrap();
    chat.ask("$ touch one").await;
    chat.ask("$ touch two").await;
    compact(&chat, "").await.unwrap();

    rewind(&chat, 1, RewindScope::Conversation).await.unwrap();
    stack.berth.restart().await;
    assert_eq!(chat.ask("$ echo *").await, "given one two");
    assert_eq!(user_messages(&stack), ["$ touch one", "$ echo *"]);
    rewind(&chat, 0, RewindScope::Files).await.unwrap();
    assert_eq!(chat.ask("$ echo *").await, "given");
    assert_eq!(user_messages(&stack).len(), 3);
    let told = stack.model.last_request().user_texts().concat();
    assert!(told.contains("were rewound") && !told.contains("still there"), "{told}");

    rewind(&chat, 2, RewindScope::Both).await.unwrap();
    let listed = chat
        .client()
        .list_messages(ListMessagesRequest { session_id: "a".into(), ..Default::default() })
        .await;
    let listed = listed
        .unwrap()
        .into_inner()
        .messages
        .into_iter()
        .filter(|message| message.author == "user");
    assert_eq!(
        Vec::from_iter(listed.map(|message| text_of(&message.content))),
        ["$ touch one", "$ touch two"]
    );
    assert_eq!(chat.ask("$ echo *").await, "given one two");
}

#[tokio::test]
async fn a_fork_of_the_current_state_has_uploads_but_no_running_turn_and_survives_an_archive() {
    let stack = Stack::start().await;
    let chat = stack.chat("a");
    chat.ask("$ kept=yes; touch one").await;
    chat.upload("given", b"x").await.unwrap();
    let early = fork(&chat, "", None).await.unwrap();
    chat.send(&format!("$ {GATE}")).await;
    let gate = Gate::reached(&stack.sandbox).await;
    let during = fork(&chat, "during", None).await.unwrap();
    assert_eq!(
        rewind(&chat, 1, RewindScope::Both).await.unwrap_err().code(),
        Code::FailedPrecondition
    );
    gate.open();
    chat.turn(2).await;

    for forked in [early, during] {
        assert_eq!(forked.ask("$ echo * $kept").await, "given one");
        assert!(stack.model.last_request().user_texts()[1].contains("sandbox was reset"));
    }
    chat.archive().await.unwrap();
    assert_eq!(fork(&chat, "late", None).await.unwrap().ask("$ echo *").await, "given one runs");
}

#[tokio::test]
async fn a_missing_or_no_longer_kept_turn_is_refused_and_a_repeated_request_is_harmless() {
    let stack = Stack::with(|launch| launch.flag("checkpoints-kept", 1)).await;
    let chat = stack.chat("a");
    chat.ask("$ touch one").await;
    chat.ask("$ touch two").await;
    assert!(
        rewind(&chat, 3, RewindScope::Both).await.unwrap_err().message().starts_with("turn: is 3")
    );
    assert!(
        rewind(&chat, 1, RewindScope::Both).await.unwrap_err().message().contains("no longer kept")
    );
    assert!(
        fork(&chat, "b", Some(1))
            .await
            .is_err_and(|status| status.code() == Code::FailedPrecondition)
    );
    assert!(fork(&chat, "a", None).await.is_err_and(|status| status.code() == Code::AlreadyExists));

    let copy = ForkSessionRequest {
        session_id: "a".into(),
        request_id: "once".into(),
        ..Default::default()
    };
    let first = chat.client().fork_session(copy.clone()).await.unwrap().into_inner();
    assert_eq!(chat.client().fork_session(copy).await.unwrap().into_inner(), first);
    let back = RewindRequest {
        session_id: "a".into(),
        turn: Some(2),
        request_id: "once".into(),
        ..Default::default()
    };
    chat.client().rewind(back.clone()).await.unwrap();
    chat.ask("$ touch three").await;
    chat.client().rewind(back).await.unwrap();
    assert_eq!(chat.ask("$ echo *").await, "one three two");
}

#[tokio::test]
async fn a_forks_request_id_applies_only_to_forks_of_that_session() {
    let stack = Stack::start().await;
    let mut client = stack.berth.sessions();
    let request = CreateSessionRequest { request_id: "r".into(), ..Default::default() };
    let first = client.create_session(request).await.unwrap().into_inner().session.unwrap();
    let mut names = vec![first.session_id, stack.chat("second").create().await.id];
    for source in [0, 1, 0] {
        let (session_id, request_id) = (names[source].clone(), "r".into());
        let request = ForkSessionRequest { session_id, request_id, ..Default::default() };
        let fork = client.fork_session(request).await.unwrap().into_inner().session.unwrap();
        names.push(fork.session_id);
    }
    assert_eq!(names[4], names[2]);
    assert_eq!(std::collections::BTreeSet::from_iter(names).len(), 4);
}
