//! Tests `--network`, `--allow-host` and `--agent-version`. Every server that a sandbox reaches is
//! one that the test started, and every other host is blocked before it is looked up.

use std::process::Command;

use berth_api::sandbox::v1::{Network, NetworkMode};
use berth_api::v1::CreateSessionRequest;
use berth_tests::model::Model;
use berth_tests::{Launch, Port, Process, reason, run};
use tempfile::TempDir;

use super::User;
use crate::node::MAKE_WHEEL;
use crate::sessions::obey;

/// Makes an npm package, and its entry in a registry at the URL `$0`.
const MAKE_PACKAGE: &str = r#"
mkdir package npm
echo '{"name": "greeting", "version": "1.0.0"}' > package/package.json
echo 'console.log("hello from npm")' > package/index.js
tar -czf greeting.tgz package
echo '{"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0":
  {"name": "greeting", "version": "1.0.0", "dist": {"tarball": "'$0'/greeting.tgz"}}}}' > npm/greeting
"#;

/// A pip index under `/simple` and an npm registry under `/npm`, each with the package `greeting`.
struct Mirror {
    port: Port,
    server: Process,
    _files: TempDir,
}

impl Mirror {
    async fn start() -> Self {
        let (files, port) = (TempDir::new().unwrap(), Port::reserve());
        let index = files.path().join("simple/greeting");
        std::fs::create_dir_all(&index).unwrap();
        run(Command::new("sh").args(["-ec", MAKE_WHEEL]).current_dir(index));
        let url = format!("http://mirror.berth.internal:{}", port.number());
        run(Command::new("sh").args(["-ec", MAKE_PACKAGE, &url]).current_dir(&files));
        let mut serve = Command::new("python3");
        serve.args(["-m", "http.server", "--bind", "127.0.0.1", &port.number().to_string()]);
        let mut server = Process::spawn(serve.current_dir(&files));
        server.wait_until(async || std::net::TcpStream::connect(port.address()).is_ok()).await;
        Self { port, server, _files: files }
    }
}

