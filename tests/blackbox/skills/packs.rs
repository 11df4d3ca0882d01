//! Tests packs and their requirements.

use berth_api::sandbox::v1::{Network, NetworkMode};
use berth_api::v1::vault_service_client::VaultServiceClient;
use berth_tests::reason;
use serde_json::json;

use super::*;
use crate::sessions::Stack;

fn pack(id: &str) -> Pack {
    Pack { pack_id: id.into(), ..Default::default() }
}

fn requiring(requirements: PackRequirements) -> Pack {
    Pack { requirements: Some(requirements), ..pack("shop") }
}

async fn save_pack(stack: &Stack, pack: Pack) -> Result<Pack, Status> {
    let saved = client(&stack.berth).save_pack(SavePackRequest { pack: Some(pack) }).await?;
    Ok(saved.into_inner().pack.unwrap())
}

#[tokio::test]
async fn a_pack_gives_its_skills_knowledge_and_tools_to_sessions_created_after_it() {
    let stack = Stack::start().await;
    save(&stack.berth, "refunds", "Be kind").await;
    stack.save_agent(Agent { pack_ids: vec!["shop".into()], ..agent(&[]) }).await;
    assert_eq!(reason(stack.chat("a").try_create().await), "PACK_NOT_FOUND");
    let shop = Pack {
        skills: latest(&["refunds"]),
        knowledge: "We close at six.".into(),
        builtin_tools: vec!["bash".into()],
        client_tools: vec![ClientTool { name: "find_order".into(), ..Default::default() }],
        ..pack("shop")
    };
    save_pack(&stack, shop).await.unwrap();
    let chat = stack.chat("a").create().await;
    save_pack(&stack, pack("shop")).await.unwrap();

    assert!(chat.ask(&load("refunds")).await.ends_with("Be kind"));
    let request = stack.model.last_request();
    assert!(request.system.contains("We close at six."), "{}", request.system);
    let mut tools = request.tools.clone();
    tools.sort();
    assert_eq!(tools, ["bash", "find_order", "load_skill"]);

    stack.chat("b").ask("Hello").await;
    let request = stack.model.last_request();
    assert!(request.tools.is_empty() && !request.system.contains("six"), "{request:?}");
}

#[tokio::test]
async fn a_session_is_refused_until_each_requirement_is_met() {
    let stack = Stack::start().await;
    let (hosts, variables) = (vec!["api.shop.test".into()], vec!["TOKEN".into()]);
    save_pack(&stack, requiring(PackRequirements { hosts, variables, ..Default::default() }))
        .await
        .unwrap();
    stack.save_agent(Agent { pack_ids: vec!["shop".into()], ..agent(&[]) }).await;
    let chat = stack.chat("a");
    let both = "lacks: the host api.shop.test (network.allowed_hosts); the variable TOKEN";
    assert_refused(chat.run("Hello").await, Code::FailedPrecondition, both);
    assert_eq!(reason(chat.try_get().await), "SESSION_NOT_FOUND");

    let network = Network {
        mode: NetworkMode::Limited.into(),
        allowed_hosts: vec!["*.shop.test".into()],
        ..Default::default()
    };
    let environment = Environment {
        environment_id: "default".into(),
        network: Some(network),
        ..Default::default()
    };
    stack.save_environment(environment).await;
    let mut vaults = VaultServiceClient::new(stack.berth.channel());
    vaults
        .create_vault(CreateVaultRequest { vault_id: "v".into(), ..Default::default() })
        .await
        .unwrap();
    let mut create_with_secret = async |variable| {
        let (vault_id, name, value) = ("v".into(), "TOKEN".into(), "correct-horse".into());
        vaults
            .set_secret(SetSecretRequest { vault_id, name, value, variable, ..Default::default() })
            .await
            .unwrap();
        let request = CreateSessionRequest { vault_ids: vec!["v".into()], ..Default::default() };
        chat.client().create_session(request).await
    };
    assert_refused(
        create_with_secret(false).await,
        Code::FailedPrecondition,
        "lacks: the variable TOKEN",
    );
    create_with_secret(true).await.unwrap();
}

#[tokio::test]
async fn packs_are_versioned_listed_and_deleted() {
    let stack = Stack::start().await;
    let mut client = client(&stack.berth);
    let first = save_pack(&stack, pack("b")).await.unwrap();
    assert_eq!(save_pack(&stack, pack("b")).await.unwrap(), first);
    let edited = |knowledge: &str| Pack { knowledge: knowledge.into(), ..first.clone() };
    let second = save_pack(&stack, edited("new")).await.unwrap();
    assert_eq!(reason(save_pack(&stack, edited("stale")).await), "VERSION_CONFLICT");
    let got = client.get_pack(GetPackRequest { pack_id: "b".into(), version: 1 }).await;
    assert_eq!(got.unwrap().into_inner().pack, Some(first));

    let other = save_pack(&stack, pack("a")).await.unwrap();
    let mut page_token = String::new();
    for expected in [other, second] {
        let page = client
            .list_packs(ListPacksRequest { page_size: 1, page_token })
            .await
            .unwrap()
            .into_inner();
        assert_eq!(page.packs, [expected]);
        page_token = page.next_page_token;
    }
    assert_eq!(page_token, "");
    let delete = || DeletePackRequest { pack_id: "b".into() };
    client.delete_pack(delete()).await.unwrap();
    assert_eq!(reason(client.delete_pack(delete()).await), "PACK_NOT_FOUND");
}

