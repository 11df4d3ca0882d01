//! Tests which addresses hooks and MCP servers may have once the server has API keys. Every address
//! belongs to a server that the test started.

use berth_api::v1::mcp_server::Transport;
use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_tests::{Port, Process, isolated, repository, run, tool};
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{HookServer, agent};
use crate::sessions::{Chat, Stack};

const TOKEN: &str = "open-sesame-1234";
const HOSTS: [&str; 2] = ["127.0.0.1", "localhost"];

fn create_key(stack: &Stack) -> String {
    let database = stack.berth.flag("database").unwrap();
    run(stack.berth.sibling().args(["keys", "create", "--role=admin", "--database", database]))
}

/// Creates one session for each spelling of the host, using the agent that `agent_at` builds.
async fn sessions(stack: &Stack, agent_at: impl Fn(&str) -> Agent) -> Vec<Chat> {
    let mut vaults = VaultServiceClient::new(stack.berth.channel());
    vaults
        .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
        .await
        .unwrap();
    let (vault_id, name, value) = ("v".into(), "SHOP".into(), TOKEN.into());
    let secret = SetSecretRequest { vault_id, name, value, ..Default::default() };
    vaults.set_secret(secret).await.unwrap();
    let mut chats = Vec::new();
    for (index, host) in HOSTS.into_iter().enumerate() {
        stack.save_agent(agent_at(host)).await;
        let chat = stack.chat(&format!("s{index}"));
        let (session_id, vault_ids) = (chat.id.clone(), vec!["v".into()]);
        let request = CreateSessionRequest { session_id, vault_ids, ..Default::default() };
        chat.client().create_session(request).await.unwrap();
        chats.push(chat);
    }
    chats
}

async fn allow_loopback(stack: &mut Stack) {
    stack.berth.set_flag("allow-private-range", "127.0.0.1/32");
    stack.berth.restart().await;
}

fn allowing_hook() -> HookServer {
    HookServer::start(|_| {
        Some(DecideResponse { decision: Decision::Allow.into(), ..Default::default() })
    })
}

#[tokio::test]
async fn once_a_key_exists_a_hook_may_use_a_private_address_only_in_an_allowed_range() {
    let (hooks, mut stack) = (allowing_hook(), Stack::start().await);
    let chats = sessions(&stack, |host| {
        let hook = hooks.at(&[HookPoint::Input]);
        Agent { hooks: vec![Hook { url: hook.url.replace("127.0.0.1", host), ..hook }], ..agent() }
    })
    .await;
    for chat in &chats {
        chat.ask("Hi").await;
    }
    let key = create_key(&stack);
    let chats = Vec::from_iter(chats.into_iter().map(|chat| chat.with_key(&key)));
    for chat in &chats {
        let refusal = chat.run("Hi").await.unwrap_err();
        assert!(refusal.message().contains("private addresses"), "{refusal}");
    }
    assert_eq!(hooks.decided().len(), HOSTS.len());

    allow_loopback(&mut stack).await;
    for chat in &chats {
        chat.ask("Hi").await;
    }
}

#[tokio::test]
async fn once_a_key_exists_an_mcp_server_may_use_a_private_address_only_in_an_allowed_range() {
    let (port, folder) = (Port::reserve(), TempDir::new().unwrap());
    std::fs::write(folder.path().join("token"), TOKEN).unwrap();
    let mut command = isolated(tool("python"));
    command.arg(repository().join("tests/blackbox/sources/server.py"));
    let mut server = Process::spawn(command.arg(port.number().to_string()).current_dir(&folder));
    server.wait_until(async || TcpStream::connect(port.address()).await.is_ok()).await;
    let mut stack = Stack::start().await;
    let chats = sessions(&stack, |host| {
        let transport = Some(Transport::Url(format!("http://{host}:{}/mcp", port.number())));
        let server = McpServer {
            name: "shop".into(),
            transport,
            token_secret: "SHOP".into(),
            ..Default::default()
        };
        Agent { mcp_servers: vec![server], ..agent() }
    })
    .await;
    let add = r#"!shop__add {"a":1,"b":2}"#;
    for chat in &chats {
        assert_eq!(chat.ask(add).await, "3");
    }
    let key = create_key(&stack);
    let chats = Vec::from_iter(chats.into_iter().map(|chat| chat.with_key(&key)));
    for chat in &chats {
        let refusal = chat.ask(add).await;
        assert!(refusal.contains("private addresses"), "{refusal}");
    }

    allow_loopback(&mut stack).await;
    for chat in &chats {
        assert_eq!(chat.ask(add).await, "3");
    }
}
