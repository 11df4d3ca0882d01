//! Keeps the access tokens of grants fresh.
//!
//! A refresh token may work only once, and using it twice may revoke the whole grant. So:
//!
//! - On one replica, all the calls that need a refresh share one task. No call can cancel it, and a
//!   shutdown waits for it.
//! - Among replicas, that task first takes the grant's lock in the store, and extends it while it
//!   waits for the answer. If its replica dies, another takes over once the lock has run out.
//! - The new tokens are stored before any call uses them, however long the database is down.
//!
//! If a replica dies after the authorization server has spent the refresh token, the new tokens are
//! lost. Whether the grant survives that is up to the authorization server.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use berth_api::v1::GrantCredentials;
use berth_machine::Time;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::{GrantError, RefreshError, token_endpoint};
use crate::effects::mcp::http::Clients;
use crate::effects::{AddressPolicy, retry};
use crate::secrets::Keyring;
use crate::store::{self, GrantKey, Grants, RefreshLock, StoredGrant};
use crate::{clock, ids};

const LOCK_LEASE: Duration = Duration::from_secs(10);
const EXTEND_INTERVAL: Duration = Duration::from_secs(2);
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(100);
/// A token is refreshed this long before it expires, or halfway through a shorter life.
const EXPIRY_MARGIN: Duration = Duration::from_secs(60);
/// How long a call waits for a refresh while the old token still works.
const OPTIONAL_WAIT: Duration = Duration::from_secs(2);
/// Allows for a takeover and a whole request to the token endpoint.
const REQUIRED_WAIT: Duration = Duration::from_secs(45);

type Refresh = Shared<BoxFuture<'static, Result<(), RefreshError>>>;

pub struct Refresher {
    grants: Grants,
    keyring: Arc<Keyring>,
    clients: Arc<Clients>,
    addresses: AddressPolicy,
    /// This replica's refreshes in progress, by the version that each replaces.
    running: Mutex<HashMap<String, Refresh>>,
    tasks: TaskTracker,
}

/// A grant as it was when it was read, with its tokens decrypted.
#[derive(Clone)]
pub struct OpenGrant {
    pub stored: StoredGrant,
    pub credentials: GrantCredentials,
}

impl Refresher {
    pub fn new(
        grants: Grants,
        keyring: Arc<Keyring>,
        clients: Arc<Clients>,
        addresses: AddressPolicy,
    ) -> Self {
        let (running, tasks) = Default::default();
        Self { grants, keyring, clients, addresses, running, tasks }
    }

    pub async fn read(&self, key: &GrantKey) -> Result<OpenGrant, GrantError> {
        let stored = during_outage(|| self.grants.get(key)).await?.ok_or(GrantError::Removed)?;
        if stored.is_revoked {
            return Err(GrantError::Revoked);
        }
        let credentials = self.keyring.open_grant(&stored).ok_or(GrantError::Unreadable)?;
        Ok(OpenGrant { stored, credentials })
    }

    /// Refreshes the grant if its token has expired or is about to.
    pub async fn refresh_if_due(self: &Arc<Self>, grant: &OpenGrant) -> Result<(), GrantError> {
        match age(&grant.credentials, grant.stored.tokens.issue_time, clock::now()) {
            Age::Fresh => Ok(()),
            Age::Expiring => {
                // The old token still works, so a slow or failed refresh need not stop the call.
                drop(timeout(OPTIONAL_WAIT, self.start_or_join(grant)).await);
                Ok(())
            }
            Age::Expired => self.refresh(grant).await,
        }
    }

    /// Returns once the store holds something other than this version of the grant.
    pub async fn refresh(self: &Arc<Self>, grant: &OpenGrant) -> Result<(), GrantError> {
        self.wait_for_refresh(grant).await.map_err(|failure| failure.error)
    }

    /// Like [`Self::refresh`], but returns the new tokens or the token endpoint's refusal.
    pub async fn refresh_and_read(
        self: &Arc<Self>,
        grant: &OpenGrant,
    ) -> Result<OpenGrant, RefreshError> {
        self.wait_for_refresh(grant).await?;
        Ok(self.read(&grant.stored.key).await?)
    }

    async fn wait_for_refresh(self: &Arc<Self>, grant: &OpenGrant) -> Result<(), RefreshError> {
        let refreshed = timeout(REQUIRED_WAIT, self.start_or_join(grant)).await;
        refreshed.map_err(|_| not_refreshed("the refresh is taking too long"))?
    }

