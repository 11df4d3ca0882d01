//! Tests the limits on agents, environments and packs.

use berth_tests::Launch;
use serde_json::{Value, json};

use crate::client::Client;
use crate::rows::*;
use crate::skills::{MANIFEST, zip};
use crate::tally::Tally;
use crate::{DAY, KIB};

/// How many bytes the id "a" adds to a definition's size.
const ID: usize = 3;

async fn check(method: &str, request: Value, rows: impl IntoIterator<Item = Row>) {
    let berth = Launch::orchestrator_alone().start().await;
    Tally::default().fields(&Client::orchestrator(&berth), method, request, rows).await;
}

async fn check_agent(agent: Value, rows: impl IntoIterator<Item = Row>) {
    let agent = with(&agent, "agent_id", json!("a"));
    check("UpdateAgent", json!({ "agent": agent, "allow_missing": true }), rows).await;
}

pub fn tools(count: usize) -> Value {
    list(count, |name| json!({ "name": name }))
}

pub fn schema(bytes: usize) -> Value {
    padded(r#"{"type":"object","title":""#, bytes, r#""}"#).into()
}

/// Each of the 199 references expands to 1,000 parts.
fn schema_of_parts(parts: usize) -> Value {
    let schema = json!({
        "$defs": { "a": { "examples": vec![0; 996] } },
        "allOf": vec![json!({ "$ref": "#/$defs/a" }); 199],
        "examples": vec![0; parts - 199_003],
    });
    schema.to_string().into()
}

fn schema_of_levels(levels: usize) -> Value {
    let link = |to: usize| json!({ "$ref": format!("#/$defs/{to}") });
    let chain = (1..levels).map(|level| (level.to_string(), link(level + 1)));
    let definitions = chain.chain([(levels.to_string(), json!({}))]).collect();
    with(&link(1), "$defs", definitions).to_string().into()
}

fn servers(count: usize) -> Value {
    list(count, |name| json!({ "name": name, "command": "true" }))
}

fn skills(count: usize) -> Value {
    list(count, |name| json!({ "skill_id": name }))
}

fn guardrails(count: usize) -> Value {
    list(count, |name| json!({ "pattern": name }))
}

fn hooks(count: usize) -> Value {
    let points = ["HOOK_POINT_INPUT"];
    list(count, |name| json!({ "name": name, "url": "http://hook.test", "points": points }))
}

fn rules(count: usize) -> Value {
    list(count, |name| json!({ "pattern": name, "action": "POLICY_ACTION_DENY" }))
}

fn steering(count: usize) -> Value {
    list(count, |name| json!({ "text": name, "consecutive_errors": 1 }))
}

/// Six variables, whose names and values add up to `bytes`.
pub fn variables(bytes: usize) -> Value {
    let sizes = [100 * KIB; 5].into_iter().chain([bytes - 500 * KIB]);
    ('A'..).zip(sizes).map(|(name, size)| (name, x(size - 1))).collect()
}

#[tokio::test]
async fn an_agents_settings_are_limited() {
    let extra = |n| padded(r#"{"a":""#, payload(n), r#""}"#).into();
    let rows = [
        most("agent.agent_id", 64, text),
        most("agent.system_prompt", 512 * KIB, |n| text(payload(n - ID))).naming("agent"),
        most("agent.display_name", KIB, text),
        most("agent.labels", 64, map),
        most("agent.language", 64, text),
        most("agent.model.name", 512, |n| padded("anthropic/", n, "").into()),
        most("agent.model.reasoning_effort", 32, text),
        most("agent.model.extra_json", 64 * KIB, extra).naming("agent.model"),
        highest("agent.model.temperature", 2.0),
        highest("agent.model.top_p", 1.0),
        highest("agent.model.prices.input", 1e12).naming("agent.model.prices"),
        most("agent.fallback_models", 8, |n| {
            list(n, |name| json!({ "name": format!("anthropic/{name}") }))
        }),
        most("agent.compaction.instructions", 64 * KIB, text),
        most("agent.compaction.keep_tokens", 10_000_000, number),
        most("agent.memory.recall_limit", 50, number),
        most("agent.skills", 256, skills),
        most("agent.pack_ids", 16, names),
        least("agent.limits.max_steps", 1, number),
        most("agent.limits.max_steps", 100_000, number),
        least("agent.limits.max_tool_calls", 1, number),
        most("agent.limits.max_tool_calls", 1_000_000, number),
        least("agent.limits.max_tool_result_characters", 100, number),
        most("agent.limits.max_tool_result_characters", 500_000, number),
        most("agent.limits.max_model_retries", 100, number),
        most("agent.limits.max_output_retries", 100, number),
        least("agent.limits.max_repeats", 2, number),
        most("agent.limits.max_repeats", 10, number),
        most("agent.limits.max_follow_ups", 10, number),
        most("agent.limits.max_thread_depth", 8, number),
        most("agent.limits.max_threads", 100, number),
        lowest("agent.limits.max_cost", 1e-6),
        highest("agent.limits.max_cost", 1e12),
        most("agent.limits.turn_timeout", 30 * DAY, seconds).stated("30d"),
        most("agent.limits.thread_timeout", 30 * DAY, seconds).stated("30d"),
        most("agent.limits.command_timeout", DAY, seconds).stated("1d"),
        most("agent.limits.cell_yield_time", DAY, seconds).stated("1d"),
    ];
    check_agent(json!({}), rows).await;
}

#[tokio::test]
async fn an_agents_tools_and_controls_are_limited() {
    let agent = json!({
        "client_tools": tools(1), "mcp_servers": servers(1), "hooks": hooks(1),
        "input_guardrails": guardrails(1), "steering_rules": steering(1),
    });
    let overrides = |n| list(n, |name| json!({ "name": format!("n0__{name}") }));
    let rows = [
        most("agent.client_tools", 256, tools),
        most("agent.client_tools[0].input_schema_json", 64 * KIB, schema),
        most("agent.toolset.overrides", 256, overrides),
        most("agent.mcp_servers", 32, servers),
        most("agent.mcp_servers[0].name", 24, text),
        most("agent.policies.default.rules", 256, rules),
        most("agent.input_guardrails", 256, guardrails),
        most("agent.output_guardrails", 256, guardrails),
        most("agent.input_guardrails[0].pattern", 4 * KIB, text),
        // The compiled size is the regex crate's own measure, so these are only near the limit.
        Row::new("agent.input_guardrails[0].pattern", 4 << 20, json!(r"\w{60}"), json!(r"\w{120}")),
        most("agent.steering_rules", 256, steering),
        most("agent.steering_rules[0].consecutive_errors", 10_000, number),
        most("agent.hooks", 16, hooks),
        most("agent.hooks[0].timeout", 600, seconds).stated("10m"),
        most("agent.output_schema_json", 64 * KIB, schema),
        most("agent.output_schema_json", 200_000, schema_of_parts),
        most("agent.output_schema_json", 512, schema_of_levels),
    ];
    check_agent(agent, rows).await;
}

/// The sandbox service checks a sandbox's spec with the same code.
#[tokio::test]
async fn an_environment_is_limited() {
    let request = json!({ "environment": { "environment_id": "a" }, "allow_missing": true });
    let network = |n| json!({ "mode": "NETWORK_MODE_LIMITED", "allowed_hosts": names(n) });
    let rows = [
        most("environment.description", 512 * KIB, |n| text(payload(n - ID))).naming("environment"),
        most("environment.image", 512, text),
        most("environment.user", 128, text),
        most("environment.workdir", KIB, |n| folder(n).into()),
        least("environment.resources.memory_bytes", 32 << 20, number),
        most("environment.resources.memory_bytes", 16 << 40, number),
        lowest("environment.resources.cpus", 0.01),
        highest("environment.resources.cpus", 1_024.0),
        least("environment.resources.processes", 16, number),
        most("environment.resources.processes", 1_048_576, number),
        least("environment.resources.disk_bytes", 1 << 20, number),
        most("environment.resources.disk_bytes", 256 << 40, number),
        most("environment.variables", 1_024, map),
        most("environment.variables.A", 100 * KIB, |n| text(n - 1))
            .naming(r#"environment.variables["A"]"#),
        most("environment.network", 1_024, network).naming("environment.network.allowed_hosts"),
        most("environment.setup.apt", 1_024, names),
        most("environment.setup.pip", 1_024, names),
        most("environment.setup.npm", 1_024, names),
        most("environment.setup.cargo", 1_024, names),
        most("environment.setup.gem", 1_024, names),
        most("environment.setup.go", 1_024, names),
        most("environment.display_name", KIB, text),
        most("environment.setup.apt", KIB, |n| json!([x(n)])).naming("environment.setup.apt[0]"),
        most("environment.setup.pip", KIB, |n| json!([x(n)])).naming("environment.setup.pip[0]"),
        most("environment.setup.script", 100 * KIB, text),
    ];
    check("UpdateEnvironment", request, rows).await;
}

#[tokio::test]
async fn a_roster_and_a_skills_display_name_are_limited() {
    let berth = Launch::orchestrator_alone().start().await;
    let (client, mut tally) = (Client::orchestrator(&berth), Tally::default());
    let members: fn(usize) -> Value = |n| list(n, |name| json!({ "agent_id": name }));
    for agent in members(21).as_array().unwrap() {
        client.call("CreateAgent", json!({ "agent": agent })).await.unwrap();
    }
    let request = json!({ "agent": { "agent_id": "lead" } });
    tally
        .fields(&client, "CreateAgent", request, [most("agent.roster.members", 20, members)])
        .await;
    let request = json!({ "archive": base64(&zip(MANIFEST, [])) });
    tally.fields(&client, "UploadSkill", request, [most("display_name", KIB, text)]).await;
}

#[tokio::test]
async fn a_pack_is_limited() {
    let rows = [
        most("pack.knowledge", 512 * KIB, |n| text(payload(n - ID))).naming("pack"),
        most("pack.skills", 256, skills),
        most("pack.builtin_tools", 256, |n| json!(vec!["bash"; n])),
        most("pack.client_tools", 256, tools),
        most("pack.mcp_servers", 32, servers),
        most("pack.requirements.hosts", 256, names),
        most("pack.requirements.apt", 256, names),
        most("pack.requirements.pip", 256, names),
        most("pack.requirements.variables", 256, names),
    ];
    check("SavePack", json!({ "pack": { "pack_id": "a" } }), rows).await;
}
