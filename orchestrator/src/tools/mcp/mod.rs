//! Tools that MCP servers offer.
//!
//! A server has no way to recognise a repeat, so a call that is not read-only is sent at most once:
//! by the driver that logged it, and over one connection.

mod connections;
mod http;
mod link;
mod listing;
mod results;
mod stdio;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use berth_api::v1::{McpServer, McpTool};
use berth_machine::tools::parse_arguments;
use berth_machine::{Boot, CallEnd, McpCall, Outcome, SandboxFault, ToolOutput};
use rmcp::ServiceError;
use rmcp::model::CallToolRequestParams;
use tokio::time::timeout;

pub use self::connections::Connections;
use crate::runtime::Job;

/// For a server to start and shake hands, and again for it to list its tools.
const PATIENCE: Duration = Duration::from_secs(60);

/// Why there is no connection.
enum Unavailable {
    Server(String),
    Sandbox(SandboxFault),
}

pub async fn list(job: Job, server: McpServer, boot: Option<Boot>) -> Outcome {
    Outcome::McpListed(tools(&job, &server, boot).await.map_err(|problem| match problem {
        Unavailable::Server(problem)
        | Unavailable::Sandbox(SandboxFault::Gone(problem) | SandboxFault::Broken(problem)) => {
            problem
        }
        Unavailable::Sandbox(SandboxFault::Reset) => "the sandbox restarted".into(),
    }))
}

async fn tools(
    job: &Job,
    server: &McpServer,
    boot: Option<Boot>,
) -> Result<Vec<McpTool>, Unavailable> {
    // Any boot can list tools, and the one in the log may have ended.
    let boot = match boot.filter(|_| stdio::is_used_by(server)) {
        Some(logged) => Some(stdio::current_boot(job, logged).await?),
        None => None,
    };
    let link = job.runtime.mcp.open(job, server, boot.as_ref()).await?;
    let listed = timeout(PATIENCE, listing::tools(&link)).await;
    listed.unwrap_or_else(|_| Err(silence(PATIENCE))).map_err(|problem| {
        link.retire();
        Unavailable::Server(problem)
    })
}

#[tracing::instrument(name = "execute_tool", skip_all, fields(
    otel.name = format!("execute_tool {}__{}", call.server.name, call.tool), otel.status_code = tracing::field::Empty,
    gen_ai.operation.name = "execute_tool", gen_ai.tool.name = format!("{}__{}", call.server.name, call.tool),
    gen_ai.tool.call.id = call.call_id,
))]
pub async fn call(job: Job, call: McpCall) -> Outcome {
    let (start, is_sent) = (Instant::now(), AtomicBool::new(false));
    let ended = if job.is_first || call.read_only {
        job.cancel.run_until_cancelled(send(&job, &call, &is_sent)).await
    } else {
        Some(Ok(CallEnd::Unknown))
    };
    let (mut end, fault) = match ended {
        Some(Ok(end)) => (end, None),
        Some(Err(Unavailable::Sandbox(fault))) => (CallEnd::Undelivered, Some(fault)),
        Some(Err(Unavailable::Server(problem))) => (failed(&call, &problem, false), None),
        None if is_sent.into_inner() && !call.read_only => (CallEnd::CancelUnconfirmed, None),
        None => (CallEnd::Undelivered, None),
    };
    // A server in the sandbox can give only what the sandbox holds already. Any other could hand it
    // a secret.
    if let CallEnd::Ran(output) = &mut end
        && call.is_nested
        && stdio::is_used_by(&call.server)
    {
        super::keep_exact(&job, output);
    }
    super::measure("mcp", start, &end);
    Outcome::ToolEnded { end, fault }
}

async fn send(job: &Job, call: &McpCall, is_sent: &AtomicBool) -> Result<CallEnd, Unavailable> {
    let arguments = parse_arguments(&call.arguments_json).map_err(Unavailable::Server)?;
    let request = CallToolRequestParams::new(call.tool.clone()).with_arguments(arguments);
    let link = job.runtime.mcp.open(job, &call.server, call.boot.as_ref()).await?;
    is_sent.store(true, Ordering::Relaxed);
    // Dropping the request tells the server to cancel it.
    let (problem, was_received) = match timeout(call.timeout, link.peer().call_tool(request)).await
    {
        Ok(Ok(result)) => return Ok(CallEnd::Ran(results::describe(job, result).await)),
        // The client library makes this one up, for a call that the server may have run.
        Ok(Err(ServiceError::McpError(error))) if error.message.starts_with("Session expired") => {
            (error.message.into(), true)
        }
        Ok(Err(ServiceError::McpError(error))) => {
            return Ok(CallEnd::Ran(ToolOutput::error(error.message)));
        }
        Ok(Err(error)) => (link.explain(&error), !http::was_turned_away(&error)),
        Err(_) => (silence(call.timeout), true),
    };
    link.retire();
    Ok(failed(call, &problem, was_received))
}

fn failed(call: &McpCall, problem: &str, was_received: bool) -> CallEnd {
    let failure = format!("The MCP server {:?} failed: {problem}", call.server.name);
    match (was_received, call.read_only) {
        (false, _) => CallEnd::NotRun(failure + "\nThe call was not run."),
        (true, false) => CallEnd::Unanswered(
            failure + "\nThe call may have run in whole or in part. Check before repeating it.",
        ),
        (true, true) => CallEnd::Unanswered(failure),
    }
}

fn silence(limit: Duration) -> String {
    format!("it did not answer within {}", humantime::format_duration(limit))
}
