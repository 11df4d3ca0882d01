//! Lists and calls the tools of MCP servers, and reads their resources.
//!
//! A server cannot recognise a repeated call, so a call that is not read-only is sent at most once:
//! only by the driver that logged it, and over one connection. The MCP client repeats a request
//! by itself in one case: after a 404 for its session, by which the server says that it ran nothing.

mod call;
mod client;
mod connections;
mod error;
mod flight;
mod handshake;
mod http;
mod link;
mod listing;
mod oauth;
mod prompt;
mod questions;
mod resources;
mod results;
mod round;
mod stdio;
mod tool_pages;
mod validation;

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_api::v1::mcp_server::Transport;
use berth_api::v1::{McpListingFinished, McpServer};
use berth_machine::features::mcp::{McpCall, Work, WorkResult};
use berth_machine::{Boot, CallEnd, EffectResult, SandboxFault};
use tokio::time::timeout;

use self::connections::{Connections, Endpoint};
use self::error::{Disconnect, ServerError, Unavailable};
use self::flight::HeldFlights;
use self::handshake::Handshake;
use self::link::Link;
pub use self::oauth::OpenGrant;
use super::sandbox::SandboxClient;
use super::{AddressPolicy, Images, Job, tool_calls};
use crate::secrets::SecretLoader;

/// The time allowed for a server to start and initialize, and again for it to list its tools.
const SETUP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Mcp {
    connections: Connections,
    held: HeldFlights,
    http: http::Dialer,
    addresses: AddressPolicy,
    sandboxes: SandboxClient,
    secrets: SecretLoader,
    images: Images,
}

impl Mcp {
    pub fn new(
        sandboxes: &SandboxClient,
        secrets: &SecretLoader,
        addresses: &AddressPolicy,
        images: &Images,
    ) -> Self {
        Self {
            connections: Connections::default(),
            held: HeldFlights::default(),
            http: http::Dialer::new(secrets, addresses),
            addresses: addresses.clone(),
            sandboxes: sandboxes.clone(),
            secrets: secrets.clone(),
            images: images.clone(),
        }
    }

    pub async fn perform(&self, job: &Job, work: Work) -> EffectResult {
        match work {
            Work::List { server, boot } => self.list_tools(job, server, boot).await.into(),
            Work::Call(call) => self.call(job, *call).await,
        }
    }

    pub async fn finish(&self) {
        self.http.finish().await;
    }

    async fn list_tools(&self, job: &Job, server: McpServer, boot: Option<Boot>) -> WorkResult {
        let error = match self.try_list_tools(job, &server, boot).await {
            Ok(listing) => return WorkResult::Listed(listing),
            Err(Unavailable::Server(error)) => error.to_string(),
            Err(Unavailable::Sandbox(SandboxFault::Gone(why) | SandboxFault::Broken(why))) => why,
            Err(Unavailable::Sandbox(SandboxFault::Reset)) => "the sandbox restarted".into(),
        };
        WorkResult::NotListed { error }
    }

    async fn try_list_tools(
        &self,
        job: &Job,
        server: &McpServer,
        boot: Option<Boot>,
    ) -> Result<McpListingFinished, Unavailable> {
        let boot = match boot {
            // Any boot can list tools, and the one in the log may have ended.
            Some(logged) if stdio::is_used_by(server) => {
                Some(stdio::current_boot(&self.sandboxes, &self.secrets, job, logged).await?)
            }
            _ => None,
        };
        let link = self.connect(job, server, "", boot.as_ref()).await?;
        Ok(list(&link).await?)
    }

    #[tracing::instrument(name = "execute_tool", skip_all, fields(
        otel.name = format!("execute_tool {}", call.name),
        otel.status_code = tracing::field::Empty,
        gen_ai.operation.name = "execute_tool",
        gen_ai.tool.name = call.name,
        gen_ai.tool.call.id = call.call_id,
    ))]
    async fn call(&self, job: &Job, call: McpCall) -> EffectResult {
        let start = Instant::now();
        let (mut end, fault) = match call::run(self, job, &call).await {
            Ok(end) => (end, None),
            Err(fault) => (CallEnd::Undelivered, Some(fault)),
        };
        // A cell gets the unmasked result only from a server in the sandbox, which knows no secret
        // that the sandbox lacks. A remote server could pass a new one in.
        if let CallEnd::Ran(output) = &mut end
            && call.is_nested
            && stdio::is_used_by(&call.server)
        {
            tool_calls::seal_for_cell(&job.secrets, output);
        }
        tool_calls::record_metrics("mcp", start, &end);
        EffectResult::ToolEnded { end, fault }
    }

    /// Returns the session's connection to `server`, and opens one if needed.
    async fn connect(
        &self,
        job: &Job,
        server: &McpServer,
        listed_version: &str,
        boot: Option<&Boot>,
    ) -> Result<Arc<Link>, Unavailable> {
        let key = (job.session.id.clone(), server.name.clone());
        let handshake = Handshake::first(server, listed_version);
        match (&server.transport, boot) {
            (Some(Transport::Url(url)), _) => {
                let token = self.http.credentials(job, url, &server.token_secret).await?;
                let guard = self.addresses.active_guard().await;
                let endpoint = Endpoint::Http {
                    url: url.clone(),
                    token: token.clone(),
                    is_guarded: guard.is_some(),
                };
                let token = &token;
                let connect = |handshake| async move {
                    Ok(self.http.connect(url, token.clone(), guard, &handshake).await?)
                };
                self.connections.get_or_open(key, endpoint, handshake, connect).await
            }
            (Some(Transport::Command(command)), Some(boot)) => {
                let sandbox_id = boot.sandbox.sandbox_id.clone();
                let endpoint = Endpoint::Stdio { command: command.clone(), sandbox_id };
                let (sandboxes, name) = (&self.sandboxes, &server.name);
                let connect = |handshake| async move {
                    stdio::connect(sandboxes, job, name, command, boot, &handshake).await
                };
                self.connections.get_or_open(key, endpoint, handshake, connect).await
            }
            _ => Err(ServerError::NoTransport.into()),
        }
    }
}

async fn list(link: &Link) -> Result<McpListingFinished, ServerError> {
    let listed = timeout(SETUP_TIMEOUT, listing::of(link)).await;
    listed.unwrap_or(Err(ServerError::Timeout(SETUP_TIMEOUT))).inspect_err(|_| link.retire())
}
