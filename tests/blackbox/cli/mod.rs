//! Tests the client commands of `berth`, by running the binary as a user would.

mod apply;
mod chat;
mod control;
mod forward;
mod long_work;
mod network;
mod outcomes;
mod results;
mod run;
mod schedules;
mod secrets;
mod sessions;
mod shell;
mod skills;
mod subagents;
mod usage;
mod webhooks;
mod workspace;

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use berth_tests::{
    Launch, Service, Signal, binary, eventually, isolated,
    model::{Model, Reply, Request},
    repository,
};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

/// A CLI user, with a working directory and a server to connect to.
struct User {
    server: Service,
    _sandbox: Option<Service>,
    home: TempDir,
}

#[derive(Debug)]
struct Finished {
    code: i32,
    stdout: String,
    stderr: String,
}

/// A command that has not been waited for. Dropping it kills it.
struct Running {
    child: Child,
    outputs: TempDir,
}

/// A model script that runs a task beginning with `$ ` in bash and answers with the result. It
/// echoes any other task.
fn obedient(request: &Request) -> Reply {
    let text = request.last_user_text();
    match (request.last_result(), text.strip_prefix("$ ")) {
        (Some(result), _) => Reply::text(format!("Result: {result}")),
        (None, Some(command)) => Reply::bash(command.lines().next().unwrap()),
        (None, None) => Reply::text(format!("You said: {text}")),
    }
}

impl User {
    async fn of(launch: Launch) -> Self {
        Self { server: launch.start().await, _sandbox: None, home: TempDir::new().unwrap() }
    }

    async fn without_sandbox(model: &Model) -> Self {
        Self::of(Launch::orchestrator_alone().model(model)).await
    }

    async fn with_sandbox(model: &Model) -> Self {
        Self::with(Launch::sandbox(), model).await
    }

    async fn with(sandbox: Launch, model: &Model) -> Self {
        let sandbox = sandbox.start().await;
        let user = Self::of(Launch::orchestrator(&sandbox).model(model).flag("lease", "2s")).await;
        Self { _sandbox: Some(sandbox), ..user }
    }

    fn sandbox(&mut self) -> &mut Service {
        self._sandbox.as_mut().unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Builds a `berth` command, splitting `line` into arguments as a shell would.
    fn command(&self, line: &str) -> Command {
        let mut command = isolated(binary("berth"));
        command.args(shlex::split(line).unwrap());
        command.env("BERTH_SERVER", self.server.url()).current_dir(&self.home);
        command
    }

    fn start(&self, line: &str) -> Running {
        Running::spawn(&mut self.command(line))
    }

    async fn berth(&self, line: &str) -> Finished {
        self.start(line).finish().await
    }

    /// The standard output of a command that must succeed.
    async fn ok(&self, line: &str) -> String {
        self.berth(line).await.exited(0).stdout
    }

    /// The `berth` command lines in a page of the docs, without the program's name.
    fn lines_of(page: &str) -> Vec<String> {
        let page = fs::read_to_string(repository().join(page)).unwrap().replace("\\\n", "");
        page.lines().filter_map(|line| line.strip_prefix("berth ")).map(String::from).collect()
    }

    async fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(line).await).unwrap()
    }
}

impl Running {
    fn spawn(command: &mut Command) -> Self {
        let outputs = TempDir::new().unwrap();
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| File::create(outputs.path().join(name)).unwrap());
        let child = command.stdin(Stdio::piped()).stdout(stdout).stderr(stderr).spawn().unwrap();
        Self { child, outputs }
    }

    fn output(&self, name: impl AsRef<Path>) -> String {
        String::from_utf8_lossy(&fs::read(self.outputs.path().join(name)).unwrap()).into()
    }

    fn types(&mut self, text: &str) {
        self.child.stdin.as_mut().unwrap().write_all(text.as_bytes()).unwrap();
    }

    fn ctrl_c(&self) {
        nix::sys::signal::kill(Pid::from_raw(self.child.id().cast_signed()), Signal::SIGINT)
            .unwrap();
    }

    async fn shows(&mut self, text: &str) {
        eventually(&format!("berth to show {text:?}"), async || {
            let (ended, stderr) = (self.child.try_wait().unwrap(), self.output("stderr"));
            assert!(ended.is_none() || stderr.contains(text), "no {text:?} in:\n{stderr}");
            stderr.contains(text).then_some(())
        })
        .await;
    }

    async fn finish(mut self) -> Finished {
        self.child.stdin.take();
        let status = eventually("berth to exit", async || self.child.try_wait().unwrap()).await;
        let code = status.code().unwrap_or(-1);
        Finished { code, stdout: self.output("stdout"), stderr: self.output("stderr") }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
        if std::thread::panicking() {
            eprintln!("---- berth's standard error ----\n{}", self.output("stderr"));
        }
    }
}

impl Finished {
    #[track_caller]
    fn exited(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{self:#?}");
        self
    }

    #[track_caller]
    fn said(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in {self:#?}");
        self
    }
}
