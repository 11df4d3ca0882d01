use berth_tests::{Launch, Postgres};

use super::run_sdk;
use crate::sessions::{Stack, create_key};

async fn stores_memories_and_versions(launch: Launch) {
    let mut berth = launch.start().await;
    run_sdk(&mut berth, "memory_stores.stores", &[]).await;
    run_sdk(&mut berth, "memory_stores.memories", &[]).await;
    let key = create_key(&berth, "default", "admin");
    run_sdk(&mut berth, "memory_stores.versions", &[&key]).await;
}

#[tokio::test]
async fn the_sdk_manages_memory_stores_on_sqlite() {
    stores_memories_and_versions(Launch::orchestrator_alone()).await;
}

#[tokio::test]
async fn the_sdk_manages_memory_stores_on_postgres() {
    let postgres = Postgres::start().await;
    stores_memories_and_versions(Launch::orchestrator_alone().flag("database", postgres.url()))
        .await;
}

#[tokio::test]
async fn a_session_mounts_a_memory_store_as_a_resource() {
    run_sdk(&mut Stack::start().await.berth, "memory_stores.mounted", &[]).await;
}
