use super::run_sdk;
use crate::sessions::Stack;

#[tokio::test]
async fn files_are_stored_listed_served_and_deleted() {
    run_sdk(&mut Stack::start().await.berth, "files.stored", &[]).await;
}
