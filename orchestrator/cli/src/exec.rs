//! `berth exec`: runs a user's command in a session's sandbox and relays its output. The command is
//! sent at most once.

use std::io;

use anyhow::{Context, Result, bail};
use berth_api::{
    sandbox::v1::{ExecResponse, Limit},
    v1::{ExecRequest, exec_response::Update},
};
use berth_shared::duration;
use tokio::sync::{mpsc, oneshot};

use crate::{
    client::{Client, Connection},
    ctrl_c, exit, input, schema,
    view::{self, Relay},
};

const MAX_STDIN_MIB: u64 = 3;

#[derive(clap::Args)]
pub struct Exec {
    /// When to kill the command, not counting time that it waits for its output to be read
    #[arg(long, value_name = "TIME", default_value = "1h")]
    timeout: humantime::Duration,
    /// Read standard input to its end and give it to the command
    #[arg(long, short = 'i')]
    stdin: bool,
    /// The session
    session: String,
    /// One argument of shell text, or a program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
    #[command(flatten)]
    connection: Connection,
}

impl Exec {
    pub async fn run(self) -> Result<u8> {
        let command = match &self.command[..] {
            [text] => text.clone(),
            words => shlex::try_join(words.iter().map(String::as_str))?,
        };
        let stdin = self.stdin.then(|| input::bytes(io::stdin(), MAX_STDIN_MIB)).transpose();
        let stdin = stdin.context("cannot send standard input (`berth cp` takes any size)")?;
        let request = ExecRequest {
            cwd: String::new(),
            session_id: self.session,
            command,
            timeout: Some(duration::to_proto(*self.timeout)),
            stdin: stdin.unwrap_or_default().into(),
        };
        let client = self.connection.open()?;
        // The server kills the command when its caller disconnects.
        let result = ctrl_c::unless_pressed(relay(&client, request)).await??;
        Ok(exit_code(&result, self.timeout))
    }
}

/// Never retried, since the command may already have run.
async fn relay(client: &Client, request: ExecRequest) -> Result<ExecResponse> {
    let response = client.workspace().exec(request).await;
    let mut responses = response.map_err(|status| client.explain(status))?.into_inner();
    let (updates, unwritten) = mpsc::channel(1);
    let (finished, result) = oneshot::channel();
    // A write blocks for as long as the reader stalls, and Ctrl-C must not wait for it. This is a
    // plain thread, because at exit the runtime would wait for one of its own blocking tasks.
    std::thread::Builder::new().spawn(move || finished.send(write_all(unwritten)))?;
    let receive = async move {
        while let Some(next) = responses.message().await.transpose() {
            let next = next.map_err(|status| client.explain(status).into());
            if updates.send(next.map(|response| response.update)).await.is_err() {
                break;
            }
        }
        drop(updates);
        std::future::pending().await
    };
    tokio::select! {
        result = result => result?,
        never = receive => never,
    }
}

fn write_all(mut updates: mpsc::Receiver<Result<Option<Update>>>) -> Result<ExecResponse> {
    let mut stdout = Relay::to(io::stdout());
    let mut stderr = Relay::to(io::stderr());
    while let Some(update) = updates.blocking_recv() {
        match update? {
            Some(Update::Stdout(output)) => stdout.write(&output.data)?,
            Some(Update::Stderr(output)) => stderr.write(&output.data)?,
            Some(Update::Result(result)) => return Ok(result),
            None => {}
        }
    }
    bail!("the server did not say how the command ended")
}

fn exit_code(result: &ExecResponse, timeout: humantime::Duration) -> u8 {
    if result.exceeded() != Limit::Unspecified {
        let limit = schema::short_name("Limit", result.exceeded().as_str_name());
        view::note(format!("[the command ran into the sandbox's limit on {limit}]"));
    }
    if result.timed_out {
        view::note(format!("[killed after {timeout}; --timeout allows longer]"));
        return exit::EXEC_TIMED_OUT;
    }
    u8::try_from(result.exit_code).unwrap_or(exit::EXEC_FAILED)
}
