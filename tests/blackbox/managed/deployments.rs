use super::run_sdk;
use crate::sessions::Stack;

#[tokio::test]
async fn deployments_are_managed_run_and_paused_by_errors() {
    let mut stack = Stack::start().await;
    for scenario in ["deployments.manage", "deployments.come_due"] {
        run_sdk(&mut stack.berth, scenario, &[]).await;
    }
}
