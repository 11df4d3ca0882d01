//! Tests of replicas of different versions that share a database.

use super::*;

async fn fork(store: &Store, source: &SessionKey, name: &str) -> Result<SessionKey> {
    let created = SessionCreated { session_id: name.into(), ..Default::default() };
    let through = store.sessions().summary(&source.id).await?.last_sequence;
    let forked = SessionForked::default();
    let fork =
        store.sessions().fork(source, created, String::new(), through, forked, Time(0)).await;
    Ok(fork?.unwrap().key)
}

pub async fn a_session_from_a_newer_version_is_neither_read_nor_changed(store: Store) {
    let mut lease = leased_session(&store, "busy").await;
    let _idle = create(&store, "idle").await;
    let busy = lease.session.clone();
    store.log().commit(&mut lease, commit_after(1, [])).await.unwrap();
    store.leases().resign(&"one".into()).await.unwrap();
    let noticed = async || {
        let expired =
            store.sweeps().candidates(&Sweep::Expire { idle_since: Time(1) }, None, 9).await;
        [
            expired.unwrap().len(),
            store.leases().sessions_with_work(&"two".into(), 9).await.unwrap().len(),
        ]
    };
    assert_eq!(noticed().await, [1, 1]);
    store.database().pool.execute("UPDATE sessions SET min_reader = min_reader + 1").await.unwrap();
    assert_eq!((noticed().await, claim(&store, &busy, "two").await), ([0, 0], None));
    assert!(matches!(enqueue(&store, &busy, "m", message()).await, Err(Error::TooNew)));
    assert!(matches!(store.sessions().delete(&busy).await, Err(Error::TooNew)));
    // First as a step that changes no index, then as one that does.
    for _ in 0..2 {
        let commit = store.log().commit(&mut lease, commit_after(1, [notice("late")])).await;
        assert!(matches!(commit, Err(Error::Fenced)), "{commit:?}");
    }
    assert!(matches!(store.log().events(&busy.id, 0, 9).await, Err(Error::TooNew)));
    assert!(matches!(fork(&store, &busy, "fork").await, Err(Error::TooNew)));
    let child = store.sessions().create_subagent(&busy, SessionCreated::default(), Time(0)).await;
    assert!(matches!(child, Err(Error::TooNew)));
}

pub async fn every_write_locks_out_older_versions(store: Store) {
    let age =
        async || store.database().pool.execute("UPDATE sessions SET min_reader = 1").await.unwrap();
    let raised = async || count(&store, &format!("sessions WHERE min_reader = {READER}")).await;
    let mut lease = leased_session(&store, "a").await;
    let session = lease.session.clone();
    for head in [1, 2] {
        age().await;
        store.log().commit(&mut lease, commit_after(head, [notice("new")])).await.unwrap();
        assert_eq!(raised().await, 1);
    }

    // The lease now belongs to an older version, which must not get to read the command.
    age().await;
    enqueue(&store, &session, "m", message()).await.unwrap();
    assert_eq!(raised().await, 1);
    assert!(matches!(
        store.log().commit(&mut lease, commit_after(3, [])).await,
        Err(Error::Fenced)
    ));

    age().await;
    claim(&store, &session, "two").await.unwrap();
    assert_eq!(raised().await, 1);

    age().await;
    fork(&store, &session, "fork").await.unwrap();
    store.sessions().create_subagent(&session, SessionCreated::default(), Time(0)).await.unwrap();
    assert_eq!(raised().await, 2);
}

pub async fn an_event_of_an_unknown_kind_is_never_skipped(store: Store) {
    let mut lease = leased_session(&store, "a").await;
    let session = lease.session.clone();
    store.log().commit(&mut lease, commit_after(1, [notice("a"), notice("b")])).await.unwrap();
    let mut body = prost::Message::encode_to_vec(&Event { sequence: 2, ..Default::default() });
    prost::encoding::string::encode(9_999, &"from the future".into(), &mut body);
    let replace = sqlx::query("UPDATE events SET body = $1 WHERE sequence = 2").bind(body);
    replace.execute(&store.database().pool).await.unwrap();

    assert!(matches!(store.log().events(&session.id, 0, 9).await, Err(Error::TooNew)));
    assert!(matches!(store.log().replay(&session.id, 0, |_| {}).await, Err(Error::TooNew)));
    assert!(matches!(fork(&store, &session, "fork").await, Err(Error::TooNew)));
}
