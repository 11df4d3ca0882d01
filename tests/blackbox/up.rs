//! Tests `berth up`.

mod guides;

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use berth_tests::model::Model;
use berth_tests::{
    Port, Process, Signal, binary, command, docker, eventually, isolated, remove_instance,
    repository, run, tool,
};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::sessions::obey;

/// A user with a home folder of their own, and a key for a scripted model.
struct User {
    home: TempDir,
    port: Port,
    model: Model,
}

impl User {
    async fn new() -> Self {
        let model = Model::start(obey).await;
        Self { home: TempDir::new().unwrap(), port: Port::reserve(), model }
    }

    fn data(&self) -> PathBuf {
        self.home.path().join(".local/share/berth")
    }

    fn instance(&self) -> Option<String> {
        fs::read_to_string(self.data().join("sandbox/instance")).ok()
    }

    fn containers(&self) -> String {
        let filter = format!("--filter=label=berth.instance={}", self.instance().unwrap());
        docker(&["ps", "--all", "--quiet", &filter])
    }

    fn command_of(&self, berth: &Path) -> Command {
        let mut up = isolated(berth);
        up.arg("up").env("BERTH_LISTEN", self.port.address().to_string());
        up.env("HOME", self.home.path()).env("BERTH_WARM", "0").envs(self.model.env());
        up
    }

    fn command(&self) -> Command {
        self.command_of(&binary("berth"))
    }

    async fn up(&self) -> Process {
        started(&mut self.command()).await
    }

    fn client(&self, arguments: &[&str]) -> tokio::process::Command {
        let mut client = command("berth");
        client.env("BERTH_SERVER", format!("http://{}", self.port.address()));
        client.env("HOME", self.home.path()).args(arguments);
        client
    }

    async fn ok(&self, arguments: &[&str]) -> String {
        let output = self.client(arguments).output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }
}

impl Drop for User {
    fn drop(&mut self) {
        // The services hold these locks until they have exited.
        for log in ["berth.log", "berth-sandbox.log"] {
            drop(fs::File::open(self.data().join(log)).and_then(|log| log.lock()));
        }
        self.instance().inspect(|instance| remove_instance(instance));
    }
}

async fn started(command: &mut Command) -> Process {
    let mut up = Process::spawn(command);
    eventually("berth up to start", async || {
        assert_eq!(up.exit_status(), None);
        up.logs().contains("Ctrl-C stops").then_some(())
    })
    .await;
    up
}

async fn refusal(command: &mut Command) -> String {
    let mut up = Process::spawn(command);
    assert_eq!(up.wait().await.code(), Some(1));
    up.logs()
}

fn services(up: &Process) -> Vec<String> {
    let children = run(Command::new("pgrep").args(["-P", &up.pid().to_string()]));
    children.lines().map(Into::into).collect()
}

#[tokio::test]
async fn ctrl_c_leaves_nothing_running_and_the_next_start_has_sessions_files_and_secrets() {
    let user = User::new().await;
    let mut up = user.up().await;
    let advice = up.logs();
    for part in [&format!("BERTH_SERVER=http://{}", user.port.address()), "anthropic/", " run "] {
        assert!(advice.replace('\'', "").contains(part), "no {part:?} in {advice}");
    }
    assert_eq!(fs::metadata(user.data()).unwrap().permissions().mode() & 0o777, 0o700);
    let pids = services(&up);
    assert_eq!(pids.len(), 2);

    user.ok(&["vaults", "create", "v"]).await;
    let secret = user.home.path().join("secret");
    fs::write(&secret, "twelve chars").unwrap();
    let mut set = user.client(&["vaults", "set", "v", "TOKEN", "--variable"]);
    assert!(set.stdin(fs::File::open(secret).unwrap()).status().await.unwrap().success());
    user.ok(&["run", "--session=s", "--vault=v", "$ echo kept > f; sleep 1000 &"]).await;

    up.signal(Signal::SIGINT);
    assert!(up.wait().await.success());
    assert_eq!(user.containers(), "");
    assert!(pids.iter().all(|pid| !Path::new("/proc").join(pid).exists()));

    let _up = user.up().await;
    let answer = user.ok(&["run", "--session=s", "$ echo $(cat f) ${#TOKEN}"]).await;
    assert!(answer.starts_with("kept 12") && !answer.contains("was reset"), "{answer}");
    let request = user.model.last_request();
    assert!(request.user_texts().iter().any(|text| text.contains("sandbox was reset")));
}

