//! Tests of sharing blobs between sessions.

use super::*;

pub async fn a_blob_is_deleted_with_its_last_session(store: Store) {
    let sessions = join_all(["a", "b", "c"].map(|name| create(&store, name))).await;
    let [a, b, c] = &sessions[..] else { unreachable!() };
    let own = store.blobs().put(a, "own".into()).await.unwrap();
    let shared =
        join_all([a, b, c].map(|session| store.blobs().put(session, "shared".into()))).await;
    assert_eq!(
        (count(&store, "blobs").await, store.blobs().get(&b.id, &own).await.unwrap()),
        (2, None)
    );

    store.sessions().delete(a).await.unwrap();
    assert!(matches!(store.blobs().put(a, "late".into()).await, Err(Error::NoSession)));
    let kept = store.blobs().get(&b.id, shared[0].as_ref().unwrap()).await.unwrap();
    assert_eq!((count(&store, "blobs").await, kept), (1, Some("shared".into())));
    tokio::try_join!(store.sessions().delete(b), store.sessions().delete(c)).unwrap();
    for table in ["blobs", "blob_uses", "events", "sessions"] {
        assert_eq!(count(&store, table).await, 0, "{table}");
    }
}
