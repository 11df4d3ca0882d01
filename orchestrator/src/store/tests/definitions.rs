//! Tests of versioned definitions.

use super::*;

pub async fn definitions_are_versioned_and_separate_by_kind_and_tenant(store: Store) {
    let ours = tenant();
    let theirs = Tenant::from("other");
    let saves = (0..4).map(|n: u8| {
        let agent =
            Agent { agent_id: "a".into(), description: n.to_string(), ..Default::default() };
        store.agents().save(&ours, agent, Save::OverAnything, Time(0))
    });
    assert!(join_all(saves).await.iter().all(Result::is_ok));
    let listed = store.agents().list(&ours, "", 9).await.unwrap();
    assert_eq!(Vec::from_iter(listed.iter().map(|agent| agent.version)), [4]);
    assert_eq!(store.agents().get(&ours, "a", 2).await.unwrap().unwrap().version, 2);
    assert_eq!(store.environments().get(&ours, "a", 0).await.unwrap(), None);
    assert!(!store.agents().delete(&theirs, "a").await.unwrap());
}
