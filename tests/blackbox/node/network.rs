//! Tests a sandbox's network modes. The tests start every server that they connect to. The address
//! guard has unit tests of its own, as a pure function.

use std::process::Command;

use berth_api::sandbox::v1::{self as pb, NetworkMode};
use berth_tests::{Launch, Port, Process, docker, eventually, reason, run, unique_name};

use super::MAKE_WHEEL;

pub fn with_network(mode: NetworkMode, hosts: &[String]) -> pb::CreateSandboxRequest {
    let network =
        Some(pb::Network { mode: mode.into(), allowed_hosts: hosts.into(), ..Default::default() });
    pb::CreateSandboxRequest { network, ..Default::default() }
}

#[tokio::test]
async fn in_limited_mode_curl_and_pip_reach_only_the_listed_hosts() {
    let (site, port) = (tempfile::tempdir().unwrap(), Port::reserve());
    run(Command::new("sh").args(["-ec", MAKE_WHEEL]).current_dir(&site));
    let mut serve = Command::new("python3");
    serve.args(["-m", "http.server", "--bind", "127.0.0.1", &port.number().to_string()]);
    let mut server = Process::spawn(serve.current_dir(&site));
    server.wait_until(async || std::net::TcpStream::connect(port.address()).is_ok()).await;

    let launch = Launch::sandbox().flag("allow-private-range", "127.0.0.1/32");
    let mut service = launch.flag("log-format", "json").start().await;
    let (listed, unlisted) = (format!("localhost:{}", port.number()), port.address());
    let limited = with_network(NetworkMode::Limited, std::slice::from_ref(&listed));
    let sandbox = service.sandbox("a").create_with(limited).await;
    assert_eq!(sandbox.sh("ls /sys/class/net").await, "lo");
    // Programs would otherwise look for this host inside the sandbox.
    sandbox.sh("unset no_proxy NO_PROXY").await;

    let page = "WORD = \"hello\"";
    assert_eq!(sandbox.sh(&format!("curl -sf http://{listed}/greeting.py")).await, page);
    assert_eq!(
        sandbox.sh(&format!("curl -sf --proxytunnel http://{listed}/greeting.py")).await,
        page
    );
    sandbox
        .sh(&format!("pip install --quiet --no-index --find-links http://{listed}/ greeting"))
        .await;
    assert_eq!(sandbox.sh("python3 -c 'import greeting; print(greeting.WORD)'").await, "hello");

    let refused =
        sandbox.sh(&format!("curl -s -H 'Host: {listed}' http://{unlisted}/forbidden")).await;
    assert!(refused.contains("not among this sandbox's allowed hosts"), "{refused}");
    let tunnel = sandbox.exec(&format!("curl -sS --proxytunnel http://{unlisted}/forbidden")).await;
    assert!(tunnel.stderr.contains("403"), "{tunnel:?}");
    assert_ne!(
        sandbox.exec(&format!("curl -s --noproxy '*' http://{listed}/forbidden")).await.exit_code,
        0
    );
    assert!(!server.logs().contains("forbidden"), "{}", server.logs());
    let logs = service.logs();
    for (host, decision) in [("localhost", "allowed"), ("127.0.0.1", "not_listed")] {
        let fields = [
            format!("\"host\":\"{host}\""),
            format!("\"decision\":\"{decision}\""),
            "\"sandbox_id\":\"a\"".into(),
        ];
        assert!(logs.lines().any(|line| fields.iter().all(|field| line.contains(field))), "{logs}");
    }

    service.restart().await;
    assert_eq!(
        service.sandbox("a").sh(&format!("curl -sf http://{listed}/greeting.py")).await,
        page
    );
}

