//! Tests the Python package and the examples against servers that require TLS and an API key.

use std::{fs, path::Path, process::Command};

use berth_tests::{
    Certificates, Launch, Process, Service, docker, isolated,
    model::{Barrier, Model, Reply, Request},
    repository, run, tool,
};
use serde_json::json;
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixListener,
};

const TOKEN: &str = "a-token-for-the-sandbox-service";
/// Where Debian's packages put Go libraries.
const DEBIAN_GOPATH: &str = "/usr/share/gocode";

struct Deployment {
    orchestrator: Service,
    sandbox: Service,
    certificates: Certificates,
    key: String,
}

impl Deployment {
    async fn start(model: &Model) -> Self {
        let certificates = Certificates::new();
        let sandbox = Launch::sandbox()
            .tls(&certificates)
            .flag("token", TOKEN)
            .flag("allow-private-range", "127.0.0.1/32")
            .start()
            .await;
        let orchestrator = Launch::orchestrator(&sandbox)
            .model(model)
            .tls(&certificates)
            .switch("require-keys")
            .flag("allow-private-range", "127.0.0.1/32")
            .flag("lease", "2s")
            .flag("sandbox-token", TOKEN)
            .flag("sandbox-ca", certificates.ca.display())
            .start()
            .await;
        let database = orchestrator.flag("database").unwrap();
        let create = ["keys", "create", "--role", "admin", "--database", database];
        let key = run(orchestrator.sibling().args(create));
        Self { orchestrator, sandbox, certificates, key }
    }

    fn client(&self, program: &Path) -> Command {
        let mut command = isolated(program);
        command.env("BERTH_SERVER", self.orchestrator.url()).env("BERTH_API_KEY", &self.key);
        command.env("BERTH_SANDBOX", self.sandbox.url()).env("BERTH_SANDBOX_TOKEN", TOKEN);
        command.envs(["BERTH_SERVER_CA", "BERTH_SANDBOX_CA"].map(|it| (it, &self.certificates.ca)));
        command
    }

    /// Listens on a socket for pytest to name a service, restarts that service, and replies once it
    /// is serving.
    async fn restart_on_request(&mut self, control: UnixListener) {
        loop {
            let (mut line, mut peer) =
                (String::new(), BufReader::new(control.accept().await.unwrap().0));
            peer.read_line(&mut line).await.unwrap();
            match line.trim() {
                "orchestrator" => self.orchestrator.restart().await,
                "sandbox" => self.sandbox.restart().await,
                "sandbox without its containers" => {
                    self.sandbox.kill();
                    for container in self.sandbox.containers() {
                        docker(&["rm", "--force", &container]);
                    }
                    self.sandbox.restart().await;
                }
                other => panic!("cannot restart {other:?}"),
            }
            peer.write_all(b"\n").await.unwrap();
        }
    }
}

