use super::run_sdk;
use crate::sessions::{Stack, create_key, revoke};

#[tokio::test]
async fn every_route_checks_keys_roles_and_tenants() {
    let mut stack = Stack::start().await;
    let berth = &mut stack.berth;
    let [admin, run, read, revoked] =
        ["admin", "run", "read", "admin"].map(|role| create_key(berth, "default", role));
    revoke(berth, &revoked);
    let stranger = create_key(berth, "other", "admin");
    run_sdk(berth, "every_route.check", &[&admin, &run, &read, &revoked, &stranger]).await;
}
