//! Tests of appending to the event log and reading it.

use super::*;

pub async fn a_commit_on_a_stale_head_changes_nothing(store: Store) {
    let mut lease = leased_session(&store, "a").await;
    store.log().commit(&mut lease, commit_after(1, [notice("once")])).await.unwrap();
    for head in [1, 3] {
        let stale = store.log().commit(&mut lease, commit_after(head, [notice("twice")])).await;
        assert!(matches!(stale, Err(Error::Fenced)), "{stale:?}");
    }
    assert_eq!(count(&store, "events").await, 2);
}

pub async fn a_page_of_events_is_bounded_in_bytes(store: Store) {
    let mut lease = leased_session(&store, "a").await;
    let sizes = [1 << 20, 1 << 20, 4 << 20, 1, 1, 1];
    store
        .log()
        .commit(&mut lease, commit_after(1, sizes.map(|size| notice(&"x".repeat(size)))))
        .await
        .unwrap();
    let id = &lease.session.id;
    let mut lengths = Vec::new();
    for (after, limit) in [(0, 9), (3, 9), (4, 9), (4, 2), (7, 9), (i64::MAX, 9)] {
        lengths.push(store.log().events(id, after, limit).await.unwrap().len());
    }
    assert_eq!(lengths, [3, 1, 3, 2, 0, 0]);
    let mut replayed = Vec::new();
    store.log().replay(id, 0, |event| replayed.push(event.sequence)).await.unwrap();
    assert_eq!(replayed, Vec::from_iter(1..=7));
}

pub async fn a_long_replay_has_each_event_once(store: Store) {
    let mut lease = leased_session(&store, "a").await;
    store.log().commit(&mut lease, commit_after(1, (0..2_048).map(|_| notice("x")))).await.unwrap();
    for start in [0, 1, 2, 1_025, 2_049] {
        let mut replayed = Vec::new();
        store
            .log()
            .replay(&lease.session.id, start, |event| replayed.push(event.sequence))
            .await
            .unwrap();
        assert_eq!(replayed, Vec::from_iter(start + 1..=2_049));
    }
}