/// A model script that runs a task `$ COMMAND` or `!TOOL JSON`. It also has replies for the tasks
/// in the docs and the examples.
fn script(request: &Request) -> Reply {
    let task = request.last_user_text();
    if let Some(reply) = in_role(request) {
        return reply;
    }
    if task.starts_with("Order 1001") {
        return support(request);
    }
    if let Some(result) = request.last_result() {
        return Reply::text(result);
    }
    match task.split_once(' ').unwrap_or_default() {
        ("$", command) => Reply::bash(command),
        (tool, json) if tool.starts_with('!') => Reply::empty().and_raw_call(&tool[1..], json),
        ("Where", "is order 17?") => Reply::call("find_order", json!({ "number": 17 })),
        ("Delete", "the logs.") => Reply::bash("rm -r logs"),
        ("Count", "twice.") => Reply::python("1").and_python("2"),
        _ if task.contains("Your goal is still active") => {
            Reply::call("update_goal", json!({ "status": "completed", "note": "Done." }))
        }
        _ if task.contains("schema") => Reply::text(r#"{"urgent": true}"#),
        _ => Reply::python("1234 * 5678"),
    }
}

/// The reply of a summariser, grader, distiller or round-robin participant.
fn in_role(request: &Request) -> Option<Reply> {
    let (is, heard) = (|role| request.system.contains(role), request.last_user_text());
    let skill = json!({"name": "count", "description": "Counts.", "instructions": "1", "score": 1});
    Some(Reply::text(match () {
        () if is("You write the summary") => "Words were said.".into(),
        () if is("You grade") => json!({"verdict": "satisfied", "feedback": "Good."}).to_string(),
        () if is("You distil") => skill.to_string(),
        () if is("Offer one slogan") => format!("Slogan {}.", request.step() + 1),
        () if is("weakest word") && heard == "writer: Slogan 2." => "Better. APPROVED".into(),
        () if is("weakest word") => "Too flat.".into(),
        () => return None,
    }))
}

fn support(request: &Request) -> Reply {
    match request.step() {
        0 => Reply::call("find_order", json!({ "number": 1001 })),
        1 => Reply::call("refund", json!({ "number": 1001, "amount": 500 })),
        2 => Reply::call("refund", json!({ "number": 1001, "amount": 40 })),
        _ => Reply::text(Vec::from_iter(request.results().iter().map(|it| &*it.text)).join("\n")),
    }
}

#[tokio::test]
async fn the_python_package_installs_and_passes_its_tests() {
    let (scratch, package) = (TempDir::new().unwrap(), repository().join("clients/python"));
    let (installed, socket) = (scratch.path().join("installed"), scratch.path().join("control"));
    // The tools' environment has the package's dependencies, so nothing is downloaded.
    let install = "-m pip install --quiet --no-index --no-deps --no-build-isolation \
                   --check-build-dependencies --target";
    run(isolated(tool("python")).args(install.split_whitespace()).args([&installed, &package]));
    assert!(installed.join("berth/py.typed").is_file());

    let model = Model::start(script).await;
    let mut deployment = Deployment::start(&model).await;
    let control = UnixListener::bind(&socket).unwrap();
    let mut pytest = tokio::process::Command::from(deployment.client(&tool("pytest")));
    pytest.args(["--quiet", "--durations=5", "-o", "faulthandler_timeout=300"]);
    pytest.args(["-o", "faulthandler_exit_on_timeout=true"]).current_dir(&package);
    pytest.env("PYTHONPATH", installed).env("TEST_CONTROL_SOCKET", socket).kill_on_drop(true);
    let output = tokio::select! {
        output = pytest.output() => output.unwrap(),
        () = deployment.restart_on_request(control) => unreachable!(),
    };
    println!("{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    assert!(output.status.success());
}

#[tokio::test]
async fn the_go_example_builds_from_the_protos_and_survives_a_restart() {
    let (gopath, example) = (TempDir::new().unwrap(), repository().join("examples/go"));
    let source = gopath.path().join("src/berth.dev");
    fs::create_dir_all(&source).unwrap();
    fs::copy(example.join("main.go"), source.join("main.go")).unwrap();
    run(isolated(example.join("generate")).arg(&source));
    run(isolated(tool("go"))
        .args(["build", "-o", "task", "."])
        .envs([("GO111MODULE", "off"), ("CGO_ENABLED", "0")])
        .env("GOPATH", format!("{}:{DEBIAN_GOPATH}", gopath.path().display()))
        .env("GOCACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("go"))
        .current_dir(&source));

    let barrier = Barrier::new();
    let model = Model::replies([Reply::text("Forty-two.").held(&barrier)]).await;
    let mut deployment = Deployment::start(&model).await;
    let mut task = Process::spawn(deployment.client(&source.join("task")).arg("Think."));
    barrier.arrived().await;
    deployment.orchestrator.restart().await;
    barrier.release();
    assert!(task.wait().await.success());
    assert!(task.logs().ends_with("trying again\nForty-two.\n"));
    let sessions = run(deployment.client(&berth_tests::binary("berth")).args(["sessions", "list"]));
    assert_eq!(sessions.lines().count(), 2, "a header and one session:\n{sessions}");
}
