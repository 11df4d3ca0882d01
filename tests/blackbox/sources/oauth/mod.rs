//! Tests OAuth for MCP servers, against the official SDK and through the real `berth mcp login`.

mod credentials;
mod grants;
mod login;
mod refresh;

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;

use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::mcp_server::Transport;
use berth_api::v1::*;
use berth_tests::model::Model;
use berth_tests::{
    Launch, Port, Postgres, Process, Service, command, eventually, isolated, repository, tool,
};
use reqwest::Url;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::{Child, ChildStderr, Command};

use super::server;
use crate::sessions::{Chat, obey};

/// The start of every token and secret that the server issues.
const ISSUED: &str = "issued-";
const ORDER: &str = "!shop__order {}";

/// `server.py`, whose first lines describe the files that steer it.
struct Shop {
    _process: Process,
    port: Port,
    folder: TempDir,
}

impl Shop {
    async fn start(arguments: &[&str]) -> Self {
        let (port, folder) = (Port::reserve(), TempDir::new().unwrap());
        fs::write(folder.path().join("lifetime"), "3600").unwrap();
        let mut python = isolated(tool("python"));
        python.arg(repository().join("tests/blackbox/sources/oauth/server.py"));
        python.arg(port.number().to_string()).args(arguments).current_dir(&folder);
        let mut process = Process::spawn(&mut python);
        process.wait_until(async || TcpStream::connect(port.address()).await.is_ok()).await;
        Self { _process: process, port, folder }
    }

    fn url(&self) -> String {
        format!("http://{}/mcp", self.port.address())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).unwrap();
    }

    /// `kind` is `access` or `refresh`.
    fn revoke(&self, kind: &str) {
        for token in fs::read_dir(self.path(kind)).unwrap() {
            fs::remove_file(token.unwrap().path()).unwrap();
        }
    }

    fn count(&self, event: &str) -> usize {
        let log = fs::read_to_string(self.path("log")).unwrap_or_default();
        log.lines().filter(|line| *line == event).count()
    }

    async fn wait_for(&self, event: &str, times: usize) {
        eventually(event, async || (self.count(event) >= times).then_some(())).await;
    }
}

/// An orchestrator whose default agent uses the shop.
struct Setup {
    berth: Service,
    shop: Shop,
    model: Model,
}

impl Setup {
    async fn start() -> Self {
        Self::with(Launch::orchestrator_alone(), &[]).await
    }

    async fn with(launch: Launch, shop_arguments: &[&str]) -> Self {
        let model = Model::start(obey).await;
        let (berth, shop) = tokio::join!(launch.model(&model).start(), Shop::start(shop_arguments));
        use_server(&berth, &shop.url()).await;
        Self { berth, shop, model }
    }

    /// Stores a grant in the vault `v`.
    async fn log_in(&self) {
        self.start_login("").await.approve().await;
    }

    async fn start_login(&self, flags: &str) -> Login {
        Login::start(&mut self.command(&format!("mcp login --vault v {} {flags}", self.shop.url())))
            .await
    }

    fn command(&self, line: &str) -> Command {
        let mut berth = command("berth");
        berth.args(shlex::split(line).unwrap()).env("BERTH_SERVER", self.berth.url());
        berth
    }

    /// What a command prints: `Ok` if it succeeds.
    async fn run(&self, line: &str) -> Result<String, String> {
        let output = self.command(line).output().await.unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        if output.status.success() { Ok(text) } else { Err(text) }
    }

    /// The start of the command that errors tell the user to run.
    fn login_command(&self) -> String {
        format!("`berth mcp login --vault v {}", self.shop.url())
    }
}

/// A `berth mcp login` that is waiting for the user.
struct Login {
    child: Child,
    stderr: BufReader<ChildStderr>,
    address: Url,
}

impl Login {
    async fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        let (mut stderr, mut text) = (BufReader::new(child.stderr.take().unwrap()), String::new());
        loop {
            assert!(stderr.read_line(&mut text).await.unwrap() > 0, "no address in: {text}");
            if let Some((_, address)) = text.split_once("\n  ") {
                return Self { child, stderr, address: address.parse().unwrap() };
            }
        }
    }

    /// Where the authorization server sends the browser once the user agrees.
    async fn answer(&self) -> Url {
        let response = visit(&self.address).await;
        response.headers()["location"].to_str().unwrap().parse().unwrap()
    }

    async fn approve(self) {
        assert_eq!(visit(&self.answer().await).await.status(), 200);
        self.finish().await.unwrap();
    }

    async fn paste(&mut self, line: &str) {
        let stdin = self.child.stdin.as_mut().unwrap();
        stdin.write_all(format!("{line}\n").as_bytes()).await.unwrap();
    }

    /// The rest of what it prints: `Ok` if it succeeds.
    async fn finish(mut self) -> Result<String, String> {
        let mut text = String::new();
        self.stderr.read_to_string(&mut text).await.unwrap();
        let output = self.child.wait_with_output().await.unwrap();
        text += &String::from_utf8_lossy(&output.stdout);
        assert!(!text.contains(ISSUED), "{text}");
        if output.status.success() { Ok(text) } else { Err(text) }
    }
}

async fn visit(url: &Url) -> reqwest::Response {
    let browser = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    browser.build().unwrap().get(url.clone()).send().await.unwrap()
}

fn on_postgres(postgres: &Postgres) -> Launch {
    let launch = Launch::orchestrator_alone().flag("database", postgres.url());
    launch.flag("vault-key", crate::secrets::key(1))
}

/// Makes `url` the server `shop` of new sessions.
async fn use_server(berth: &Service, url: &str) {
    let mcp_servers = vec![server("shop", Transport::Url(url.into()))];
    let agent = Some(Agent { agent_id: "default".into(), mcp_servers, ..Default::default() });
    let request = UpdateAgentRequest { agent, allow_missing: true };
    AgentServiceClient::new(berth.channel()).update_agent(request).await.unwrap();
}

async fn session(berth: &Service, session_id: &str, vaults: &[&str]) -> Chat {
    let chat = Chat::new(berth, session_id);
    let vault_ids = vaults.iter().map(ToString::to_string).collect();
    let request =
        CreateSessionRequest { session_id: chat.id.clone(), vault_ids, ..Default::default() };
    chat.client().create_session(request).await.unwrap();
    chat
}

/// Runs a turn, and returns why it could not list the server's tools.
async fn listing_error(chat: &Chat) -> String {
    chat.ask("Hello").await;
    super::listings(chat).await.pop().unwrap().1
}
