//! Tests of the rows that describe a vault's secrets and grants.

use super::*;

pub async fn a_secret_from_an_older_replica_is_read_and_deleted_without_a_credential(store: Store) {
    let (tenant, vaults) = (tenant(), store.vaults());
    let vault = berth_api::v1::Vault { vault_id: "v".into(), ..Default::default() };
    vaults.create(&tenant, vault, Time(0)).await.unwrap();
    let label = crate::store::Label {
        tenant: tenant.clone(),
        vault: "v".into(),
        name: "TOKEN".into(),
        variable: false,
        repository_host: String::new(),
        hosts: vec!["api.test".into()],
        update_time: Time(1),
    };
    let secret = Sealed { label, key_id: "key".into(), bytes: vec![1] };
    let set_as_older_replica = async || {
        let secret = secret.clone();
        let set = store.database().write(move |tx| {
            Box::pin(async move { crate::store::vaults::write_secret(tx, &secret).await })
        });
        set.await.unwrap();
    };
    let credentials = vaults.credentials();
    let count = async || credentials.list(&tenant, "v", true, None, 9).await.unwrap().len();

    set_as_older_replica().await;
    assert_eq!(count().await, 0);
    assert_eq!(vaults.secrets(&tenant, "v").await.unwrap(), std::slice::from_ref(&secret));
    assert!(vaults.delete_secret(&tenant, "v", "TOKEN").await.unwrap());
    assert!(vaults.secrets(&tenant, "v").await.unwrap().is_empty());

    set_as_older_replica().await;
    assert!(vaults.set_secret(secret.clone()).await.unwrap());
    assert_eq!(count().await, 1);
}
