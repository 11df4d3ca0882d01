//! Starts `host.py`, and both services set up to reach it as `api.test`.

use std::fs;
use std::net::TcpStream;
use std::path::Path;

use berth_api::sandbox::v1::{Network, NetworkMode};
use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_tests::model::Model;
use berth_tests::{
    Certificates, Launch, Port, Process, docker, eventually, isolated, repository, run, tool,
};
use tempfile::TempDir;
use tonic::Status;

use super::{VALUE, assert_nowhere};
use crate::sessions::{Chat, Stack, obey};

pub struct Host {
    pub folder: TempDir,
    pub process: Process,
    pub tls_port: Port,
    pub plain_port: Port,
    pub certificates: Certificates,
}

impl Host {
    pub async fn start() -> Self {
        let (folder, certificates) = (TempDir::new().unwrap(), Certificates::new());
        let (tls_port, plain_port) = (Port::reserve(), Port::reserve());
        fs::write(folder.path().join("token"), VALUE).unwrap();
        let names = "127.0.0.1 api.test other.test a.wild.test localhost\n";
        fs::write(folder.path().join("hosts"), names).unwrap();
        let mut serve = isolated(tool("python3"));
        serve.arg(repository().join("tests/blackbox/secrets/host.py")).current_dir(&folder);
        serve.args([&tls_port, &plain_port].map(|port| port.number().to_string()));
        let mut process =
            Process::spawn(serve.args([&certificates.server_cert, &certificates.server_key]));
        process.wait_until(async || TcpStream::connect(plain_port.address()).is_ok()).await;
        Self { folder, process, tls_port, plain_port, certificates }
    }

    /// `api.test:PORT`, for HTTPS.
    pub fn name(&self) -> String {
        format!("api.test:{}", self.tls_port.number())
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// A sandbox service that finds this host by name, and trusts it.
    pub fn sandbox_service(&self) -> Launch {
        Launch::sandbox()
            .flag("allow-private-range", "127.0.0.1/32")
            .env("LD_PRELOAD", "libnss_wrapper.so")
            .env("NSS_WRAPPER_HOSTS", self.path().join("hosts").display())
            .env("SSL_CERT_FILE", self.certificates.ca.display())
    }

    /// Both services, with [`VALUE`] bound to this host as `TOKEN` in the vault `v`.
    pub async fn stack(&self, flags: impl FnOnce(Launch) -> Launch) -> Stack {
        let stack = Stack::of(Model::start(obey).await, self.sandbox_service(), flags).await;
        bind(&stack.chat("a"), VALUE, &[self.name()]).await.unwrap();
        stack
    }
}

pub async fn bind(caller: &Chat, value: &str, hosts: &[String]) -> Result<(), Status> {
    let mut client = VaultServiceClient::new(caller.channel());
    client.create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() }).await?;
    let (vault_id, name, value, hosts) = ("v".into(), "TOKEN".into(), value.into(), hosts.into());
    let request = SetSecretRequest { vault_id, name, value, hosts, ..Default::default() };
    client.set_secret(request).await.map(drop)
}

/// Creates a session with the vault `v`.
pub async fn session(
    stack: &Stack,
    id: &str,
    mode: NetworkMode,
    repositories: &[Repository],
) -> Chat {
    let request = CreateSessionRequest {
        session_id: id.into(),
        vault_ids: vec!["v".into()],
        network: Some(Network { mode: mode.into(), ..Default::default() }),
        repositories: repositories.into(),
        ..Default::default()
    };
    stack.berth.sessions().create_session(request).await.unwrap();
    stack.chat(id)
}

/// Waits until the session's record has this line: the method, path, secrets, and status or refusal.
pub async fn recorded(chat: &Chat, line: &str) {
    eventually(&format!("a record of {line}"), async || {
        let session_id = chat.id.clone();
        let request =
            ListNetworkRequestsRequest { session_id, page_size: 1_000, ..Default::default() };
        let requests =
            chat.client().list_network_requests(request).await.unwrap().into_inner().requests;
        assert!(!format!("{requests:?}").contains(VALUE));
        let describe = |it: &NetworkRequest| {
            format!("{} {} {:?} {} {}", it.method, it.path, it.secret_names, it.status, it.refusal)
        };
        requests.iter().any(|request| describe(request).starts_with(line)).then_some(())
    })
    .await
}

/// Searches the containers' files, variables and memory, the snapshots, the data stores and the logs.
pub async fn assert_never_held(stack: &Stack, chat: &Chat) {
    assert_nowhere(VALUE, stack, chat).await;
    let search = |paths: &[&Path], text: &str| {
        let mut search = isolated(tool("python3"));
        search.arg(repository().join("tests/blackbox/secrets/search.py")).arg(text).args(paths);
        run(&mut search)
    };
    assert_eq!(search(&[stack.berth.data_dir(), stack.sandbox.data_dir()], VALUE), "");
    let key = fs::read_to_string(stack.sandbox.data_dir().join("proxy/key")).unwrap();
    assert!(!stack.sandbox.containers().is_empty());
    for container in stack.sandbox.containers() {
        assert!(!docker(&["inspect", &container]).contains(VALUE));
        let top = docker(&["top", &container, "-o", "pid"]);
        let processes =
            Vec::from_iter(top.lines().skip(1).map(|pid| Path::new("/proc").join(pid.trim())));
        let folders = ["workspace", "home", "tmp", "etc", "dev/.berth"]
            .map(|it| processes[0].join("root").join(it));
        let mut places = Vec::from_iter(processes.iter().map(|process| process.join("mem")));
        // The search would find what a process does hold.
        let memory = Vec::from_iter(places.iter().map(AsRef::as_ref));
        assert_ne!(search(&memory, "HTTPS_PROXY"), "");
        places.extend(folders);
        let places = Vec::from_iter(places.iter().map(AsRef::as_ref));
        assert_eq!(search(&places, VALUE), "");
        assert_eq!(search(&places, key.lines().nth(2).unwrap()), "");
    }
}
