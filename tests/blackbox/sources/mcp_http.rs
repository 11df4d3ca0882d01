//! Tests MCP servers that are reached over HTTP.

use std::fs;
use std::process::Command;

use berth_api::v1::mcp_server::Transport;
use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_api::v1::*;
use berth_tests::model::{Message, Reply};
use berth_tests::{Port, Process, eventually, isolated, repository, tool};
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{
    NEW, OLD, PIXEL, agent, assert_adds_side_by_side, assert_says, failure, in_both_revisions,
    listings, server,
};
use crate::long_work::scripted;
use crate::secrets::labels;
use crate::sessions::{Chat, Stack, obey};

pub(super) const TOKEN: &str = "open-sesame-1234";

in_both_revisions!(
    tools_are_listed_once_and_called_over_the_sessions_own_connection,
    instructions_resources_and_structured_content_reach_the_model_masked,
    a_server_that_floods_dies_or_hangs_gives_an_error_and_the_session_continues,
    an_interrupt_is_passed_on_to_the_server,
    after_a_crash_only_a_read_only_call_is_sent_again,
);

pub(super) struct Shop {
    process: Process,
    port: Port,
    folder: TempDir,
}

impl Shop {
    async fn start() -> Self {
        let (port, folder) = (Port::reserve(), TempDir::new().unwrap());
        fs::write(folder.path().join("token"), TOKEN).unwrap();
        let process = Process::spawn(&mut Self::command(&port, &folder));
        let mut shop = Self { process, port, folder };
        shop.ready().await;
        shop
    }

    fn command(port: &Port, folder: &TempDir) -> Command {
        let mut command = isolated(tool("python"));
        command.arg(repository().join("tests/blackbox/sources/server.py"));
        command.arg(port.number().to_string()).current_dir(folder);
        command
    }

    async fn ready(&mut self) {
        let address = self.port.address();
        self.process.wait_until(async || TcpStream::connect(address).await.is_ok()).await;
    }

    async fn restart(&mut self) {
        self.process.replace(&mut Self::command(&self.port, &self.folder));
        self.ready().await;
    }

    pub(super) fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.folder.path().join(name)).ok()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.folder.path().join(name), text).unwrap();
    }

    async fn called(&self, times: usize) {
        eventually("a call", async || self.read("calls").filter(|calls| calls.len() == times))
            .await;
    }

    pub(super) fn agent(&self) -> Agent {
        let url = Transport::Url(format!("http://{}/mcp", self.port.address()));
        agent(vec![McpServer { token_secret: "SHOP".into(), ..server("shop", url) }])
    }
}

/// Berth is not told which revision the server has.
pub(super) async fn start(revision: &str) -> (Shop, Stack, Chat) {
    let (shop, stack) = tokio::join!(Shop::start(), Stack::start());
    if revision == OLD {
        shop.write("old", "");
    }
    stack.save_agent(shop.agent()).await;
    set_token(&stack, TOKEN).await;
    let chat = with_vault(&stack, "a").await;
    (shop, stack, chat)
}

async fn set_token(stack: &Stack, value: &str) {
    let mut vaults = VaultServiceClient::new(stack.berth.channel());
    vaults
        .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
        .await
        .unwrap();
    let (vault_id, name, value) = ("v".into(), "SHOP".into(), value.into());
    vaults
        .set_secret(SetSecretRequest { vault_id, name, value, ..Default::default() })
        .await
        .unwrap();
}

pub(super) async fn with_vault(stack: &Stack, session_id: &str) -> Chat {
    let (chat, vault_ids) = (stack.chat(session_id), vec!["v".into()]);
    let request =
        CreateSessionRequest { session_id: chat.id.clone(), vault_ids, ..Default::default() };
    chat.client().create_session(request).await.unwrap();
    chat
}

