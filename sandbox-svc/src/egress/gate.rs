//! Decides whether a sandbox or setup may reach a destination, and reports what it blocks.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use berth_api::sandbox::v1::BlockedRequest;
use berth_shared::egress::{AddressGuard, HostPolicy, Mirror, Refusal, authority};
use berth_shared::spec::hosts::HostPattern;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::Egress;
use super::dial::{Path, Server};
use super::message::Problem;
use super::upstream::may_be_public;
use crate::ids::Key;
use crate::link::Blocked;

/// Where a request or a tunnel goes.
#[derive(Clone)]
pub struct Destination {
    /// In its canonical spelling.
    pub host: String,
    /// The host as the program wrote it. A secret that was mistaken for a host is masked only in
    /// that spelling.
    pub written_host: String,
    pub port: u16,
}

pub struct Gate {
    pub sandbox: Key,
    pub policy: HostPolicy,
    pub blocked: Arc<Blocked>,
    pub egress: Arc<Egress>,
    /// Bounds the memory and time that checking the sandbox's pushes takes.
    pub pushes: Arc<Semaphore>,
    /// Cancelled when the sandbox's proxy stops.
    pub closed: CancellationToken,
}

/// A host that the proxy itself speaks HTTP to.
pub struct Host<'a> {
    pub gate: &'a Gate,
    pub to: &'a Destination,
    pub tls: bool,
    /// Whether the broker allows it, so that it does not have to be on the sandbox's list.
    pub is_granted: bool,
}

impl Host<'_> {
    pub async fn connect(&self) -> Result<Server, Problem> {
        let path = self.gate.open(self.to, self.tls, self.is_granted).await?;
        path.http(self.tls).await.map_err(|error| self.unreachable(&error))
    }

    pub fn is_allowed(&self) -> bool {
        self.is_granted || self.gate.policy.check(&self.to.host, self.to.port).is_ok()
    }

    pub fn unreachable(&self, error: &io::Error) -> Problem {
        let is_tls = error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>());
        let advice = if is_tls {
            ". For a private certificate authority, the sandbox service needs it in SSL_CERT_FILE"
        } else {
            ""
        };
        Problem::bad_gateway(format!("{} cannot be reached: {error}{advice}", self.to.host))
    }
}

impl Gate {
    /// Runs `work` until the sandbox's proxy stops.
    pub fn spawn(&self, work: impl Future<Output: Send> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work));
    }

    /// With `is_granted`, the host does not have to be on the sandbox's list.
    pub async fn open(
        &self,
        to: &Destination,
        is_tunnel: bool,
        is_granted: bool,
    ) -> Result<Path, Refusal> {
        let (host, port) = (&to.host, to.port);
        let listed = match self.policy.check(host, port) {
            Err(_) if is_granted => Ok(None),
            listed => listed,
        };
        let upstream = match listed {
            Ok(Some(mirror)) if mirror.is_on_loopback() => None,
            _ => self.egress.upstream.choose(&authority(host, port), is_tunnel),
        };
        let addresses = self.authorize(listed, host, port, upstream.is_some()).await;
        let addresses = addresses.inspect_err(|refusal| self.report(to, refusal))?;
        Ok(Path { host: host.clone(), port, addresses, upstream, closed: self.closed.clone() })
    }

    /// Logs the decision, and returns the addresses to connect to.
    async fn authorize(
        &self,
        listed: Result<Option<&Mirror>, Refusal>,
        host: &str,
        port: u16,
        has_upstream: bool,
    ) -> Result<Vec<SocketAddr>, Refusal> {
        let is_mirror = matches!(listed, Ok(Some(_)));
        // Nothing leaves a sandbox that has no network, not even a name in the operator's log.
        let is_logged = listed.is_ok() || !self.policy.is_closed();
        let resolved = match listed {
            Ok(Some(mirror)) => AddressGuard::allowing_all().resolve(mirror.host(), port).await,
            Ok(None) => self.egress.guard.resolve(host, port).await,
            Err(refusal) => Err(refusal),
        };
        let permitted = match resolved {
            // A machine that needs an upstream proxy often has no public DNS.
            Err(Refusal::Unreachable(_)) if has_upstream && (is_mirror || may_be_public(host)) => {
                Ok(Vec::new())
            }
            permitted => permitted,
        };
        let decision = match &permitted {
            Ok(_) => "allowed",
            Err(Refusal::Private(_)) => "private_address",
            Err(Refusal::Unreachable(_)) => "unresolved",
            Err(Refusal::NotListed(_)) => "not_listed",
        };
        if is_logged {
            let Key { tenant, id: sandbox_id } = &self.sandbox;
            let shown = &host[..host.floor_char_boundary(255)];
            tracing::info!(tenant, sandbox_id, host = shown, port, decision, "network request");
        }
        metrics::counter!("berth_sandbox_network_requests_total", "decision" => decision)
            .increment(1);
        permitted
    }

    /// Notes a blocked request for the results of the executions that are running.
    fn report(&self, to: &Destination, refusal: &Refusal) {
        let private = match refusal {
            // Listing such an address would not make it reachable.
            Refusal::NotListed(_) => to.host.parse().is_ok_and(|ip| !self.egress.guard.permits(ip)),
            Refusal::Private(_) => true,
            Refusal::Unreachable(_) => return,
        };
        let host = to.written_host.clone();
        if host.parse::<HostPattern>().is_ok_and(|pattern| !pattern.is_wildcard()) {
            self.blocked.record(&BlockedRequest { host, port: to.port.into(), private });
        }
    }
}
