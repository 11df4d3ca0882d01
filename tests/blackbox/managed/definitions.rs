//! Tests agents, environments and skills.

use berth_api::sandbox::v1::Setup;
use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::environment_service_client::EnvironmentServiceClient;
use berth_api::v1::mcp_server::Transport;
use berth_api::v1::*;
use berth_tests::{Launch, Postgres};

use super::run_sdk;
use crate::sessions::Stack;

#[tokio::test]
async fn definitions_are_kept_in_sqlite() {
    let mut berth = Launch::orchestrator_alone().start().await;
    run_sdk(&mut berth, "definitions.resources", &[]).await;
    run_sdk(&mut berth, "skills.sizes", &[]).await;
}

#[tokio::test]
async fn definitions_are_kept_in_postgres() {
    let postgres = Postgres::start().await;
    let mut berth = Launch::orchestrator_alone().flag("database", postgres.url()).start().await;
    run_sdk(&mut berth, "definitions.resources", &[]).await;
}

#[tokio::test]
async fn an_update_keeps_what_only_grpc_can_set() {
    let mut stack = Stack::start().await;
    let pinned = ToolOverride {
        name: "bash".into(),
        max_arguments: [("timeout_ms".into(), 5000.0)].into(),
        ..Default::default()
    };
    let transport = Some(Transport::Command("serve".into()));
    let before = stack
        .save_agent(Agent {
            agent_id: "native".into(),
            model: Some(ModelSettings {
                name: "claude-sonnet-5-6".into(),
                context_window: Some(9000),
                ..Default::default()
            }),
            toolset: Some(Toolset { overrides: vec![pinned.clone()], ..Default::default() }),
            mcp_servers: vec![McpServer { name: "notes".into(), transport, ..Default::default() }],
            language: "German".into(),
            ..Default::default()
        })
        .await;
    assert_eq!(before.model.as_ref().unwrap().name, "anthropic/claude-sonnet-5-6");
    let setup = Setup { script: "true".into(), ..Default::default() };
    let environment = Environment {
        environment_id: "native".into(),
        setup: Some(setup.clone()),
        ..Default::default()
    };
    stack.save_environment(environment).await;

    run_sdk(&mut stack.berth, "definitions.change_native", &[]).await;

    let request = GetAgentRequest { agent_id: "native".into(), version: 0 };
    let after = AgentServiceClient::new(stack.berth.channel()).get_agent(request).await;
    let after = after.unwrap().into_inner().agent.unwrap();
    let overrides = after.toolset.clone().unwrap().overrides;
    assert_eq!(overrides[0], ToolOverride { requires_approval: Some(true), ..pinned });
    let enabled = |name: &str| overrides.iter().find(|it| it.name == name).unwrap().enabled();
    assert_eq!([enabled("python"), enabled("todo_write")], [false, true]);
    let toolset = before.toolset.clone();
    assert_eq!(Agent { version: 1, update_time: before.update_time, toolset, ..after }, before);

    let request = GetEnvironmentRequest { environment_id: "native".into(), version: 0 };
    let after = EnvironmentServiceClient::new(stack.berth.channel()).get_environment(request).await;
    let after = after.unwrap().into_inner().environment.unwrap();
    assert_eq!(
        (after.network, after.setup),
        (None, Some(Setup { pip: vec!["six".into()], ..setup }))
    );
}

#[tokio::test]
async fn an_agent_gets_its_model_and_only_the_tools_that_it_enables() {
    let mut stack = Stack::start().await;
    run_sdk(&mut stack.berth, "agents.permissions", &[]).await;
    let request = stack.model.last_request();
    assert_eq!(request.tools, ["bash", "read", "edit", "glob", "grep"]);
    assert_eq!(request.json["model"], "claude-sonnet-5-6");
    assert_eq!(request.json["output_config"]["effort"], "low");
    run_sdk(&mut stack.berth, "agents.archiving", &[]).await;
    run_sdk(&mut stack.berth, "skills.loading", &[]).await;
}

#[tokio::test]
async fn a_coordinator_starts_the_agents_of_its_roster() {
    run_sdk(&mut Stack::start().await.berth, "agents.rosters", &[]).await;
}