#[tokio::test]
async fn with_no_network_a_request_fails_and_the_result_names_it() {
    let site = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    site.set_nonblocking(true).unwrap();
    let address = site.local_addr().unwrap();
    let launch = Launch::sandbox().flag("allow-private-range", "127.0.0.1/32").flag("warm", 1);
    let service = launch.flag("package-mirror", format!("pip=http://{address}")).start().await;
    let is_warm = async || (super::node(&service).await.warm_containers == 1).then_some(());
    eventually("a warm container", is_warm).await;
    let sandbox = service.sandbox("a").create().await;

    let port = address.port().into();
    let blocked = [pb::BlockedRequest { host: "LocalHost".into(), port, private: false }];
    for scheme in ["http", "https"] {
        let result = sandbox.exec(&format!("curl --noproxy '' {scheme}://LocalHost:{port}/")).await;
        assert_ne!(result.exit_code, 0, "{result:?}");
        assert_eq!(result.blocked_requests, blocked);
    }
    assert!(site.accept().is_err());
    assert!(!service.logs().contains("network request"), "{}", service.logs());

    // The sandbox's own servers are reached directly, under each of their usual names.
    sandbox.sh("python3 -m http.server 8000 &> /dev/null &").await;
    let listens = async || (sandbox.exec("curl localhost:8000").await.exit_code == 0).then_some(());
    eventually("the server to answer", listens).await;
    let own =
        "curl -sf {127.0.0.1,0.0.0.0,$(hostname)}:8000 > /dev/null && echo \"[$PIP_INDEX_URL]\"";
    let own = sandbox.exec(own).await;
    assert_eq!((own.stdout.as_str(), own.blocked_requests), ("[]\n", Vec::new()));
}

/// A Docker network with no route to the outside.
pub struct OwnNetwork(pub String);

impl OwnNetwork {
    pub fn create() -> Self {
        let network = Self(unique_name());
        docker(&["network", "create", "--internal", &network.0]);
        network
    }

    /// A service whose open sandboxes join this network.
    pub fn allowed(&self) -> Launch {
        let subnets = "--format={{range .IPAM.Config}}{{.Subnet}} {{end}}";
        let subnets = docker(&["network", "inspect", subnets, &self.0]).trim().replace(' ', ",");
        Launch::sandbox().flag("open-network", &self.0).flag("allow-private-range", subnets)
    }
}

impl Drop for OwnNetwork {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["network", "rm", &self.0]).output();
    }
}

#[tokio::test]
async fn a_docker_network_is_joined_only_once_its_range_is_allowed() {
    let network = OwnNetwork::create();
    let launch = Launch::sandbox().flag("open-network", &network.0);
    let service = launch.flag("build-network", &network.0).start().await;
    let setup = Some(pb::Setup { script: "true".into(), ..Default::default() });
    let with_set_up = pb::CreateSandboxRequest { setup, ..Default::default() };
    for request in [with_network(NetworkMode::Open, &[]), with_set_up] {
        assert_eq!(reason(service.sandbox("a").try_create(request).await), "NETWORK_NOT_ALLOWED");
    }
}

#[tokio::test]
async fn a_running_sandbox_leaves_a_network_that_the_service_no_longer_names() {
    let network = OwnNetwork::create();
    let mut service = network.allowed().start().await;
    let sandbox = service.sandbox("a").create_with(with_network(NetworkMode::Open, &[])).await;
    assert_eq!(sandbox.sh("echo kept > f; ls /sys/class/net").await, "eth0\nlo");
    service.set_flag("open-network", "proxy");
    service.restart().await;
    assert_eq!(service.sandbox("a").sh("cat f; ls /sys/class/net").await, "kept\nlo");
}

#[tokio::test]
async fn only_the_open_mode_joins_a_network() {
    let network = OwnNetwork::create();
    let service = network.allowed().start().await;
    let open = || with_network(NetworkMode::Open, &[]);
    let (server, client, closed) = tokio::join!(
        service.sandbox("server").create_with(open()),
        service.sandbox("client").create_with(open()),
        service.sandbox("closed").create(),
    );
    let address = server
        .sh("echo reached > page; python3 -m http.server 8000 &> /dev/null & hostname -I")
        .await;
    let fetch = format!("curl -sf http://{address}:8000/page");
    let reached = async || Some(client.exec(&fetch).await.stdout).filter(|page| !page.is_empty());
    assert_eq!(eventually("the server to answer", reached).await, "reached\n");

    assert_ne!(closed.exec(&fetch).await.exit_code, 0);
    assert_eq!(closed.sh("ls /sys/class/net").await, "lo");
    // The sandbox's own loopback is reachable by name.
    closed.sh("python3 -c 'import socket; s = socket.create_server((\"localhost\", 0)); socket.create_connection(s.getsockname())'").await;
}