    /// Waits for the refreshes in progress, and refuses to begin others.
    pub async fn finish(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    fn start_or_join(self: &Arc<Self>, grant: &OpenGrant) -> Refresh {
        let start = || {
            let (refresher, grant) = (self.clone(), grant.clone());
            let task = self.tasks.spawn(async move {
                let result = refresher.run(&grant).await;
                refresher.running.lock().remove(&grant.stored.tokens.version);
                result
            });
            task.map(|ended| ended.unwrap_or_else(|error| Err(not_refreshed(error).into())))
                .boxed()
                .shared()
        };
        self.running.lock().entry(grant.stored.tokens.version.clone()).or_insert_with(start).clone()
    }

    async fn run(&self, grant: &OpenGrant) -> Result<(), RefreshError> {
        let lock = RefreshLock {
            key: grant.stored.key.clone(),
            version: grant.stored.tokens.version.clone(),
            holder: ids::generate(),
            lease: LOCK_LEASE,
        };
        loop {
            if self.tasks.is_closed() {
                return Err(not_refreshed("the orchestrator is shutting down").into());
            }
            if during_outage(|| self.grants.lock(&lock)).await? {
                return tokio::select! {
                    result = self.exchange(&lock, &grant.credentials) => result,
                    never = self.keep(&lock) => match never {},
                };
            }
            if self.read(&lock.key).await?.stored.tokens.version != lock.version {
                return Ok(());
            }
            sleep(LOCK_RETRY_DELAY).await;
        }
    }

    async fn keep(&self, lock: &RefreshLock) -> std::convert::Infallible {
        loop {
            sleep(EXTEND_INTERVAL).await;
            // Even if the lock is lost, the request that was sent must be seen through.
            drop(self.grants.extend(lock).await);
        }
    }

    /// Asks for new tokens, and stores the result, which ends the lock.
    async fn exchange(
        &self,
        lock: &RefreshLock,
        old: &GrantCredentials,
    ) -> Result<(), RefreshError> {
        let GrantKey { tenant, vault, server_url } = &lock.key;
        let answer = async {
            let guard = self.addresses.active_guard().await;
            let client = self.clients.get(&old.token_url, guard).map_err(not_refreshed)?;
            let issue_time = clock::now();
            let new = token_endpoint::refresh(client, old, server_url).await?;
            let sealed = self.keyring.seal_grant(&lock.key, &new, issue_time);
            Ok::<_, RefreshError>(sealed.map_err(not_refreshed)?)
        };
        match answer.await {
            Ok(tokens) => Ok(during_outage(|| self.grants.save(lock, &tokens)).await.map(drop)?),
            Err(failure) => {
                let error = &failure.error;
                tracing::warn!(%tenant, vault, %error, "could not refresh an MCP server's token");
                let is_revoked = *error == GrantError::Revoked;
                during_outage(|| self.grants.unlock(lock, is_revoked)).await?;
                Err(failure)
            }
        }
    }
}

#[derive(Debug, PartialEq)]
enum Age {
    /// Also a token that cannot be refreshed, or whose lifetime is unknown.
    Fresh,
    Expiring,
    Expired,
}

fn age(credentials: &GrantCredentials, issue_time: Time, now: Time) -> Age {
    let lifetime = credentials.expires_in.and_then(|it| Duration::try_from(it).ok());
    let lifetime = lifetime.unwrap_or_default();
    let left = lifetime.saturating_sub(now.since(issue_time));
    if lifetime.is_zero() || credentials.refresh_token.is_empty() {
        Age::Fresh
    } else if left.is_zero() {
        Age::Expired
    } else if left <= EXPIRY_MARGIN.min(lifetime / 2) {
        Age::Expiring
    } else {
        Age::Fresh
    }
}

async fn during_outage<T, F>(attempt: impl FnMut() -> F) -> Result<T, GrantError>
where
    F: Future<Output = store::Result<T>>,
{
    let is_outage = |error: &store::Error| matches!(error, store::Error::Database(_));
    retry::during_outage(attempt, is_outage).await.map_err(not_refreshed)
}

pub(super) fn not_refreshed(cause: impl ToString) -> GrantError {
    GrantError::NotRefreshed(cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_due_a_minute_before_it_expires_or_halfway_through_a_short_life() {
        for (refresh_token, lifetime, elapsed, expected) in [
            ("r", 3_600, 3_539, Age::Fresh),
            ("r", 3_600, 3_540, Age::Expiring),
            ("r", 3_600, 3_600, Age::Expired),
            ("r", 10, 4, Age::Fresh),
            ("r", 10, 5, Age::Expiring),
            ("r", 10, -60, Age::Fresh),
            ("r", 0, 9_999, Age::Fresh),
            ("", 10, 9_999, Age::Fresh),
        ] {
            let credentials = GrantCredentials {
                refresh_token: refresh_token.into(),
                expires_in: Some(prost_types::Duration { seconds: lifetime, nanos: 0 }),
                ..Default::default()
            };
            let found = age(&credentials, Time(0), Time(elapsed * 1_000_000));
            assert_eq!(found, expected, "{elapsed} of {lifetime}");
        }
    }
}
