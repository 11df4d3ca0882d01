//! Tests of deleting sessions.

use super::*;

pub async fn a_session_larger_than_a_batch_is_fully_deleted(store: Store) {
    let mut lease = leased_session(&store, "a").await;
    let large = (0..3).map(|_| notice(&"x".repeat(3 << 20)));
    let events = (0..1_100).map(|_| notice("x")).chain(large);
    store.log().commit(&mut lease, commit_after(1, events)).await.unwrap();
    for byte in 0..3 {
        store.blobs().put(&lease.session, vec![byte; 3 << 20].into()).await.unwrap();
    }
    store.sessions().delete(&lease.session).await.unwrap();
    for table in ["blobs", "events", "inbox", "sessions"] {
        assert_eq!(count(&store, table).await, 0, "{table}");
    }
}
