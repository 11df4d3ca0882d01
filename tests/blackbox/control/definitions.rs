//! Tests the validation of an agent when it is saved, and that the agents in the docs are valid.

use berth_api::v1::agent_service_client::AgentServiceClient;
use berth_api::v1::*;
use berth_shared::status;
use berth_tests::{Launch, command, repository};

use super::{agent, rule, with_rules};

#[tokio::test]
async fn a_bad_schema_pattern_or_name_is_refused_with_its_field() {
    let berth = Launch::orchestrator_alone().start().await;
    let tool = |name: &str, schema: &str| {
        let tool = ClientTool {
            name: name.into(),
            input_schema_json: schema.into(),
            ..Default::default()
        };
        Agent { client_tools: vec![tool], ..agent() }
    };
    let misnamed = Toolset {
        overrides: vec![ToolOverride { name: "bsah".into(), ..Default::default() }],
        ..Default::default()
    };
    let hook = Hook { name: "h".into(), url: "localhost:1".into(), ..Default::default() };
    let bash = |pinned: &str, capped: &str| {
        let bash = ToolOverride {
            name: "bash".into(),
            pinned_arguments_json: pinned.into(),
            max_arguments: [(capped.into(), 1.0)].into(),
            ..Default::default()
        };
        Agent { toolset: Some(Toolset { overrides: vec![bash], ..Default::default() }), ..agent() }
    };
    let on_cmd = PolicyRule { argument: "cmd".into(), ..rule("bash", "rm", PolicyAction::Deny) };
    for (agent, field) in [
        (bash("[]", "timeout_ms"), "toolset.overrides[0].pinned_arguments_json"),
        (bash(r#"{"cmd":"ls"}"#, "timeout_ms"), "toolset.overrides[0].pinned_arguments_json"),
        (bash("", "timeout"), "toolset.overrides[0].max_arguments.timeout"),
        (with_rules([on_cmd]), "policies.default.rules[0].argument"),
        (with_rules([rule("Bash", "rm", PolicyAction::Deny)]), "policies.default.rules[0].tool"),
        (tool("a b", ""), "client_tools[0].name"),
        (tool("bash", ""), "client_tools[0].name"),
        (tool("t", "{"), "client_tools[0].input_schema_json"),
        (tool("t", r#"{"type":"array"}"#), "client_tools[0].input_schema_json"),
        (
            tool("t", r#"{"type":"object","$ref":"other.json"}"#),
            "client_tools[0].input_schema_json",
        ),
        (Agent { output_schema_json: r#"{"type":7}"#.into(), ..agent() }, "output_schema_json"),
        (Agent { toolset: Some(misnamed), ..agent() }, "toolset.overrides[0].name"),
        (with_rules([rule("bash", "(", PolicyAction::Deny)]), "policies.default.rules[0].pattern"),
        (
            with_rules([rule("bash", "", PolicyAction::Unspecified)]),
            "policies.default.rules[0].action",
        ),
        (
            Agent { input_guardrails: vec![Guardrail::default()], ..agent() },
            "input_guardrails[0].pattern",
        ),
        (Agent { hooks: vec![hook], ..agent() }, "hooks[0].url"),
    ] {
        let refusal = AgentServiceClient::new(berth.channel())
            .create_agent(CreateAgentRequest { agent: Some(agent) })
            .await
            .unwrap_err();
        assert_eq!(status::field(&refusal), Some(format!("agent.{field}")), "{refusal}");
    }
}

#[tokio::test]
async fn the_agents_in_the_docs_apply() {
    let berth = Launch::orchestrator_alone().start().await;
    let file = tempfile::NamedTempFile::with_suffix(".yaml").unwrap();
    for page in ["docs/guides/tools.md", "docs/guides/control.md"] {
        let text = std::fs::read_to_string(repository().join(page)).unwrap();
        let agents = Vec::from_iter(
            text.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap()),
        );
        assert!(agents.len() > 2, "{page}");
        std::fs::write(&file, agents.join("---\n")).unwrap();
        let applied = command("berth")
            .args(["apply", "--server", &berth.url()])
            .arg(file.path())
            .output()
            .await
            .unwrap();
        assert!(applied.status.success(), "{page}: {}", String::from_utf8_lossy(&applied.stderr));
    }
}
