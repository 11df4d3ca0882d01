//! Relays requests to a host that has secrets. Values replace their stand-ins on the way out, and
//! stand-ins replace the values on the way back.
//!
//! The proxy follows no redirect, and the client has only stand-ins, so a value reaches no host but
//! the one that the broker gave it for.

mod redact;
mod reply;
mod request;
mod websocket;

use std::io;
use std::sync::Arc;

use berth_api::sandbox::v1::{Decision, RequestOutcome};
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use tokio::time::timeout;

use self::redact::Redactor;
use super::dial::Server;
use super::gate::{Destination, Gate, Host};
use super::git;
use super::inquiry::{BROKER_TIMEOUT, Inquiry};
use super::message::{Body, Problem, Reply, passed_on};

/// What one client connection keeps between its requests.
#[derive(Default)]
pub struct Relay {
    kept: Option<Kept>,
    redactor: Option<Arc<Redactor>>,
}

struct Kept {
    host: String,
    port: u16,
    server: Server,
}

enum Failure {
    Problem(Problem),
    /// The host closed a connection that had been idle. Clients retry when theirs closes too.
    Dropped,
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

/// One request, and what is recorded of it.
struct Exchange<'a> {
    host: Host<'a>,
    decision: Decision,
    outcome: RequestOutcome,
}

impl Relay {
    pub async fn exchange(
        &mut self,
        gate: &Gate,
        to: &Destination,
        tls: bool,
        request: Request<Incoming>,
        decision: Decision,
        inquiry: Inquiry,
    ) -> io::Result<Reply> {
        let host = Host { gate, to, tls, is_granted: decision.allow };
        let mut exchange = Exchange { host, decision, outcome: Default::default() };
        let reply = match self.relay(&mut exchange, request).await {
            Ok(reply) => Ok(reply),
            Err(Failure::Problem(problem)) => {
                exchange.outcome.refusal.clone_from(&problem.text);
                Ok(problem.reply())
            }
            Err(Failure::Dropped) => {
                exchange.outcome.refusal = format!("{} closed the connection", to.host);
                Err(io::ErrorKind::ConnectionReset.into())
            }
        };
        let has_new_branches = !exchange.outcome.created_branches.is_empty();
        let recorded = inquiry.record(exchange.outcome);
        if has_new_branches {
            // The next push must find them among its own.
            drop(timeout(BROKER_TIMEOUT, recorded).await);
        }
        reply
    }

    async fn relay(
        &mut self,
        exchange: &mut Exchange<'_>,
        mut request: Request<Incoming>,
    ) -> Result<Reply, Failure> {
        let Host { gate, to, tls, .. } = exchange.host;
        if !exchange.decision.refusal.is_empty() {
            return Err(Problem::forbidden(&exchange.decision.refusal).into());
        }
        let is_push = git::is_push(&request);
        let is_websocket = request::prepare(&mut request, &to.host, to.port, tls)
            .map_err(|problem| Problem::new(problem.status(), problem))?;
        let client = is_websocket.then(|| hyper::upgrade::on(&mut request));
        let (mut server, is_reused) = self.connect(&exchange.host).await?;
        let added = request::add_secrets(request.headers_mut(), &exchange.decision.secrets);
        let redactor = self.redactor(added.echoes)?;
        let method = request.method().clone();
        let mut request = request.map(passed_on);

        let mut push = None;
        if is_push && (exchange.decision.allow || !added.names.is_empty()) {
            let rules = exchange.decision.push.take().unwrap_or_default();
            match git::review(request, &rules, &exchange.host).await? {
                git::Verdict::Pass(passed, commands) => (request, push) = (passed, Some(commands)),
                git::Verdict::Refuse { reply, reason, has_asked_host } => {
                    exchange.outcome.refusal = reason;
                    if has_asked_host {
                        exchange.outcome.secret_names = added.names;
                    }
                    return Ok(reply);
                }
            }
        }

        exchange.outcome.secret_names = added.names;
        let mut response = server.send(request).await.map_err(|error| {
            if is_reused { Failure::Dropped } else { exchange.host.unreachable(&error).into() }
        })?;
        exchange.outcome.status = response.status().as_u16().into();
        let mut logins = exchange.decision.secrets.iter().filter(|it| !it.login_user.is_empty());
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(login) = logins.find(|it| exchange.outcome.secret_names.contains(&it.name))
        {
            // On a 401 git would ask for a login, which is not what is missing.
            let problem =
                format!("Authentication failed: the host rejects the secret {}", login.name);
            return Ok(Problem::forbidden(problem).reply());
        }
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let unasked = || Problem::bad_gateway("the host switched protocols unasked");
            let (client, server) = (client.ok_or_else(unasked)?, hyper::upgrade::on(&mut response));
            let reply = reply::redact_upgrade(response, &redactor)?;
            gate.spawn(async move {
                let (client, server) = tokio::try_join!(client, server).ok()?;
                websocket::relay(TokioIo::new(client), TokioIo::new(server), redactor).await.ok()
            });
            return Ok(reply);
        }
        self.kept = Some(Kept { host: to.host.clone(), port: to.port, server });
        let mut response: Response<Body> = reply::decode(response.map(passed_on), &method)?;
        if let Some(commands) = push {
            (response, exchange.outcome.created_branches) = commands.settle(response).await?;
        }
        Ok(reply::redact(response, &method, redactor))
    }

    /// A connection to the host, and whether it has been used before.
    async fn connect(&mut self, host: &Host<'_>) -> Result<(Server, bool), Problem> {
        if let Some(mut kept) = self.kept.take()
            && (kept.host == host.to.host && kept.port == host.to.port)
            // A grant is for one request, and not for its connection.
            && host.is_allowed()
            && kept.server.is_open().await
        {
            return Ok((kept.server, true));
        }
        Ok((host.connect().await?, false))
    }

    fn redactor(&mut self, echoes: Vec<redact::Echo>) -> Result<Arc<Redactor>, Problem> {
        if let Some(redactor) = self.redactor.as_ref().filter(|it| it.is_for(&echoes)) {
            return Ok(redactor.clone());
        }
        let redactor = Redactor::new(echoes).map_err(Problem::bad_gateway)?;
        Ok(self.redactor.insert(Arc::new(redactor)).clone())
    }
}