#[tokio::test]
async fn the_model_hears_of_a_restart_first_even_if_a_client_has_woken_the_sandbox_since() {
    let user = User::new().await;
    let mut up = user.up().await;
    user.ok(&["run", "--session=s", "$ mkdir sub; cd sub"]).await;
    assert!(up.terminate().await.success());

    let _up = user.up().await;
    user.ok(&["exec", "s", "touch f"]).await;
    user.ok(&["run", "--session=s", "Hello"]).await;
    let request = user.model.last_request();
    assert!(request.user_texts().iter().any(|text| text.contains("sandbox was reset")));
}

#[tokio::test]
async fn a_command_outlasts_kill_9_of_each_service_and_of_berth_up() {
    let user = User::new().await;
    let mut up = user.up().await;
    let task = "$ echo once >> f; until [ -e go ]; do sleep 0.1; done; cat f";
    user.ok(&["run", "--session=s", "$ true"]).await;
    let running = tokio::spawn(user.client(&["run", "--session=s", task]).output());
    let container = user.containers();
    wait_for_file(&container, "f").await;

    for (restarts, pid) in services(&up).into_iter().enumerate() {
        nix::sys::signal::kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGKILL).unwrap();
        let is_back =
            async || (up.logs().matches("started again").count() > restarts).then_some(());
        eventually("the service to be started again", is_back).await;
    }
    up.kill();
    let mut up = user.up().await;
    docker(&["exec", &container, "touch", "/workspace/go"]);
    let output = running.await.unwrap().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), "once", "{output:?}");

    up.kill();
    eventually("the port to be free", async || TcpListener::bind(user.port.address()).ok()).await;
}

/// Waits until the container's workspace has this file.
async fn wait_for_file(container: &str, file: &str) {
    let exists = async || {
        let files = docker(&["exec", container, "ls", "/workspace"]);
        files.lines().any(|name| name == file).then_some(())
    };
    eventually("the command to start", exists).await;
}

#[tokio::test]
async fn a_turn_that_ctrl_c_cuts_off_goes_on_and_its_command_is_not_run_again() {
    let user = User::new().await;
    let mut up = user.up().await;
    user.ok(&["run", "--session=s", "$ true"]).await;
    let task = ["run", "--session=s", "$ echo once >> f; sleep 1000"];
    let running = tokio::spawn(user.client(&task).output());
    wait_for_file(&user.containers(), "f").await;
    assert!(up.terminate().await.success());

    let _up = user.up().await;
    let output = running.await.unwrap().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(user.ok(&["exec", "s", "cat f"]).await, "once");
}

#[tokio::test]
async fn the_quickstart_guides_commands_work() {
    let user = User::new().await;
    let _up = user.up().await;
    let guide = fs::read_to_string(repository().join("docs/guides/quickstart.md")).unwrap();
    let mut last = String::new();
    for line in guide.lines().filter_map(|line| line.strip_prefix("berth ")).skip(1) {
        let words = shlex::split(line).unwrap();
        last = user.ok(&Vec::from_iter(words.iter().map(String::as_str))).await;
    }
    assert!(last.contains("first"), "{last}");
}

