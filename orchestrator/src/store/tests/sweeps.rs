//! Tests of what the sweeper finds.

use super::*;

pub async fn a_sweep_finds_only_idle_sessions_oldest_first(store: Store) {
    for (name, time) in [("recent", 9), ("older", 2), ("oldest", 1), ("as-old", 2)] {
        try_create(&store, name, time).await.unwrap();
    }
    leased_session(&store, "busy").await;
    let sweep = Sweep::Expire { idle_since: Time(5) };
    let mut last = None;
    let mut found = Vec::new();
    while let Some(next) = store.sweeps().candidates(&sweep, last.as_ref(), 1).await.unwrap().pop()
    {
        found.push(next.session.name.to_string());
        last = Some(next);
    }
    assert_eq!(found, ["oldest", "older", "as-old"]);
    for sweep in [Sweep::Park { idle_since: Time(5), node: None }, Sweep::Move { node: "n".into() }]
    {
        assert_eq!(store.sweeps().candidates(&sweep, None, 9).await.unwrap(), []);
    }
}
