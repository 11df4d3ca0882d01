//! Tests API keys, roles, tenants, quotas and rate limits, all changed while the server runs.

use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::*;
use berth_tests::{Launch, Service, eventually, reason, run};

use super::Stack;
use super::inbox::waiting;

/// Runs an operator's command on the server's database.
pub fn operate(berth: &Service, command: &str) -> String {
    let database = berth.flag("database").unwrap();
    run(berth.sibling().args(command.split(' ')).args(["--database", database]))
}

pub fn create_key(berth: &Service, tenant: &str, role: &str) -> String {
    operate(berth, &format!("keys create --tenant {tenant} --role {role}"))
}

pub fn revoke(berth: &Service, key: &str) {
    operate(berth, &format!("keys revoke {}", key.split('_').nth(1).unwrap()));
}

#[tokio::test]
async fn the_first_key_turns_on_authentication_and_revoking_it_ends_its_streams_but_leaves_it_on() {
    let stack = Stack::start().await;
    let anonymous = stack.chat("a").create().await;
    let early = anonymous.watch(0).await;
    let key = create_key(&stack.berth, "default", "run");
    assert_eq!(reason(anonymous.try_get().await), "API_KEY_REQUIRED");
    assert_eq!(reason(early.end().await), "API_KEY_REQUIRED");
    let chat = anonymous.clone().with_key(&key);
    chat.ask("Hi").await;

    let watcher = chat.watch(0).await;
    revoke(&stack.berth, &key);
    for refused in [chat.try_get().await, anonymous.try_get().await] {
        assert_eq!(reason(refused), "API_KEY_REQUIRED");
    }
    assert_eq!(reason(watcher.end().await), "API_KEY_REQUIRED");

    let secret = key.rsplit('_').next().unwrap();
    let listed = operate(&stack.berth, "keys list");
    assert!(listed.contains("revoked") && !listed.contains(secret), "{listed}");
    assert!(!stack.berth.logs().contains(secret));
    for file in std::fs::read_dir(stack.berth.data_dir()).unwrap() {
        let stored = std::fs::read(file.unwrap().path()).unwrap();
        assert!(!String::from_utf8_lossy(&stored).contains(secret));
    }
}

#[tokio::test]
async fn require_keys_turns_on_authentication_for_a_server_with_no_keys() {
    let berth = Launch::orchestrator_alone().switch("require-keys").start().await;
    assert_eq!(reason(super::Chat::new(&berth, "a").try_create().await), "API_KEY_REQUIRED");
}

#[tokio::test]
async fn each_role_has_the_permissions_of_the_one_below_and_more() {
    let stack = Stack::start().await;
    stack.chat("a").create().await;
    let mut allowed = Vec::new();
    for role in ["read", "run", "admin"] {
        let chat = stack.chat("a").with_key(&create_key(&stack.berth, "default", role));
        let agent = Some(Agent { agent_id: "new".into(), ..Default::default() });
        let mut agents = AgentServiceClient::new(chat.channel());
        let results = [
            chat.try_get().await.map(drop),
            chat.run("Hi").await.map(drop),
            agents.create_agent(CreateAgentRequest { agent }).await.map(drop),
        ];
        allowed.push(results.map(|result| result.is_ok() || reason(result) != "ROLE_TOO_LOW"));
    }
    assert_eq!(allowed, [[true, false, false], [true, true, false], [true, true, true]]);
}

#[tokio::test]
async fn two_tenants_choose_the_same_ids_and_share_nothing() {
    let stack = Stack::start().await;
    let chats = ["red", "blue"].map(|tenant| {
        (tenant, stack.chat("same").with_key(&create_key(&stack.berth, tenant, "run")))
    });
    for (tenant, chat) in &chats {
        let answer = chat.run_as("same", &format!("$ echo {tenant} >> f; cat f")).await.unwrap();
        assert_eq!((&*answer.output, answer.turn), (*tenant, 1));
    }
    let [(_, red), (_, blue)] = &chats;
    let turns = blue.client().stream_turns(StreamTurnsRequest::default()).await;
    let first = turns.unwrap().into_inner().message().await.unwrap().unwrap();
    assert_eq!(first.result.unwrap().output, "blue");
    red.delete().await;
    assert_eq!(blue.download("f").await.unwrap(), b"blue\n");
}

#[tokio::test]
async fn quotas_bound_one_tenants_sessions_and_turns() {
    let (stack, busy, barrier) = waiting(|launch| launch).await;
    operate(&stack.berth, "tenants set default --max-sessions 2");
    operate(&stack.berth, "tenants set default --max-running-sessions 1");
    let second = stack.chat("b").create().await;
    assert_eq!(reason(stack.chat("c").try_create().await), "QUOTA_EXCEEDED");
    assert_eq!(reason(second.run("Hi").await), "QUOTA_EXCEEDED");
    busy.send("A running session may queue more").await;

    barrier.release();
    busy.turn(2).await;
    second.ask("Hi").await;
    second.delete().await;
    stack.chat("c").create().await;
    stack.chat("d").with_key(&create_key(&stack.berth, "other", "run")).ask("Hi").await;
}

#[tokio::test]
async fn a_rate_limit_slows_one_tenant_until_it_is_lifted() {
    let stack = Stack::start().await;
    let [slow, other] = ["slow", "other"].map(|tenant| create_key(&stack.berth, tenant, "run"));
    let slow = stack.chat("a").with_key(&slow).create().await;
    let other = stack.chat("a").with_key(&other).create().await;
    operate(&stack.berth, "tenants set slow --requests-per-second 1");
    let refusal = eventually("a refusal", async || slow.try_get().await.err()).await;
    assert_eq!(reason::<()>(Err(refusal)), "RATE_LIMITED");
    for _ in 0..10 {
        other.get().await;
    }
    operate(&stack.berth, "tenants set slow --requests-per-second 0");
    for _ in 0..10 {
        slow.get().await;
    }
}
