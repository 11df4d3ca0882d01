//! Relays a call that streams both ways, for as long as a person likes, to a sandbox service.
//!
//! Each relay has a connection of its own. It therefore shares no flow-control window with the
//! agent's calls, and closing that connection cancels the call however far behind either side is.

use std::collections::HashMap;
use std::error::Error as _;
use std::sync::Arc;
use std::time::Duration;

use async_stream::stream;
use berth_shared::client::Dialer;
use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Status};

use super::hold::NODE_TIMEOUT;
use crate::fleet::{self, Client};
use crate::ids::Tenant;
use crate::service::error::SandboxOutage;
use crate::service::{Caller, Error, Result, Service, Updates};

/// On one replica. It keeps one tenant from using up `--max-calls`.
const MAX_PER_TENANT: usize = 1024;
/// How long a client has to read why its call has ended.
const LAST_READ_TIMEOUT: Duration = Duration::from_secs(1);
const KEY_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Counts each tenant's relays.
#[derive(Clone, Default)]
pub struct Relays(Arc<Mutex<HashMap<Tenant, usize>>>);

/// Counts against a tenant's limit until it is dropped.
pub struct Permit {
    relays: Relays,
    tenant: Tenant,
}

impl Relays {
    pub fn admit(&self, tenant: &Tenant) -> Result<Permit> {
        let mut counts = self.0.lock();
        let count = counts.entry(tenant.clone()).or_default();
        if *count == MAX_PER_TENANT {
            return Err(Error::TooManyRelays { limit: MAX_PER_TENANT });
        }
        *count += 1;
        Ok(Permit { relays: self.clone(), tenant: tenant.clone() })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = self.relays.0.lock();
        match counts.get_mut(&self.tenant) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = counts.remove(&self.tenant),
        }
    }
}

/// Dropping it cancels the call.
pub struct Relay {
    client: Client,
    permit: Permit,
    report_failure: mpsc::Sender<Error>,
    /// Why the connection was closed from this side.
    cause: oneshot::Receiver<Error>,
    ended: CancellationToken,
    _supervisor: AbortOnDropHandle<()>,
}

impl Relay {
    pub fn new(service: &Service, caller: Caller, permit: Permit, node: &Dialer) -> Self {
        let (channel, connection) = node.dial();
        let (report_failure, mut failure) = mpsc::channel(1);
        let (report_cause, cause) = oneshot::channel();
        let service = service.clone();
        let ended = CancellationToken::new();
        let ending = ended.clone().drop_guard();
        // This is a task, so that it acts even if the client has stopped reading.
        let supervisor = tokio::spawn(async move {
            let cause = tokio::select! {
                Some(error) = failure.recv() => error,
                revoked = service.while_serving(revoked(caller)) => revoked.unwrap_or_else(|it| it),
            };
            drop(report_cause.send(cause));
            drop((connection, ending));
        });
        let _supervisor = AbortOnDropHandle::new(supervisor);
        Self { client: Client::new(channel), permit, report_failure, cause, ended, _supervisor }
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The requests for the sandbox service. If the client's stream fails, they never end, since an
    /// end would look like an orderly one.
    pub fn requests<T, S>(
        &self,
        first: T,
        mut rest: S,
    ) -> Request<impl Stream<Item = T> + use<T, S>>
    where
        T: Send + 'static,
        S: Stream<Item = Result<T>> + Send + Unpin + 'static,
    {
        let report_failure = self.report_failure.clone();
        let requests = stream! {
            yield first;
            loop {
                match rest.try_next().await {
                    Ok(Some(request)) => yield request,
                    Ok(None) => return,
                    Err(error) => break drop(report_failure.try_send(error)),
                }
            }
            std::future::pending::<()>().await;
        };
        fleet::request(&self.permit.tenant, requests)
    }

    /// Cancelled once this side has closed the connection.
    pub fn ended(&self) -> CancellationToken {
        self.ended.clone()
    }

    /// Why the call failed with `status`.
    pub fn error(&mut self, status: Status) -> Error {
        self.cause.try_recv().unwrap_or_else(|_| node_error(status))
    }
}

/// Runs `responses` in a task, which drops them once the relay has `ended`. They own a hold, and would
/// otherwise keep it for as long as their client does not read.
pub fn pump<T: Send + 'static>(
    ended: CancellationToken,
    responses: impl Stream<Item = Result<T>> + Send + 'static,
) -> Updates<T> {
    let (sender, mut received) = mpsc::channel(1);
    let task = AbortOnDropHandle::new(tokio::spawn(async move {
        let mut responses = Box::pin(responses);
        while let Some(response) = responses.next().await {
            let abandoned = async {
                ended.cancelled().await;
                sleep(LAST_READ_TIMEOUT).await;
            };
            tokio::select! {
                biased;
                Ok(room) = sender.reserve() => room.send(response),
                () = abandoned => return Err(SandboxOutage::Relaying.into()),
            }
        }
        Ok(())
    }));
    Box::pin(stream! {
        while let Some(response) = received.recv().await {
            yield response;
        }
        if let Err(error) = task.await.map_err(Error::task_failed).flatten() {
            yield Err(error);
        }
    })
}

/// Completes when the caller's key stops being valid. An outage of the database is not that.
async fn revoked(caller: Caller) -> Error {
    loop {
        sleep(KEY_CHECK_INTERVAL).await;
        if let Err(error) = caller.check_not_revoked().await
            && !error.is_unavailable()
        {
            return error;
        }
    }
}

pub async fn dialer(service: &Service, node: &str) -> Result<Dialer> {
    let dialer = timeout(NODE_TIMEOUT, service.fleet.dialer(node)).await.ok().flatten();
    Ok(dialer.ok_or_else(|| SandboxOutage::Connecting { node: node.into() })?)
}

/// Tells a lost connection, whose status has a source, from the sandbox service's own refusal.
pub fn node_error(status: Status) -> Error {
    match status.source() {
        Some(_) => SandboxOutage::Relaying.into(),
        None => Error::Sandbox(status),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tenant_has_its_own_limit() {
        let (relays, busy) = (Relays::default(), Tenant::from("busy"));
        let mut permits = Vec::from_iter((0..1024).map(|_| relays.admit(&busy).unwrap()));
        assert!(matches!(relays.admit(&busy), Err(Error::TooManyRelays { limit: 1024 })));
        assert!(relays.admit(&"other".into()).is_ok());
        permits.pop();
        assert!(relays.admit(&busy).is_ok());
        drop(permits);
        assert!(relays.0.lock().is_empty());
    }
}
