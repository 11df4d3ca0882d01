use super::run_sdk;
use crate::sessions::Stack;

#[tokio::test]
async fn what_berth_lacks_is_refused_by_name() {
    run_sdk(&mut Stack::start().await.berth, "retries.unsupported", &[]).await;
}
