use berth_tests::model::{Model, Reply};
use berth_tests::{Launch, Postgres};

use super::run_sdk;
use crate::sessions::{Stack, obey};

/// Each reply of a priced model costs 50 cents, and `Overload` is never answered.
async fn start(flags: impl FnOnce(Launch) -> Launch) -> Stack {
    let model = Model::start(|request| match request.last_user_text() {
        "Overload" => Reply::error(529, "overloaded"),
        _ => obey(request).usage(0, 100_000, 0),
    });
    Stack::of(model.await, Launch::sandbox(), flags).await
}

#[tokio::test]
async fn sessions_are_managed() {
    run_sdk(&mut start(|launch| launch).await.berth, "sessions.everything", &[]).await;
}

#[tokio::test]
async fn sessions_are_managed_on_postgres() {
    let postgres = Postgres::start().await;
    let mut stack = start(|launch| launch.flag("database", postgres.url())).await;
    run_sdk(&mut stack.berth, "sessions.everything", &[]).await;
}
