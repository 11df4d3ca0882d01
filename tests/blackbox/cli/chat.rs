//! Tests `berth chat`: steering, queued messages and Ctrl-C.

use berth_tests::model::{Barrier, Model, Reply};

use super::{User, obedient};

#[tokio::test]
async fn a_typed_line_steers_the_running_turn_and_a_queued_line_gets_its_own_turn() {
    let barrier = Barrier::new();
    let held = barrier.clone();
    let model = Model::start(move |request| match request.last_user_text() {
        "start" => Reply::text("Working").and_hold(&held),
        _ => obedient(request),
    })
    .await;
    let user = User::without_sandbox(&model).await;
    let mut chat = user.start("chat -s s");
    chat.types("start\n");
    chat.shows("Working").await;
    chat.types("/queue then\\\nthis\n\nuse metres\n");
    chat.shows("queued for the next step").await;
    barrier.release();
    let outcome = chat.finish().await.exited(0);
    assert_eq!(outcome.stdout, "You said: use metres\nYou said: then\nthis\n");
    assert_eq!(user.json("sessions show s --json").await["turns"], 2);
}

#[tokio::test]
async fn ctrl_c_ends_the_turn_keeps_typed_input_and_exits_at_the_prompt() {
    let barrier = Barrier::new();
    let model = Model::start(move |request| match request.last_user_text() {
        "start" => Reply::text("Working").and_hold(&barrier),
        _ => obedient(request),
    })
    .await;
    let user = User::without_sandbox(&model).await;
    let mut chat = user.start("chat");
    chat.types("start\n");
    chat.shows("Working").await;
    chat.types("never mind\n");
    chat.shows("queued for the next step").await;
    chat.ctrl_c();
    chat.shows("You said: never mind\n[completed").await;
    chat.ctrl_c();
    chat.shows("[leaving").await;
    chat.finish().await.exited(130).said("[interrupted").said("too late to steer that turn");
}