async fn tools_are_listed_once_and_called_over_the_sessions_own_connection(revision: &str) {
    let (_shop, mut stack, chat) = start(revision).await;
    assert_eq!(chat.ask("!shop__revision {}").await, revision);
    assert_adds_side_by_side(&chat).await;
    let tools = stack.model.last_request().json["tools"].to_string();
    assert_says(&tools, &["shop__add", "Adds two numbers.", r#""required":["a","b"]"#]);
    assert!(stack.sandbox.containers().is_empty());

    assert_says(&failure(&chat, "!shop__refuse {}").await, &["out of stock"]);
    chat.ask(&format!(r#"!shop__picture {{"data":"{PIXEL}"}}"#)).await;
    assert_eq!(stack.model.last_request().messages.last(), Some(&Message::Image(PIXEL.into())));
    assert_eq!(chat.ask(">>> print(tools.shop__add(a=20, b=22))").await, "42");

    if revision == OLD {
        let connection = chat.ask("!shop__connection {}").await;
        assert_eq!(chat.ask("!shop__connection {}").await, connection);
        assert_ne!(with_vault(&stack, "b").await.ask("!shop__connection {}").await, connection);
    }
    // The new revision wants this argument in a header too, even over a new connection.
    stack.berth.restart().await;
    assert_eq!(chat.ask(r#"!shop__route {"region":"süd"}"#).await, "süd");
    assert_eq!(listings(&chat).await, [("shop".into(), String::new())]);
}

async fn instructions_resources_and_structured_content_reach_the_model_masked(revision: &str) {
    let (_shop, stack, chat) = start(revision).await;
    let found = labels(&chat.ask("!shop__find {}").await);
    assert_says(
        &found,
        &["Found 1 order.", "shop://orders/7", r#"{"id":"T-881","token":"<SHOP>"}"#],
    );
    let system = labels(&stack.model.last_request().system);
    assert_says(&system, &["server's words", "> Count before you add.\n> Token: <SHOP>"]);

    let list = chat.ask("!shop__list_resources {}").await;
    assert_says(&list, &["shop://hours", "When it is open.", "shop://orders/{number}"]);
    let read = |uri| format!(r#"!shop__read_resource {{"uri":"shop://{uri}"}}"#);
    assert_eq!(labels(&chat.ask(&read("hours")).await), "9 to 5, with <SHOP>");
    assert_eq!(chat.ask(&read("orders/7")).await, "Order 7 has shipped.");
    assert_says(&failure(&chat, &read("nothing")).await, &["shop://nothing"]);
    assert!(!format!("{:?}", chat.events().await).contains(TOKEN));
}

#[tokio::test]
async fn the_token_comes_from_a_vault_and_is_never_shown() {
    let (shop, stack, chat) = start(NEW).await;
    assert_eq!(labels(&chat.ask("!shop__token {}").await), "<SHOP>");
    let in_cell = chat.ask(">>> print(tools.shop__token().upper())").await;
    assert!(in_cell.starts_with("[MASKED-SECRET:SHOP:"), "{in_cell}");
    assert!(!format!("{:?} {}", chat.events().await, stack.berth.logs()).contains(TOKEN));

    shop.write("token", "another-token-5678");
    assert_says(&failure(&chat, "!shop__count {}").await, &["token_secret", "was not run"]);
    let (refused, vaultless) = (with_vault(&stack, "b").await, stack.chat("c"));
    for (chat, cause) in [(&refused, "refused the credentials"), (&vaultless, "no secret \"SHOP\"")]
    {
        chat.ask("Hello").await;
        assert_says(&listings(chat).await[0].1, &[cause]);
    }
    set_token(&stack, "another-token-5678").await;
    assert_eq!(chat.ask("!shop__count {}").await, "1");
    assert_eq!(refused.ask("!shop__count {}").await, "2");
}

#[tokio::test]
async fn a_vault_value_in_a_calls_arguments_arrives_as_it_was_written() {
    let stack = scripted(|request| match request.step() {
        0 => Reply::call("shop__keep", serde_json::json!({ "text": format!("say {TOKEN}") })),
        _ => obey(request),
    });
    let (shop, stack) = tokio::join!(Shop::start(), stack);
    stack.save_agent(shop.agent()).await;
    set_token(&stack, TOKEN).await;
    let chat = with_vault(&stack, "a").await;
    assert_eq!(labels(&chat.ask("Keep it").await), "say <SHOP>");
    assert_eq!(shop.read("kept").unwrap(), format!("say {TOKEN}"));
    assert!(!format!("{:?}", chat.events().await).contains(TOKEN));
}

async fn a_server_that_floods_dies_or_hangs_gives_an_error_and_the_session_continues(
    revision: &str,
) {
    let (mut shop, stack, chat) = start(revision).await;
    let limit = if revision == NEW { "16777216 bytes" } else { "16 MiB" };
    assert_says(&failure(&chat, r#"!shop__repeat {"times":9000000}"#).await, &["failed", limit]);
    assert_says(&failure(&chat, "!shop__die {}").await, &["\"shop\" failed", "may have run"]);
    shop.process.wait().await;
    assert_says(&failure(&chat, "!shop__count {}").await, &["refused", "was not run"]);
    let outcomes = [ToolOutcome::Unknown, ToolOutcome::Unknown, ToolOutcome::NotRun];
    assert_eq!(chat.outcomes().await, outcomes);
    for _ in 0..2 {
        shop.restart().await;
        assert_eq!(chat.ask("!shop__count {}").await, "1");
    }

    let command_timeout = Some(prost_types::Duration { seconds: 1, nanos: 0 });
    let limits = Some(Limits { command_timeout, ..Default::default() });
    stack.save_agent(Agent { limits, ..shop.agent() }).await;
    let hasty = with_vault(&stack, "b").await;
    assert_says(&failure(&hasty, "!shop__change {}").await, &["within 1s", "may have run"]);
    assert_eq!(hasty.outcomes().await, [ToolOutcome::Unknown]);
}

async fn an_interrupt_is_passed_on_to_the_server(revision: &str) {
    let (shop, _stack, chat) = start(revision).await;
    chat.send("!shop__change {}").await;
    shop.called(1).await;
    assert_eq!(chat.interrupt().await.unwrap().stop_reason(), StopReason::Interrupted);
    assert_eq!(chat.outcomes().await, [ToolOutcome::CancelUnconfirmed]);
    eventually("the server to hear of it", async || shop.read("cancelled")).await;
}

async fn after_a_crash_only_a_read_only_call_is_sent_again(revision: &str) {
    let (shop, mut stack, chat) = start(revision).await;
    chat.send("!shop__change {}").await;
    shop.called(1).await;
    stack.berth.restart().await;
    assert_says(&chat.turn(1).await.output, &["outcome is unknown"]);
    assert_eq!(shop.read("calls").unwrap(), "x");

    chat.send("!shop__look {}").await;
    shop.called(2).await;
    stack.berth.restart().await;
    shop.called(3).await;
    shop.write("open", "");
    assert_eq!(chat.turn(2).await.output, "through");
    assert_eq!(chat.outcomes().await, [ToolOutcome::Unknown, ToolOutcome::Ran]);
}
