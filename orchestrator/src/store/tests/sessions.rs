//! Tests of listing and deleting sessions.

use std::collections::BTreeMap;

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

async fn names(store: &Store, filter: SessionFilter) -> Vec<String> {
    let found = store.sessions().list(&tenant(), &filter, 10).await.unwrap();
    found.into_iter().map(|(_, session)| session.session_id).collect()
}

pub async fn a_session_with_an_unread_message_is_running(store: Store) {
    use SessionState::{Archived, Idle, Running};
    leased_session(&store, "interrupted").await;
    let asked = create(&store, "asked").await;
    enqueue(&store, &asked, "first", message()).await.unwrap();
    assert_eq!(store.sessions().status(&asked.id).await.unwrap().state(), Running);
    for (states, expected) in
        [(vec![Idle], "interrupted"), (vec![Running], "asked"), (vec![Running, Archived], "asked")]
    {
        assert_eq!(names(&store, SessionFilter { states, ..Default::default() }).await, [expected]);
    }
}

pub async fn the_index_of_labels_follows_an_update(store: Store) {
    let team = |name: &str| BTreeMap::from([("team".to_owned(), name.to_owned())]);
    let mut lease = leased_session(&store, "a").await;
    for (head, name) in [(1, "red"), (2, "blue")] {
        let labels = Some(SessionLabels { labels: team(name) });
        let updated = Kind::SessionUpdated(SessionUpdated { labels, ..Default::default() });
        store.log().commit(&mut lease, commit_after(head, [updated])).await.unwrap();
    }
    for (name, expected) in [("red", 0), ("blue", 1)] {
        let filter = SessionFilter { labels: team(name), ..Default::default() };
        assert_eq!(names(&store, filter).await.len(), expected);
    }
}
