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

pub async fn a_definition_from_an_earlier_release_gets_the_time_of_its_first_version(store: Store) {
    let (tenant, agents) = (Tenant::from("early"), store.agents());
    for (description, time) in [("first", 5), ("second", 9)] {
        let agent =
            Agent { agent_id: "a".into(), description: description.into(), ..Agent::default() };
        agents.save(&tenant, agent, Save::OverAnything, Time(time)).await.unwrap();
    }
    let forget = store.database().write(|tx| {
        Box::pin(async move {
            Ok(sqlx::query("UPDATE definitions SET created_at = NULL")
                .execute(tx)
                .await
                .map(drop)?)
        })
    });
    forget.await.unwrap();
    let create_time = async || agents.get(&tenant, "a", 0).await.unwrap().unwrap().create_time;
    assert_eq!(create_time().await, None);
    agents.fill_create_times().await.unwrap();
    assert_eq!(create_time().await, Some(Time(5).into()));
}
