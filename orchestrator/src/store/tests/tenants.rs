//! Tests of quotas.

use super::*;

pub async fn quotas_hold_under_a_race(store: Store) {
    let quota = Quota { max_sessions: 5, max_running_sessions: 2, ..Default::default() };
    store.tenants().set_quota(&tenant(), quota).await.unwrap();
    let created =
        join_all((0..12).map(async |name| try_create(&store, &name.to_string(), 0).await));
    let sessions = Vec::from_iter(created.await.into_iter().flatten());
    assert_eq!(sessions.len(), 5);

    // Other commands neither count as a turn nor let one in uncounted.
    for session in &sessions {
        enqueue(&store, session, "i", Command::Interrupt(Interrupt::default())).await.unwrap();
    }
    let sent =
        join_all(sessions.iter().map(|session| enqueue(&store, session, "m", message()))).await;
    assert_eq!(sent.iter().flatten().count(), 2, "{sent:?}");
}