#[tokio::test]
async fn two_data_folders_leave_each_others_containers_alone() {
    let (first, second) = (User::new().await, User::new().await);
    let eager = |user: &User| {
        let mut up = user.command();
        up.env("BERTH_INSTANCE", "shared").env("BERTH_ORPHAN_GRACE", "0s");
        up
    };
    let _up = started(&mut eager(&first)).await;
    first.ok(&["run", "--session=s", "$ WORD=alive"]).await;
    let mut other = started(&mut eager(&second)).await;
    assert_ne!(first.instance(), second.instance());
    assert!(other.terminate().await.success());
    assert_eq!(first.ok(&["run", "--session=s", "$ echo $WORD"]).await, "alive");

    let copy = first.home.path().join("copy");
    fs::create_dir_all(copy.join("sandbox")).unwrap();
    for file in ["berth-up.lock", "sandbox/instance"] {
        fs::copy(first.data().join(file), copy.join(file)).unwrap();
    }
    let said = refusal(second.command().arg("--data-dir").arg(copy)).await;
    assert!(said.contains("is a copy of"), "{said}");
}

#[tokio::test]
async fn keys_protect_both_services() {
    let user = User::new().await;
    let _up = user.up().await;
    let key = user.ok(&["keys", "create", "--tenant=default", "--role=run"]).await;
    assert!(!user.client(&["run", "Hi"]).output().await.unwrap().status.success());
    assert_eq!(user.ok(&["run", "--api-key", &key, "$ echo in"]).await, "in");

    let log = fs::read_to_string(user.data().join("berth-sandbox.log")).unwrap();
    let address = log.split("address=").nth(1).unwrap().split(' ').next().unwrap();
    let get_node = ["-plaintext", address, "berth.sandbox.v1.SandboxService/GetNode"];
    let refused = isolated(tool("grpcurl")).args(get_node).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("needs its token"), "{refused:?}");
}

#[tokio::test]
async fn each_thing_that_is_missing_or_in_the_way_is_named() {
    let user = User::new().await;
    let expect = async |command: &mut Command, advice: &str| {
        let said = refusal(command).await;
        assert!(said.contains(advice), "no {advice:?} in {said}");
    };
    let keyless = || {
        let mut up = user.command();
        for (name, _) in user.model.env() {
            up.env_remove(name);
        }
        up
    };
    expect(&mut keyless(), "export OPENAI_API_KEY").await;
    expect(keyless().arg("--model=anthropic/m"), "export ANTHROPIC_API_KEY").await;
    expect(user.command().arg("--model=nobody/m"), "--model").await;
    expect(user.command().env("BERTH_WARM", "many"), "--warm").await;
    expect(user.command().arg("--data-dir=/dev/null"), "cannot use /dev/null").await;

    let no_engine = format!("unix://{}/docker.sock", user.home.path().display());
    expect(user.command().env("DOCKER_HOST", &no_engine), "Docker engine does not answer").await;
    let own_image = [("DOCKER_HOST", no_engine.as_str()), ("BERTH_IMAGE", "own")];
    expect(user.command().envs(own_image), "cannot use the Docker engine").await;

    let alone = TempDir::new_in(binary("berth").parent().unwrap()).unwrap();
    let berth = alone.path().join("berth");
    fs::hard_link(binary("berth"), &berth).unwrap();
    expect(user.command_of(&berth).env("PATH", alone.path()), "no berth-sandbox beside").await;

    let taken = TcpListener::bind(user.port.address()).unwrap();
    expect(&mut user.command(), "choose another with --listen").await;
    drop(taken);
    let _up = user.up().await;
    expect(user.command().arg("--listen=127.0.0.1:0"), "another `berth up` is using").await;
}

#[tokio::test]
async fn the_flags_for_web_pages_reach_the_orchestrator() {
    let user = User::new().await;
    let flags = ["--allow-origin=https://a.test,https://b.test", "--server-name=berth.test"];
    let _up = started(user.command().args(flags)).await;
    for (origin, status) in [("https://b.test", 200), ("https://c.test", 403)] {
        let url = format!("http://{}/openapi.json", user.port.address());
        let request = crate::http::client().get(url).header("host", "berth.test");
        assert_eq!(request.header("origin", origin).send().await.unwrap().status(), status);
    }
}
