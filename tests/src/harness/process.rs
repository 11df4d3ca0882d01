//! A child process that ends with its test, and shows its log if the test fails.

use std::{
    fs::File,
    process::{Child, Command, ExitStatus},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tempfile::NamedTempFile;

use super::eventually;

const LINES_SHOWN: usize = 150;

pub struct Process {
    name: String,
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().expect("a temporary file");
        let name = command.get_program().to_string_lossy().into_owned();
        Self { name, child: spawn(command, &log), log }
    }

    /// Kills the process if it still runs, and runs `command` in its place, with the same log.
    pub fn replace(&mut self, command: &mut Command) {
        self.kill();
        self.child = spawn(command, &self.log);
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// All that it has written, standard output and error together, across restarts.
    pub fn logs(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).expect("the log is readable")).into()
    }

    pub async fn wait_for_log(&self, text: &str) {
        let what = format!("{} to log {text:?}", self.name);
        eventually(&what, async || self.logs().contains(text).then_some(())).await;
    }

    /// Polls `ready` until it returns true, and fails at once if the process exits first.
    pub async fn wait_until(&mut self, mut ready: impl AsyncFnMut() -> bool) {
        eventually(&format!("{} to be ready", self.name), async || {
            if let Some(status) = self.exit_status() {
                panic!("{} stopped while starting: {status}", self.name);
            }
            ready().await.then_some(())
        })
        .await;
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("the child is ours")
    }

    pub async fn wait(&mut self) -> ExitStatus {
        eventually(&format!("{} to exit", self.name), async || self.exit_status()).await
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_raw(self.pid().cast_signed());
        kill(pid, signal).unwrap_or_else(|error| panic!("{} is not running: {error}", self.name));
    }

    /// `kill -9`. Returns once the process is gone.
    pub fn kill(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).expect("the child is ours");
    }

    /// Sends SIGTERM and waits for the exit.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.wait().await
    }

    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::SIGCONT);
    }
}

fn spawn(command: &mut Command, log: &NamedTempFile) -> Child {
    let append = || File::options().append(true).open(log).expect("the log is writable");
    let child = command.stdout(append()).stderr(append()).spawn();
    child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"))
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let logs = self.logs();
            let lines: Vec<_> = logs.lines().collect();
            let tail = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n");
            eprintln!("---- log of {} (pid {}) ----\n{tail}", self.name, self.pid());
        }
    }
}
