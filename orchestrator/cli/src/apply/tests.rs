//! How `berth apply` reads files, and the errors that it reports.

use prost_reflect::{Kind, MessageDescriptor};
use serde_json::{Value, json};

use super::*;

fn parsed(text: &str) -> Result<Value, String> {
    let text = input::text(text.as_bytes(), 1).unwrap();
    let last = read("f", &text).map_err(|error| error.to_string())?.pop().unwrap();
    Ok(match last.resource {
        Resource::Agent(agent) => schema::json(&*agent, Unset::Hidden).unwrap(),
        Resource::Pack(pack) => schema::json(&*pack, Unset::Hidden).unwrap(),
        Resource::Environment(environment) => schema::json(&*environment, Unset::Hidden).unwrap(),
    })
}

#[test]
fn each_scalar_is_parsed_by_its_fields_type() {
    let file = "environment_id: 007
resources: {memory_bytes: 512MiB, diskBytes: 1.5 GB, cpus: .5, processes: 1_000}
variables: {ZIP: 010, DEBUG: no, VERSION: 1.10}
network:
  mode: limited
setup:
  script: |
    one
    two
";
    let expected = json!({
        "environment_id": "007",
        "resources": {"memory_bytes": 512 << 20, "disk_bytes": 1_500_000_000, "cpus": 0.5, "processes": 1000},
        "variables": {"ZIP": "010", "DEBUG": "no", "VERSION": "1.10"},
        "network": {"mode": "NETWORK_MODE_LIMITED"},
        "setup": {"script": "one\ntwo\n"},
    });
    assert_eq!(parsed(file), Ok(expected.clone()));
    assert_eq!(parsed(&format!("\u{feff}{}", file.replace('\n', "\r\n"))), Ok(expected.clone()));
    assert_eq!(parsed(&expected.to_string()), Ok(expected));
}

#[test]
fn documents_may_share_settings_and_hold_json_as_yaml() {
    let file = "- agent_id: a
  limits: &limits {max_steps: 3, turn_timeout: 1m30.5s}
- agent_id: b
  toolset:
  limits: {max_steps: 0, <<: *limits}
  model: {extra_json: {seed: 7, stop: ['7', END], store: False}}
";
    let expected = json!({
        "agent_id": "b",
        "toolset": {},
        "limits": {"max_steps": 0, "turn_timeout": "90.500s"},
        "model": {"extra_json": r#"{"seed":7,"stop":["7","END"],"store":false}"#},
    });
    assert_eq!(parsed(file), Ok(expected));
}

#[test]
fn an_error_has_its_line_its_field_and_a_hint() {
    for (rest, expected) in [
        ("system_promt: x", "f:2: system_promt: unknown field; did you mean `system_prompt`?"),
        ("max_steps: 3", "f:2: max_steps: unknown field; it belongs under `limits`"),
        ("toolset:\n  x: 1", "f:3: toolset.x: unknown field; the choices are default_enabled, "),
        ("model: a/b", "f:2: model: expected a mapping with some of: name, "),
        ("limits:\n  turn_timeout: 30", "f:3: limits.turn_timeout: expected a time such as 90s"),
        ("limits: {max_steps: 2.5}", "f:2: limits.max_steps: expected a whole number"),
        ("model:\n  top_p: 0,5", "f:3: model.top_p: expected a number such as 0.5, not `0,5`"),
        ("toolset: {overrides: bash}", "f:2: toolset.overrides: expected a list"),
        ("toolset:\n  overrides:\n  - enabled: 2", "f:4: toolset.overrides[0].enabled: expected"),
        ("agent_id: b", "f:2: `agent_id` is set twice; keep one, or put ---"),
        (
            "mcp_servers: [{url: a, command: b}]",
            "mcp_servers[0].command: cannot be set beside `url`",
        ),
        ("output_schema: {}\noutput_schema_json: {}", "f:3: output_schema_json: is set twice"),
        ("description: {{x}}", "f:2: a key must be text; quote anything that has {{ }} in it"),
        ("limits: {<<: 1}", "f:2: `<<` takes a mapping or a list of them"),
        ("agentId: b", "f:2: agent_id: is set twice"),
        ("description: a: b", "f:2: not YAML: "),
        ("description:\u{a0}x\nlimits: {}", "line 2 has a no-break space"),
        ("limits:\n\u{a0}\u{a0}max_steps: 1", "f:3: line 3 has a no-break space"),
        ("```", "f:2: remove the Markdown fence"),
        ("description: !env X", "f:2: the tag !env means nothing here"),
        ("---\nname: b", "f:3: a definition needs `agent_id: NAME` or `environment_id: NAME`"),
        ("---\nenvironment_id: e\nnetwork: {mode: limted}", "f:4: network.mode: `limted` is unk"),
        ("---\nenvironment_id: e\nvariables:\n  A:\n", "f:5: variables.A: has no value"),
        ("---\nenvironment_id: e\nresources: {memory_bytes: 512m}", "f:4: resources.memory_bytes"),
    ] {
        let error = parsed(&format!("agent_id: a\n{rest}")).unwrap_err();
        assert!(error.contains(expected), "{rest}\n{error}");
    }
    assert!(parsed("# nothing\n---\n").unwrap_err().starts_with("f defines nothing"));
}

#[test]
fn tools_and_policies_have_short_forms() {
    let file = "agent_id: a
code_mode: off
client_tools: [{name: t, input_schema: {required: [id]}}]
policies:
  careful: {default_action: ask}
hooks: [{points: [before_tool]}]
";
    let expected = json!({
        "agent_id": "a",
        "code_mode": "CODE_MODE_OFF",
        "client_tools": [{"name": "t", "input_schema_json": r#"{"required":["id"]}"#}],
        "policies": {"careful": {"default_action": "POLICY_ACTION_ASK"}},
        "hooks": [{"points": ["HOOK_POINT_BEFORE_TOOL"]}],
    });
    assert_eq!(parsed(file), Ok(expected));
}

#[test]
fn aliases_and_nesting_are_bounded() {
    let chain = |item: fn(usize) -> String| {
        let links = (1..200).map(|n| format!("- &a{n} [{}]\n", item(n - 1)));
        parsed(&format!("- &a0 x\n{}", links.collect::<String>())).unwrap_err()
    };
    assert!(chain(|n| format!("*a{n}, ").repeat(9)).contains("expands past the limit"));
    assert!(chain(|n| format!("*a{n}")).contains("deeper than the limit"));
    assert!(parsed(&"- ".repeat(100_000)).unwrap_err().contains("deeper than the limit"));
    assert!(parsed("&a [*a]").unwrap_err().contains("inside its anchor"));
}

#[test]
fn every_field_of_the_api_can_be_set_from_a_file() {
    fn check(message: &MessageDescriptor) {
        for field in message.fields() {
            match field.kind() {
                // A roster holds agents.
                Kind::Message(inner) if inner.name() == "Agent" => {}
                Kind::Message(inner) if inner.package_name() != "google.protobuf" => check(&inner),
                _ => assert_ne!(
                    scalars::parse(&field, "1").err(),
                    Some(error::FieldProblem::UnsupportedType),
                    "{}",
                    field.full_name()
                ),
            }
        }
    }
    for name in ["Agent", "Environment"] {
        check(&schema::descriptor(name).unwrap());
    }
}
