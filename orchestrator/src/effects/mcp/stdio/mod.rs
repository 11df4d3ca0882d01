//! The stdio transport, to a background process in the session's sandbox. Each session has at most
//! one process for each server.

mod output;

use std::io;
use std::time::Duration;

use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::{
    CancelExecutionRequest, ExecutionName, ListProcessesRequest, StartProcessRequest,
    StreamExecutionRequest, StreamExecutionResponse, WriteProcessInputRequest,
};
use berth_api::v1::{McpServer, mcp_server};
use berth_machine::{Boot, SandboxFault};
use rmcp::RoleClient;
use rmcp::model::{ClientJsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, Streaming};

pub use self::output::{MAX_BYTES_WITHOUT_RESPONSE, MAX_LINE_BYTES};
use super::handshake::Handshake;
use super::link::{Cause, Link};
use super::{Disconnect, ServerError, Unavailable};
use crate::effects::Job;
use crate::effects::sandbox::{SandboxClient, wake_request};
use crate::fleet::{self, CallError, Client, reason};
use crate::ids::{self, Tenant};
use crate::secrets::SecretLoader;

/// No command runs in this shell, so a server does not inherit the agent's `cd` or `export`.
const SHELL: &str = "mcp";
/// After a write fails, how long to wait for the process's exit, which explains the failure better.
const EXIT_WAIT: Duration = Duration::from_secs(5);
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
struct Process {
    client: Client,
    tenant: Tenant,
    boot: Boot,
    execution_id: String,
}

/// Dropping it kills the process.
struct Pipes {
    process: Process,
    messages: mpsc::Receiver<ServerJsonRpcMessage>,
    ended: CancellationToken,
}

pub fn is_used_by(server: &McpServer) -> bool {
    matches!(server.transport, Some(mcp_server::Transport::Command(_)))
}

/// Wakes the sandbox if it is parked, and returns the boot that is running now.
pub async fn current_boot(
    sandboxes: &SandboxClient,
    secrets: &SecretLoader,
    job: &Job,
    logged: Boot,
) -> Result<Boot, Unavailable> {
    let request = wake_request(secrets, job, &logged.sandbox.sandbox_id).await;
    let request = request.map_err(Unavailable::Sandbox)?;
    let woken =
        sandboxes.call(job, &logged.sandbox.node, request, |mut client, request| async move {
            client.wake_sandbox(request).await
        });
    let woken = woken.await.map_err(|error| unavailable(sandboxes, &logged, error))?;
    Ok(Boot { id: woken.sandbox.unwrap_or_default().boot_id, ..logged })
}

pub async fn connect(
    sandboxes: &SandboxClient,
    job: &Job,
    name: &str,
    command: &str,
    boot: &Boot,
    handshake: &Handshake,
) -> Result<Link, Unavailable> {
    let started = sandboxes
        .fleet()
        .call(&boot.sandbox.node, |client| start(job, client, name, command, boot));
    let (process, updates) = started.await.map_err(|error| unavailable(sandboxes, boot, error))?;
    let (sender, messages) = mpsc::channel(1);
    let (cause, ended) = (Cause::default(), CancellationToken::new());
    tokio::spawn(process.clone().follow(updates, sender, cause.clone(), ended.clone()));
    Ok(Link::open(Pipes { process, messages, ended }, cause, handshake).await?)
}

