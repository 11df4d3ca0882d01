//! Tests the versioning of agents and environments, and what a session takes from them.

use berth_api::sandbox::v1::Resources;
use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::environment_service_client::EnvironmentServiceClient;
use berth_api::v1::*;
use berth_tests::{docker, reason};

use super::Stack;

fn poet(system_prompt: &str) -> Agent {
    Agent { agent_id: "poet".into(), system_prompt: system_prompt.into(), ..Default::default() }
}

#[tokio::test]
async fn each_change_to_an_agent_is_a_new_version() {
    let stack = Stack::start().await;
    let agents = || AgentServiceClient::new(stack.berth.channel());
    let create = async |agent| {
        let created = agents().create_agent(CreateAgentRequest { agent: Some(agent) }).await;
        created.map(|created| created.into_inner().agent.unwrap())
    };
    let update = async |agent| {
        agents().update_agent(UpdateAgentRequest { agent: Some(agent), ..Default::default() }).await
    };
    let get = async |version| {
        let found = agents().get_agent(GetAgentRequest { agent_id: "poet".into(), version }).await;
        found.map(|found| found.into_inner().agent.unwrap())
    };
    assert_eq!(reason(update(poet("Rhyme")).await), "AGENT_NOT_FOUND");
    let first = create(poet("Rhyme")).await.unwrap();
    assert_eq!(create(poet("Rhyme")).await.unwrap(), first);
    assert_eq!(reason(create(poet("Scan")).await), "AGENT_EXISTS");

    let second = stack.save_agent(poet("Scan")).await;
    assert_eq!([first.version, second.version], [1, 2]);
    assert_eq!(stack.save_agent(poet("Scan")).await, second);
    assert_eq!(reason(update(Agent { version: 1, ..poet("Stale") }).await), "VERSION_CONFLICT");
    assert_eq!([get(1).await.unwrap(), get(0).await.unwrap()], [first, second]);
    assert_eq!(reason(get(3).await), "AGENT_NOT_FOUND");

    stack.save_agent(Agent { agent_id: "a".into(), ..Default::default() }).await;
    let (mut listed, mut page_token) = (Vec::new(), String::new());
    while listed.is_empty() || !page_token.is_empty() {
        let page = agents()
            .list_agents(ListAgentsRequest { page_size: 1, page_token, ..Default::default() })
            .await;
        let page = page.unwrap().into_inner();
        listed.extend(
            page.agents.iter().map(|agent| format!("{} {}", agent.agent_id, agent.version)),
        );
        page_token = page.next_page_token;
    }
    assert_eq!(listed, ["default 0", "a 1", "poet 2"]);

    agents().delete_agent(DeleteAgentRequest { agent_id: "poet".into() }).await.unwrap();
    assert_eq!(reason(get(1).await), "AGENT_NOT_FOUND");
}

#[tokio::test]
async fn a_session_keeps_its_agents_version_and_a_turn_may_override_the_model() {
    let stack = Stack::start().await;
    let toolset = Toolset {
        default_enabled: Some(false),
        overrides: vec![ToolOverride {
            name: "grep".into(),
            enabled: Some(true),
            ..Default::default()
        }],
        ..Default::default()
    };
    let limit =
        |tokens| Some(ModelSettings { max_output_tokens: Some(tokens), ..Default::default() });
    stack.save_agent(Agent { toolset: Some(toolset), model: limit(111), ..poet("Rhyme") }).await;
    let task = RunTaskRequest { task: "Hi".into(), agent_id: "poet".into(), ..Default::default() };
    let sent = async |session: &str, request| {
        stack.chat(session).run_with(request).await.unwrap();
        stack.model.last_request()
    };
    let first = sent("old", task.clone()).await;
    assert!(first.system.ends_with("Rhyme") && first.tools == ["grep"], "{first:?}");

    stack.save_agent(poet("Scan")).await;
    let overridden = sent("old", RunTaskRequest { model: limit(222), ..task.clone() }).await;
    let after = sent("old", task.clone()).await;
    assert_eq!([&overridden.json["max_tokens"], &after.json["max_tokens"]], [222, 111]);
    assert_eq!(after.system, first.system);

    let new = sent("new", task.clone()).await;
    assert!(new.system == "Scan" && new.tools.is_empty(), "{new:?}");
    let earlier = RunTaskRequest { agent_version: 1, ..task };
    assert_eq!(sent("earlier", earlier.clone()).await.system, first.system);
    assert_eq!(reason(stack.chat("new").run_with(earlier).await), "SESSION_PINNED");
}

#[tokio::test]
async fn a_sandbox_is_made_from_the_environment_that_its_session_began_with() {
    let stack = Stack::start().await;
    let small = Environment {
        environment_id: "small".into(),
        resources: Some(Resources { memory_bytes: 200 << 20, processes: 64, ..Default::default() }),
        variables: [("GREETING".into(), "a 'b' $c".into())].into(),
        ..Default::default()
    };
    stack.save_environment(small).await;
    let chat = stack.chat("a");
    let (task, environment_id) = ("Hi".into(), "small".into());
    let request = RunTaskRequest { task, environment_id, ..Default::default() };
    chat.run_with(request.clone()).await.unwrap();

    let delete = DeleteEnvironmentRequest { environment_id: "small".into() };
    EnvironmentServiceClient::new(stack.berth.channel()).delete_environment(delete).await.unwrap();
    assert_eq!(chat.ask("$ echo $GREETING").await, "a 'b' $c");
    let format = "--format={{.HostConfig.Memory}} {{.HostConfig.NetworkMode}}";
    let container = docker(&["inspect", format, &stack.sandbox.containers()[0]]);
    assert_eq!(container, format!("{} none", 200 << 20));
    assert_eq!(reason(stack.chat("b").run_with(request).await), "ENVIRONMENT_NOT_FOUND");
}
