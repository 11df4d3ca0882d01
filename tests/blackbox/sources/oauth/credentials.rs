//! Tests the credentials of the Managed Agents API against the shop.

use berth_tests::Launch;
use berth_tests::model::Model;

use super::{ISSUED, Shop};
use crate::managed::run_sdk;
use crate::sessions::obey;

#[tokio::test]
async fn credentials_from_the_sdk_authenticate_are_refreshed_and_are_validated() {
    let model = Model::start(obey).await;
    let launch = Launch::orchestrator_alone().model(&model);
    let (mut berth, shop) = tokio::join!(launch.start(), Shop::start(&[]));
    let (url, folder) = (shop.url(), shop.path("").display().to_string());
    run_sdk(&mut berth, "vaults_in_use.shop", &[&url, &folder]).await;
    assert!(!berth.logs().contains(ISSUED));
}
