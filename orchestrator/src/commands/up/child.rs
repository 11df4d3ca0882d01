//! One service, as a child process that runs with `--supervised`.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::process::{ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{self, ChildStdin, Command};
use tokio::time::timeout;

use super::data::Log;

/// A service that dies more often than this is not started again.
const MAX_RESTARTS: usize = 5;
const RESTART_WINDOW: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Child {
    name: &'static str,
    command: Command,
    log: Log,
    running: Running,
    restarts: VecDeque<Instant>,
}

struct Running {
    process: process::Child,
    /// The service stops when this is closed.
    stdin: Option<ChildStdin>,
    url: String,
    address: SocketAddr,
}

impl Child {
    /// Returns once the service is listening.
    pub async fn start(
        name: &'static str,
        mut command: Command,
        listen: SocketAddr,
        log: Log,
    ) -> Result<Self> {
        command.args(["serve", "--supervised"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        // Keep Ctrl-C from reaching it directly, so that the services stop in order.
        command.stderr(log.writer()?).process_group(0);
        let running = spawn(name, &mut command, listen, &log).await?;
        Ok(Self { name, command, log, running, restarts: VecDeque::new() })
    }

    pub fn name(&self) -> &str {
        self.name
    }

    pub fn url(&self) -> &str {
        &self.running.url
    }

    pub async fn exited(&mut self) -> io::Result<ExitStatus> {
        self.running.process.wait().await
    }

    /// Starts a service that has exited again, at the same address.
    pub async fn restart(&mut self) -> Result<()> {
        self.restarts.retain(|time| time.elapsed() < RESTART_WINDOW);
        ensure!(
            self.restarts.len() < MAX_RESTARTS,
            "{} keeps stopping; see {}",
            self.name,
            self.log.path().display()
        );
        self.restarts.push_back(Instant::now());
        self.running = spawn(self.name, &mut self.command, self.running.address, &self.log).await?;
        Ok(())
    }

    pub async fn stop(self) {
        let Running { mut process, stdin, .. } = self.running;
        drop(stdin);
        if timeout(STOP_TIMEOUT, process.wait()).await.is_err() {
            let _ = process.kill().await;
        }
    }
}

async fn spawn(
    name: &str,
    command: &mut Command,
    listen: SocketAddr,
    log: &Log,
) -> Result<Running> {
    let log_start = log.size()?;
    let spawned = command.env("BERTH_LISTEN", listen.to_string()).spawn();
    let mut process = spawned.with_context(|| format!("cannot run {name}"))?;
    // Take it now, since waiting for a process closes the input that it still has.
    let stdin = process.stdin.take();
    let stdout = process.stdout.take().context("its output is not a pipe")?;
    let Some(url) = BufReader::new(stdout).lines().next_line().await? else {
        let status = process.wait().await?;
        bail!("{name} did not start ({status}):\n{}", log.tail(log_start)?.trim_end());
    };
    let address = url.split_once("://").and_then(|(_, address)| address.parse().ok());
    let address = address.with_context(|| format!("{name} printed {url:?}, not its address"))?;
    Ok(Running { process, stdin, url, address })
}
