//! Tests of storing commands and refusing messages.

use super::*;
use crate::store::log::Committed;

pub async fn a_command_is_stored_once_and_keeps_the_lease_until_taken(store: Store) {
    let mut lease = leased_session(&store, "a").await;
    let session = lease.session.clone();
    let repeats = join_all((0..8).map(|_| enqueue(&store, &session, "first", message()))).await;
    assert!(repeats.iter().all(Result::is_ok), "{repeats:?}");
    assert_eq!(store.inbox().unread(&lease).await.unwrap().len(), 2, "each kind has its own ids");

    let idle = |position| Commit { taken: taken(position), busy: false, ..commit_after(1, []) };
    let committed = store.log().commit(&mut lease, idle(1)).await.unwrap();
    assert_eq!(committed, Committed { released: false, has_commands: true, removals: Vec::new() });
    let committed = store.log().commit(&mut lease, idle(2)).await.unwrap();
    assert_eq!(committed, Committed { released: true, has_commands: false, removals: Vec::new() });
    enqueue(&store, &session, "first", message()).await.unwrap();
    assert_eq!(claim(&store, &session, "one").await, None);
}

pub async fn a_closing_or_closed_session_refuses_messages(store: Store) {
    let mut lease = leased_session(&store, "a").await;
    let session = lease.session.clone();
    enqueue(&store, &session, "close", Command::Archive(Archive {})).await.unwrap();
    assert!(matches!(enqueue(&store, &session, "m", message()).await, Err(Error::Closing)));
    let mut closed = Commit { taken: taken(2), ..commit_after(1, []) };
    closed.summary.set_state(SessionState::Archived);
    store.log().commit(&mut lease, closed).await.unwrap();
    assert!(matches!(enqueue(&store, &session, "m", message()).await, Err(Error::Closed)));
    assert_eq!(
        store.inbox().receipt(&Ticket::of_message(&session, "m".into())).await.unwrap(),
        None
    );
}