#[tokio::test]
async fn packages_reaches_the_operators_mirrors_with_no_set_up_and_nothing_else() {
    let (mirror, other, model) =
        (Mirror::start().await, Mirror::start().await, Model::start(obey).await);
    let address = mirror.port.address();
    let mirrors = format!("pip=http://{address}/simple,npm=http://{address}/npm");
    let sandbox = Launch::sandbox().flag("package-mirror", &mirrors).start().await;
    let user =
        User::of(Launch::orchestrator(&sandbox).model(&model).flag("package-mirror", &mirrors))
            .await;
    let task = async |task: String| {
        user.ok(&format!("run -s a --network packages {}", shlex::try_quote(&task).unwrap())).await
    };

    let pip = task(
        "$ pip install -q greeting && python -c 'import greeting; print(greeting.WORD)'".into(),
    );
    assert_eq!(pip.await.trim(), "hello");
    let npm =
        task("$ npm install -s --no-audit greeting && node -e 'require(\"greeting\")'".into());
    assert_eq!(npm.await.trim(), "hello from npm");
    let fetch = |address: &str| format!(r#"!web_fetch {{"url": "http://{address}/simple/"}}"#);
    let page = task(fetch(&address.to_string())).await;
    assert!(page.contains("greeting"), "{page}");

    let address = format!("localhost:{}", other.port.number());
    for blocked in [fetch(&address), format!("$ curl --noproxy '' http://{address}/")] {
        let result = task(blocked).await;
        assert!(result.contains(&format!("`berth run --allow-host {address}`")), "{result}");
    }
    assert!(!other.server.logs().contains("GET"), "{}", other.server.logs());
}

#[tokio::test]
async fn by_default_the_model_and_the_user_are_told_which_flag_allows_a_blocked_request() {
    let model = Model::start(obey).await;
    let user = User::with_sandbox(&model).await;
    for (task, flag) in [
        ("$ pip install -q greeting 2> /dev/null", "--network packages"),
        ("$ git clone -q https://code.test/r; seq 100", "--allow-host code.test"),
        (">>> import urllib.request as r; r.urlopen('http://a.test:81')", "--allow-host a.test:81"),
    ] {
        let flag = format!("`berth run {flag}`");
        let line = format!("run -s a {}", shlex::try_quote(task).unwrap());
        let finished = user.berth(&line).await.exited(0);
        // The scripted model answers with the result that it was given.
        assert!(finished.stdout.contains(&flag), "{finished:#?}");
        let is_note = |line: &str| line.starts_with("  │ [Blocked") && line.contains(&flag);
        assert!(finished.stderr.lines().any(is_note), "{finished:#?}");
    }
    assert_eq!(user.ok("run -s a '$ echo quiet'").await.trim(), "quiet");
}

#[tokio::test]
async fn allow_host_adds_to_the_environments_hosts_and_a_private_one_needs_the_operator() {
    let (first, second, model) =
        (Mirror::start().await, Mirror::start().await, Model::start(obey).await);
    let [first, second] = [&first, &second].map(|site| site.port.address());
    let user =
        User::with(Launch::sandbox().flag("allow-private-range", "127.0.0.1/32"), &model).await;
    user.write(
        "e.yaml",
        format!("environment_id: e\nnetwork: {{mode: limited, allowed_hosts: ['{first}']}}"),
    );
    user.ok("apply e.yaml").await;
    let both = format!(
        r#""$ curl --noproxy '' -so /dev/null -w '%{{http_code}} ' {first} -o /dev/null {second}""#
    );
    for (flags, statuses) in [
        (format!("--allow-host {second}"), "403 200"),
        (format!("-e e --allow-host {second}"), "200 200"),
        ("-e e --network packages".into(), "403 403"),
        ("--network open".into(), "200 200"),
    ] {
        let answer = user.ok(&format!("run {flags} {both}")).await;
        assert!(answer.starts_with(statuses), "{flags}: {answer}");
    }

    let guarded = User::with_sandbox(&model).await;
    let answer = guarded.ok(&format!("run --allow-host {first} {both}")).await;
    assert!(answer.starts_with("403") && answer.contains("--allow-private-range"), "{answer}");
}

#[tokio::test]
async fn a_flag_that_conflicts_with_the_session_is_refused() {
    let model = Model::start(obey).await;
    let user = User::without_sandbox(&model).await;
    for word in ["first", "second"] {
        user.write("a.yaml", format!("agent_id: a\nsystem_prompt: Be the {word} one."));
        user.ok("apply a.yaml").await;
    }
    let flags = "--agent-version 1 --network packages --allow-host '*.a.test'";
    user.ok(&format!("run -s s -a a {flags} Hi")).await;
    assert!(model.last_request().system.contains("Be the first one."));

    for same in ["", flags, "--allow-host B.a.test", "--agent-version 1"] {
        user.ok(&format!("run -s s {same} Hi")).await;
    }
    for (line, error) in [
        ("run -s s --network open Hi", "has `--network packages --allow-host *.a.test`, not"),
        ("run -s s --network none Hi", "not `--network none`"),
        ("chat -s s --allow-host b.test", "start a new session"),
        ("run -s s --agent-version 2 Hi", "has the agent-version 1, not 2"),
        ("run -a a --agent-version 3 Hi", r#"there is no version 3 of agent "a""#),
        ("run --network open --allow-host b.test Hi", "leave out one of them"),
    ] {
        user.berth(line).await.exited(1).said(error);
    }
    user.berth("run --allow-host https://b.test Hi").await.exited(2).said("no scheme or path");

    let network = Some(Network { mode: NetworkMode::Open.into(), ..Default::default() });
    let create = CreateSessionRequest { request_id: "r".into(), ..Default::default() };
    user.server.sessions().create_session(create.clone()).await.unwrap();
    let retry =
        user.server.sessions().create_session(CreateSessionRequest { network, ..create }).await;
    assert_eq!(reason(retry), "SESSION_PINNED");
}

#[tokio::test]
async fn only_an_admin_can_reach_more_than_the_environment_does() {
    let model = Model::start(obey).await;
    let user = User::without_sandbox(&model).await;
    user.write(
        "e.yaml",
        "environment_id: e\nnetwork: {mode: limited, allow_package_managers: true}",
    );
    user.ok("apply e.yaml").await;
    let database = user.server.flag("database").unwrap();
    let key = async |role| {
        let key = user
            .ok(&format!("keys create --database {database} --tenant default --role {role}"))
            .await;
        format!("run --api-key {}", key.trim())
    };
    let (runner, admin) = (key("run").await, key("admin").await);
    for narrower in ["--network none", "-e e --network none", "-e e --network packages"] {
        user.ok(&format!("{runner} {narrower} Hi")).await;
    }
    for wider in ["--network packages", "-e e --allow-host a.test", "-e e --network open"] {
        user.berth(&format!("{runner} {wider} Hi")).await.exited(1).said("role admin");
        user.ok(&format!("{admin} {wider} Hi")).await;
    }
}
