//! Tests of API keys.

use super::*;

pub async fn a_revoked_key_is_still_found_and_counted(store: Store) {
    let theirs = Tenant::from("other");
    let (id, secret) = store.api_keys().create(&theirs, Role::Run, "", Time(1)).await.unwrap();
    assert!(
        store.api_keys().revoke(&id, Time(2)).await.unwrap()
            && store.api_keys().any_exist().await.unwrap()
    );
    let key = store.api_keys().find(&secret).await.unwrap().unwrap();
    assert_eq!((key.tenant, key.role, key.revoked), (theirs, Role::Run, true));
    assert_eq!(store.api_keys().find(&id).await.unwrap(), None);
}
