//! Lists and calls the tools of MCP servers.
//!
//! A server cannot recognise a repeated call, so a call that is not read-only is sent at most once:
//! only by the driver that logged it, and over one connection.

mod connections;
mod error;
mod http;
mod link;
mod listing;
mod results;
mod stdio;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use berth_api::v1::mcp_server::Transport;
use berth_api::v1::{McpServer, McpTool};
use berth_machine::driver::Attempt;
use berth_machine::features::mcp::{McpCall, Work, WorkResult};
use berth_machine::tools::parse_arguments;
use berth_machine::{Boot, CallEnd, EffectResult, SandboxFault, ToolOutput};
use rmcp::ServiceError;
use rmcp::model::CallToolRequestParams;
use tokio::time::timeout;

use self::connections::{Connections, Endpoint};
use self::error::{Disconnect, ServerError, Unavailable};
use self::link::Link;
use super::sandbox::SandboxClient;
use super::{AddressPolicy, Images, Job, tool_calls};
use crate::secrets::SecretLoader;

/// The time allowed for a server to start and initialize, and again for it to list its tools.
const SETUP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Mcp {
    connections: Connections,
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
            http: http::Dialer::default(),
            addresses: addresses.clone(),
            sandboxes: sandboxes.clone(),
            secrets: secrets.clone(),
            images: images.clone(),
        }
    }

    pub async fn perform(&self, job: &Job, work: Work) -> EffectResult {
        match work {
            Work::List { server, boot } => self.list_tools(job, server, boot).await.into(),
            Work::Call(call) => self.call(job, call).await,
        }
    }

    async fn list_tools(&self, job: &Job, server: McpServer, boot: Option<Boot>) -> WorkResult {
        let error = match self.try_list_tools(job, &server, boot).await {
            Ok(tools) => return WorkResult::Listed(tools),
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
    ) -> Result<Vec<McpTool>, Unavailable> {
        let boot = match boot {
            // Any boot can list tools, and the one in the log may have ended.
            Some(logged) if stdio::is_used_by(server) => {
                Some(stdio::current_boot(&self.sandboxes, &self.secrets, job, logged).await?)
            }
            _ => None,
        };
        let link = self.connect(job, server, boot.as_ref()).await?;
        let listed = timeout(SETUP_TIMEOUT, listing::tools(&link)).await;
        listed.unwrap_or(Err(ServerError::Timeout(SETUP_TIMEOUT))).map_err(|error| {
            link.retire();
            error.into()
        })
    }

    #[tracing::instrument(name = "execute_tool", skip_all, fields(
        otel.name = format!("execute_tool {}__{}", call.server.name, call.tool),
        otel.status_code = tracing::field::Empty,
        gen_ai.operation.name = "execute_tool",
        gen_ai.tool.name = format!("{}__{}", call.server.name, call.tool),
        gen_ai.tool.call.id = call.call_id,
    ))]
    async fn call(&self, job: &Job, call: McpCall) -> EffectResult {
        let start = Instant::now();
        let is_sent = AtomicBool::new(false);
        let attempt = Attempt { is_first: job.is_first, is_read_only: call.read_only, sent: 0 };
        let ended = if attempt.is_harmless() {
            job.cancel.run_until_cancelled(self.send(job, &call, &is_sent)).await
        } else {
            Some(Ok(CallEnd::Unknown))
        };
        let (mut end, fault) = match ended {
            Some(Ok(end)) => (end, None),
            Some(Err(Unavailable::Sandbox(fault))) => (CallEnd::Undelivered, Some(fault)),
            Some(Err(Unavailable::Server(error))) => (failed(&call, &error, false), None),
            None => (Attempt { sent: is_sent.into_inner().into(), ..attempt }.cancelled(), None),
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

    async fn send(
        &self,
        job: &Job,
        call: &McpCall,
        is_sent: &AtomicBool,
    ) -> Result<CallEnd, Unavailable> {
        let arguments =
            parse_arguments(&call.arguments_json).map_err(ServerError::InvalidArguments)?;
        let request = CallToolRequestParams::new(call.tool.clone()).with_arguments(arguments);
        let link = self.connect(job, &call.server, call.boot.as_ref()).await?;
        is_sent.store(true, Ordering::Relaxed);
        // Dropping the request tells the server to cancel it.
        let (error, was_received) =
            match timeout(call.timeout, link.peer().call_tool(request)).await {
                Ok(Ok(result)) => {
                    return Ok(CallEnd::Ran(
                        results::describe(&self.images, &job.session, result).await,
                    ));
                }
                // This error comes from the client library, and the server may have run the call.
                Ok(Err(ServiceError::McpError(error)))
                    if error.message.starts_with("Session expired") =>
                {
                    (ServerError::Connection(error.message.into()), true)
                }
                Ok(Err(ServiceError::McpError(error))) => {
                    return Ok(CallEnd::Ran(ToolOutput::error(error.message)));
                }
                Ok(Err(error)) => (link.explain(&error), !http::was_never_delivered(&error)),
                Err(_) => (ServerError::Timeout(call.timeout), true),
            };
        link.retire();
        Ok(failed(call, &error, was_received))
    }

    /// Returns the session's connection to `server`, and opens one if needed.
    async fn connect(
        &self,
        job: &Job,
        server: &McpServer,
        boot: Option<&Boot>,
    ) -> Result<Arc<Link>, Unavailable> {
        let key = (job.session.id.clone(), server.name.clone());
        match (&server.transport, boot) {
            (Some(Transport::Url(url)), _) => {
                let token = match server.token_secret.as_str() {
                    "" => None,
                    name => Some(job.secrets.value(name).map_err(ServerError::from)?.to_owned()),
                };
                let guard = self.addresses.active_guard().await;
                let endpoint = Endpoint::Http {
                    url: url.clone(),
                    token: token.clone(),
                    is_guarded: guard.is_some(),
                };
                let connect = async { Ok(self.http.connect(url, token, guard).await?) };
                self.connections.get_or_open(key, endpoint, connect).await
            }
            (Some(Transport::Command(command)), Some(boot)) => {
                let sandbox_id = boot.sandbox.sandbox_id.clone();
                let endpoint = Endpoint::Stdio { command: command.clone(), sandbox_id };
                let connect = stdio::connect(&self.sandboxes, job, &server.name, command, boot);
                self.connections.get_or_open(key, endpoint, connect).await
            }
            _ => Err(ServerError::NoTransport.into()),
        }
    }
}

fn failed(call: &McpCall, error: &ServerError, was_received: bool) -> CallEnd {
    let failure = format!("The MCP server {:?} failed: {error}", call.server.name);
    match (was_received, call.read_only) {
        (false, _) => CallEnd::NotRun(failure + "\nThe call was not run."),
        (true, false) => CallEnd::Unanswered(
            failure + "\nThe call may have run in whole or in part. Check before repeating it.",
        ),
        (true, true) => CallEnd::Unanswered(failure),
    }
}