/// Safe to repeat: it first kills any process left by an earlier attempt or another replica.
async fn start(
    job: &Job,
    mut client: Client,
    name: &str,
    command: &str,
    boot: &Boot,
) -> Result<(Process, Streaming<StreamExecutionResponse>), Status> {
    // Sub-agents that share a sandbox each run their own process.
    let owner = blake3::hash(format!("{}/{name}", job.session.id).as_bytes()).to_hex();
    let (prefix, sandbox_id) = (format!("mcp_{}_", &owner[..16]), &boot.sandbox.sandbox_id);
    let mut list = ListProcessesRequest { sandbox_id: sandbox_id.clone(), ..Default::default() };
    loop {
        let page = client.list_processes(job.request(list.clone())).await?.into_inner();
        for old in page.processes {
            if old.exit_code.is_none() && old.execution_id.starts_with(&prefix) {
                let kill =
                    CancelExecutionRequest { lease: job.lease(), ..kill(boot, old.execution_id) };
                client.cancel_execution(job.request(kill)).await?;
            }
        }
        list.page_token = page.next_page_token;
        if list.page_token.is_empty() {
            break;
        }
    }
    let execution_id = prefix + &ids::generate();
    let start = StartProcessRequest {
        sandbox_id: sandbox_id.clone(),
        command: command.into(),
        timeout: None,
        execution_id: execution_id.clone(),
        boot_id: boot.id.clone(),
        lease: job.lease(),
        shell: SHELL.into(),
        open_stdin: true,
        tty: false,
        cwd: String::new(),
    };
    client.start_process(job.request(start)).await?;
    let name = ExecutionName {
        sandbox_id: sandbox_id.clone(),
        execution_id: execution_id.clone(),
        boot_id: boot.id.clone(),
    };
    let attach =
        StreamExecutionRequest { execution: Some(Execution::Attach(name)), ..Default::default() };
    let updates = client.stream_execution(job.request(attach)).await?.into_inner();
    let (tenant, boot) = (job.session.tenant.clone(), boot.clone());
    Ok((Process { client, tenant, boot, execution_id }, updates))
}

/// The request carries the boot id, so it does not wake a parked sandbox.
fn kill(boot: &Boot, execution_id: String) -> CancelExecutionRequest {
    let (sandbox_id, boot_id) = (boot.sandbox.sandbox_id.clone(), boot.id.clone());
    CancelExecutionRequest { sandbox_id, execution_id, boot_id, lease: None }
}

fn unavailable(sandboxes: &SandboxClient, boot: &Boot, error: CallError) -> Unavailable {
    match &error {
        _ if error.has_reason(reason::BOOT_MISMATCH) => Unavailable::Sandbox(SandboxFault::Reset),
        CallError::Refused(status)
            if matches!(status.code(), Code::InvalidArgument | Code::ResourceExhausted) =>
        {
            ServerError::NotStarted(error).into()
        }
        _ => Unavailable::Sandbox(sandboxes.fault(&boot.sandbox, &error)),
    }
}

impl Process {
    async fn follow(
        mut self,
        updates: Streaming<StreamExecutionResponse>,
        sender: mpsc::Sender<ServerJsonRpcMessage>,
        cause: Cause,
        ended: CancellationToken,
    ) {
        let end = tokio::select! {
            end = output::forward(updates, &sender) => Some(end),
            () = sender.closed() => None,
        };
        let is_gone = end.as_ref().is_some_and(Disconnect::is_process_gone);
        if let Some(end) = end {
            cause.get_or_init(|| end);
        }
        drop(sender);
        ended.cancel();
        // A process that is only unreachable is killed when its replacement starts.
        if !is_gone {
            let kill = fleet::request(&self.tenant, kill(&self.boot, self.execution_id));
            drop(timeout(KILL_TIMEOUT, self.client.cancel_execution(kill)).await);
        }
    }
}

impl Transport<RoleClient> for Pipes {
    type Error = io::Error;

    /// Never retried: the server may have read a write that appeared to fail.
    fn send(
        &mut self,
        message: ClientJsonRpcMessage,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let Process { mut client, tenant, boot, execution_id } = self.process.clone();
        let ended = self.ended.clone();
        async move {
            let write = WriteProcessInputRequest {
                sandbox_id: boot.sandbox.sandbox_id,
                execution_id,
                data: (serde_json::to_string(&message)? + "\n").into(),
                ..Default::default()
            };
            let write = client.write_process_input(fleet::request(&tenant, write));
            match ended.run_until_cancelled(write).await {
                Some(Ok(_)) => Ok(()),
                Some(Err(status)) => {
                    drop(timeout(EXIT_WAIT, ended.cancelled()).await);
                    Err(io::Error::other(status.message().to_owned()))
                }
                None => Err(io::ErrorKind::BrokenPipe.into()),
            }
        }
    }

    fn receive(&mut self) -> impl Future<Output = Option<ServerJsonRpcMessage>> + Send {
        self.messages.recv()
    }

    async fn close(&mut self) -> io::Result<()> {
        self.messages.close();
        Ok(())
    }
}
