//! Tests of OAuth grants and their refresh lock.

use super::*;

fn key() -> GrantKey {
    GrantKey { tenant: tenant(), vault: "v".into(), server_url: "https://mcp.test/".into() }
}

fn tokens(version: &str) -> SealedTokens {
    let (key_id, bytes) = ("key".into(), version.into());
    SealedTokens { version: version.into(), issue_time: Time(1), key_id, bytes }
}

fn lock(version: &str, holder: &str, lease: Duration) -> RefreshLock {
    RefreshLock { key: key(), version: version.into(), holder: holder.into(), lease }
}

async fn log_in(store: &Store, version: &str) -> Grants {
    let vault = berth_api::v1::Vault { vault_id: "v".into(), ..Default::default() };
    store.vaults().create(&tenant(), vault, Time(0)).await.unwrap();
    let (scopes, tokens) = (vec!["a".into(), "b".into()], tokens(version));
    let grant = StoredGrant { key: key(), scopes, create_time: Time(2), tokens, is_revoked: false };
    let grants = store.vaults().grants();
    assert!(grants.set(grant.clone()).await.unwrap());
    assert_eq!(grants.get(&key()).await.unwrap(), Some(grant));
    grants
}

pub async fn one_attempt_at_a_time_may_refresh_a_version(store: Store) {
    let grants = log_in(&store, "1").await;
    let attempts = Vec::from_iter((0..8).map(|holder| lock("1", &holder.to_string(), HOUR)));
    let locked = join_all(attempts.iter().map(|it| grants.lock(it))).await;
    let (won, lost): (Vec<_>, Vec<_>) =
        attempts.iter().zip(locked).partition(|(_, locked)| *locked.as_ref().unwrap());
    assert_eq!(won.len(), 1);
    let (winner, loser) = (won[0].0, lost[0].0);
    assert!(!grants.extend(loser).await.unwrap() && !grants.unlock(loser, true).await.unwrap());
    assert!(grants.lock(winner).await.unwrap() && grants.extend(winner).await.unwrap());

    assert!(grants.unlock(winner, false).await.unwrap() && !grants.extend(winner).await.unwrap());
    assert!(grants.lock(loser).await.unwrap() && grants.save(loser, &tokens("2")).await.unwrap());
    assert!(!grants.lock(winner).await.unwrap());
    assert!(grants.lock(&lock("2", "next", HOUR)).await.unwrap());
}

pub async fn late_tokens_are_kept_unless_the_grant_was_replaced_or_removed(store: Store) {
    let grants = log_in(&store, "1").await;
    let (slow, second) = (lock("1", "slow", Duration::ZERO), lock("1", "second", HOUR));
    assert!(grants.lock(&slow).await.unwrap());
    eventually("the lock to run out", async || grants.lock(&second).await.unwrap().then_some(()))
        .await;
    assert!(grants.unlock(&second, true).await.unwrap() && !grants.lock(&second).await.unwrap());
    let resealed = SealedTokens { key_id: "new".into(), ..tokens("1") };
    assert!(grants.reseal(&key(), &resealed).await.unwrap());
    assert_eq!(grants.sealed_without("new").await.unwrap(), []);

    assert!(grants.save(&slow, &tokens("2")).await.unwrap());
    assert!(!grants.reseal(&key(), &resealed).await.unwrap());
    let stored = grants.get(&key()).await.unwrap().unwrap();
    assert_eq!((stored.tokens, stored.is_revoked), (tokens("2"), false));

    let overtaken = lock("2", "overtaken", HOUR);
    assert!(grants.lock(&overtaken).await.unwrap());
    log_in(&store, "3").await;
    assert!(!grants.save(&overtaken, &tokens("4")).await.unwrap());
    assert!(!grants.unlock(&overtaken, true).await.unwrap());

    let removed = lock("3", "removed", HOUR);
    assert!(grants.lock(&removed).await.unwrap() && grants.delete(key()).await.unwrap());
    assert!(!grants.save(&removed, &tokens("5")).await.unwrap());
    assert_eq!(grants.get(&key()).await.unwrap(), None);
}
