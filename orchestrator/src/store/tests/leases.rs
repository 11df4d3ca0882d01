//! Tests that one replica at a time can write to a session.

use super::*;

pub async fn a_new_claim_fences_the_old_lease(store: Store) {
    let mut old = leased_session(&store, "a").await;
    store.leases().resign(&"one".into()).await.unwrap();
    let mut new = claim(&store, &old.session, "two").await.unwrap();
    assert!(new.epoch > old.epoch);
    let stale = store
        .log()
        .commit(&mut old, Commit { taken: taken(1), ..commit_after(1, [notice("old")]) })
        .await;
    assert!(matches!(stale, Err(Error::Fenced)), "{stale:?}");
    assert!(matches!(store.inbox().unread(&old).await, Err(Error::Fenced)));
    assert_eq!(store.inbox().unread(&new).await.unwrap().len(), 1);

    store.log().commit(&mut new, commit_after(1, [notice("new")])).await.unwrap();
    assert_eq!(
        store.log().events(&new.session.id, 1, 9).await.unwrap()[0].kind,
        Some(notice("new"))
    );
    store.sessions().delete(&new.session).await.unwrap();
    assert!(matches!(store.log().commit(&mut new, commit_after(2, [])).await, Err(Error::Fenced)));
}

pub async fn a_lease_lasts_as_long_as_its_heartbeat(store: Store) {
    let session = leased_session(&store, "a").await.session;
    let offered = async || store.leases().sessions_with_work(&"two".into(), 9).await.unwrap();
    assert_eq!((offered().await, claim(&store, &session, "two").await), (vec![], None));
    store.leases().heartbeat(&"one".into(), Duration::from_millis(20)).await.unwrap();
    eventually("the lease to run out", async || offered().await.pop()).await;
    assert_eq!(claim(&store, &session, "one with no heartbeat").await, None);

    store.leases().heartbeat(&"three".into(), HOUR).await.unwrap();
    let (two, three) =
        tokio::join!(claim(&store, &session, "two"), claim(&store, &session, "three"));
    assert!(two.is_some() != three.is_some(), "{two:?} {three:?}");
}

pub async fn the_owner_can_claim_again_while_the_row_is_locked(store: Store) {
    let session = leased_session(&store, "a").await.session;
    let lock = open_transaction(&store, "UPDATE sessions SET head = head").await;
    let unlock = tokio::time::sleep(Duration::from_millis(200)).map(|()| drop(lock));
    assert!(tokio::join!(claim(&store, &session, "one"), unlock).0.is_some());
}