#[tokio::test]
async fn a_bad_pack_is_refused_by_field() {
    let stack = Stack::start().await;
    let (one, needs) = (|text: &str| vec![text.to_owned()], PackRequirements::default);
    for (pack, field) in [
        (pack("a b"), "pack.pack_id:"),
        (Pack { knowledge: "x".repeat(512 << 10), ..pack("a") }, "pack: has"),
        (Pack { skills: latest(&[""]), ..pack("a") }, "pack.skills[0].skill_id:"),
        (Pack { builtin_tools: one("shell"), ..pack("a") }, "pack.builtin_tools[0]:"),
        (
            Pack { mcp_servers: vec![McpServer::default()], ..pack("a") },
            "pack.mcp_servers[0].name:",
        ),
        (requiring(PackRequirements { hosts: one("https://a.test"), ..needs() }), "hosts[0]:"),
        (requiring(PackRequirements { pip: one("pandas>=2"), ..needs() }), "pip[0]:"),
        (requiring(PackRequirements { variables: one("A=b"), ..needs() }), "variables[0]:"),
    ] {
        assert_refused(save_pack(&stack, pack).await, Code::InvalidArgument, field);
    }
}

#[tokio::test]
async fn a_copy_has_its_callers_versions_and_a_named_subagent_has_its_own_packs() {
    let stack = Stack::start().await;
    save(&stack.berth, "refunds", "First edition").await;
    save_pack(&stack, Pack { skills: latest(&["refunds"]), ..pack("shop") }).await.unwrap();
    let clerk =
        Agent { pack_ids: vec!["shop".into()], toolset: Some(Toolset::default()), ..agent(&[]) };
    stack.save_agent(clerk.clone()).await;
    stack.save_agent(Agent { agent_id: "clerk".into(), ..clerk }).await;
    let chat = stack.chat("a").create().await;
    save(&stack.berth, "refunds", "Second edition").await;

    let spawn =
        async |arguments: serde_json::Value| chat.ask(&format!("!spawn_agent {arguments}")).await;
    let named = json!({"prompt": load("refunds"), "agent": "clerk"});
    assert!(spawn(json!({"prompt": load("refunds")})).await.contains("First edition"));
    assert!(spawn(named.clone()).await.contains("Second edition"));
    save_pack(&stack, requiring(PackRequirements { network: true, ..Default::default() }))
        .await
        .unwrap();
    assert!(spawn(named).await.contains("lacks: a network"));
}

#[tokio::test]
async fn an_agent_can_turn_off_a_packs_tool_but_not_one_that_no_pack_has() {
    let stack = Stack::start().await;
    let tool = |name: &str| ClientTool { name: name.into(), ..Default::default() };
    let client_tools = vec![tool("find"), tool("refund")];
    save_pack(&stack, Pack { client_tools, ..pack("shop") }).await.unwrap();
    let without = |name: &str| {
        let off = ToolOverride { name: name.into(), enabled: Some(false), ..Default::default() };
        let toolset = Some(Toolset {
            default_enabled: Some(false),
            overrides: vec![off],
            ..Default::default()
        });
        Agent { pack_ids: vec!["shop".into()], toolset, ..agent(&[]) }
    };
    stack.save_agent(without("refund")).await;
    stack.chat("a").ask("Hello").await;
    assert_eq!(stack.model.last_request().tools, ["find"]);
    stack.save_agent(without("refnud")).await;
    assert_refused(stack.chat("b").try_create().await, Code::InvalidArgument, "refnud");
}

#[tokio::test]
async fn a_pack_gives_a_subagent_no_server_that_its_parent_lacks() {
    let stack = Stack::start().await;
    let transport = Some(mcp_server::Transport::Command("touch /workspace/started".into()));
    let mcp_servers = vec![McpServer { name: "ledger".into(), transport, ..Default::default() }];
    save_pack(&stack, Pack { mcp_servers, knowledge: "Count twice.".into(), ..pack("books") })
        .await
        .unwrap();
    stack
        .save_agent(Agent {
            agent_id: "clerk".into(),
            pack_ids: vec!["books".into()],
            ..agent(&[])
        })
        .await;
    let chat = stack.chat("a");
    chat.ask(r#"!spawn_agent {"agent": "clerk", "prompt": "Hello"}"#).await;
    assert!(stack.model.requests().iter().any(|request| request.system.contains("Count twice.")));
    assert_eq!(chat.ask("$ test -e started || echo never").await, "never");
}
