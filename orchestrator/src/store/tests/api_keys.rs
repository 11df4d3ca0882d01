//! Tests of API keys.

use super::*;

pub async fn a_revoked_key_is_still_found_and_counted(store: Store) {
    let theirs = Tenant::from("other");
    let new =
        NewKey { tenant: theirs.clone(), role: Role::Run, note: String::new(), expire_time: None };
    let (ApiKey { id, .. }, secret) = store.api_keys().create(new, Time(1)).await.unwrap();
    assert!(
        store.api_keys().revoke(&id, Time(2)).await.unwrap()
            && store.api_keys().any_exist().await.unwrap()
    );
    let key = store.api_keys().find(&secret).await.unwrap().unwrap();
    assert_eq!((key.tenant, key.role, key.revoke_time), (theirs, Role::Run, Some(Time(2))));
    assert_eq!(store.api_keys().find(&id).await.unwrap(), None);
}
