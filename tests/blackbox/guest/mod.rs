//! Tests what a sandbox's guest does: commands, Python, background processes and files.

mod bash_equivalence;
mod cases;
mod commands;
mod connection;
mod executions;
mod files;
mod limits;
mod manual;
mod one_shot;
mod processes;
mod python;
mod root;
mod start_up;
mod tools;
mod transfer;
mod unattended;

use std::time::Duration;

use berth_api::sandbox::v1::sandbox_service_client::SandboxServiceClient;
use berth_api::sandbox::v1::stream_execution_request::Execution;
use berth_api::sandbox::v1::stream_execution_response::Update;
use berth_api::sandbox::v1::*;
use berth_shared::client::Channel;
use berth_shared::{duration, status};
use berth_tests::{Launch, Service, eventually};
use tonic::{Code, Response, Status, Streaming};

const ID: &str = "box";

/// A request to the sandbox [`ID`], with defaults for the fields that are not given.
macro_rules! request {
    ($kind:ident { $($field:ident: $value:expr),* $(,)? }) => {{
        #[allow(clippy::needless_update, clippy::useless_conversion)]
        let request = $kind {
            sandbox_id: $crate::guest::ID.into(),
            $($field: $value.into(),)*
            ..Default::default()
        };
        request
    }};
}
use request;

/// A service with one sandbox.
struct Fixture {
    service: Service,
    client: SandboxServiceClient<Channel>,
}

impl Fixture {
    async fn start() -> Self {
        Self::with(Launch::sandbox(), request!(CreateSandboxRequest {})).await
    }

    async fn with(launch: Launch, create: CreateSandboxRequest) -> Self {
        let service = launch.start().await;
        let mut client = service.sandboxes();
        client.create_sandbox(create).await.unwrap();
        Self { service, client }
    }

    fn api(&self) -> SandboxServiceClient<Channel> {
        self.client.clone()
    }

    async fn kill_and_restart_service(&mut self) {
        self.service.restart().await;
        self.client = self.service.sandboxes();
    }

    /// The result, without the id that was generated for it.
    async fn exec(&self, request: ExecRequest) -> ExecResponse {
        let result = self.api().exec(request).await.unwrap().into_inner();
        ExecResponse { execution_id: String::new(), ..result }
    }

    async fn run(&self, command: &str) -> ExecResponse {
        self.exec(request!(ExecRequest { command: command })).await
    }

    /// Runs a command that must succeed with no error output and no shell restart, and returns its
    /// output.
    async fn sh(&self, command: &str) -> String {
        let result = self.run(command).await;
        assert_eq!(
            result,
            ExecResponse { stdout: result.stdout.clone(), ..Default::default() },
            "{command}"
        );
        result.stdout
    }

    async fn py(&self, code: &str) -> RunPythonResponse {
        self.api().run_python(request!(RunPythonRequest { code: code })).await.unwrap().into_inner()
    }

    /// Waits, in a shell of its own, until `condition` succeeds.
    async fn until(&self, condition: &str) {
        let probe = request!(ExecRequest { command: condition, shell: "probe" });
        eventually(condition, async || {
            (self.exec(probe.clone()).await.exit_code == 0).then_some(())
        })
        .await;
    }

    async fn stream(&self, execution: Execution, stdout_offset: i64) -> Updates {
        let request = StreamExecutionRequest {
            execution: Some(execution),
            stdout_offset,
            ..Default::default()
        };
        Updates(self.api().stream_execution(request).await.unwrap().into_inner())
    }

    async fn attach(&self, id: &str, stdout_offset: i64) -> Updates {
        self.stream(Execution::Attach(request!(ExecutionName { execution_id: id })), stdout_offset)
            .await
    }

    async fn cancel(&self, id: &str) {
        let cancel = request!(CancelExecutionRequest { execution_id: id });
        self.api().cancel_execution(cancel).await.unwrap();
    }

    /// Cancels a command once it has printed something, so that the test does not depend on timing.
    async fn cancel_when_it_prints(&self, command: &str) -> ExecResponse {
        let id = fastrand::u64(..).to_string();
        let exec = request!(ExecRequest { command: command, execution_id: &id });
        let mut updates = self.stream(Execution::Exec(exec), 0).await;
        updates.next().await;
        self.cancel(&id).await;
        ExecResponse { execution_id: String::new(), ..updates.rest().await.1 }
    }
}

struct Updates(Streaming<StreamExecutionResponse>);

impl Updates {
    async fn next(&mut self) -> Update {
        self.0.message().await.unwrap().unwrap().update.unwrap()
    }

    async fn next_stdout(&mut self) -> Output {
        match self.next().await {
            Update::Stdout(output) => output,
            other => panic!("expected output, not {other:?}"),
        }
    }

    /// The rest of a command's standard output, and its result.
    async fn rest(mut self) -> (Vec<u8>, ExecResponse) {
        let mut stdout = Vec::new();
        loop {
            match self.next().await {
                Update::Stdout(output) => stdout.extend(output.data),
                Update::Stderr(_) => {}
                Update::Exec(result) => return (stdout, result),
                other => panic!("expected a command's result, not {other:?}"),
            }
        }
    }
}

fn seconds(seconds: f64) -> Option<prost_types::Duration> {
    Some(duration::to_proto(Duration::from_secs_f64(seconds)))
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(
    result: Result<Response<T>, Status>,
    code: Code,
    words: &str,
) {
    let error = result.unwrap_err();
    assert!(error.code() == code && error.message().contains(words), "{error:?}");
}

#[track_caller]
fn assert_reason(error: &Status, reason: &str) {
    assert_eq!(status::reason(error).as_deref(), Some(reason), "{error:?}");
}

/// A command that appends `w` to `/tmp/drafts` for each write to a file in `folder`, and `c` when
/// one is closed. A file has no name while it is uploaded, so there is no other way to observe it.
pub fn watch_drafts(folder: &str) -> String {
    format!(
        r#"python3 - > /dev/null 2>&1 <<END &
import ctypes, os, struct
libc = ctypes.CDLL(None)
watch = libc.inotify_init()
libc.inotify_add_watch(watch, b"{folder}", 2 | 8)
events, log = os.fdopen(watch, "rb"), open("/tmp/drafts", "ab", 0)
while True:
    _, kind, _, length = struct.unpack("iIII", events.read(16))
    events.read(length)
    log.write(b"c" if kind == 8 else b"w")
END
until [ -e /tmp/drafts ]; do sleep 0.01; done"#
    )
}
