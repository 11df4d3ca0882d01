//! Each schedule's agent: a random mix of features.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::sandbox::v1::{Network, NetworkMode};
use berth_api::v1::mcp_server::Transport;
use berth_api::v1::{
    Agent, ClientTool, CodeMode, Compaction, Environment, Guardrail, Hook, HookPoint, Limits,
    McpServer, MemorySettings, ModelFacts, ModelSettings, Policy, PolicyAction, PolicyRule, Prices,
    SavePolicy, ToolOverride, Toolset,
};
use fastrand::Rng;

use crate::jobs::{FORBIDDEN, RISKY};
use crate::world::pick;

const HOOK_POINTS: [HookPoint; 8] = [
    HookPoint::Input,
    HookPoint::BeforeTool,
    HookPoint::AfterTool,
    HookPoint::Output,
    HookPoint::Completion,
    HookPoint::ModelCall,
    HookPoint::TurnEnded,
    HookPoint::Summary,
];

pub fn random(rng: &mut Rng) -> Agent {
    let ending =
        ToolOverride { name: "lookup".into(), ends_turn: rng.f64() < 0.1, ..Default::default() };
    let guardrail = Guardrail { pattern: FORBIDDEN.into(), ..Default::default() };
    let schema = (rng.f64() < 0.05).then(|| r#"{"type":"object"}"#.into());
    Agent {
        agent_id: "simulated".into(),
        toolset: Some(Toolset { overrides: vec![ending], ..Default::default() }),
        client_tools: vec![ClientTool { name: "lookup".into(), ..Default::default() }],
        mcp_servers: (rng.f64() < 0.2).then(|| mcp_server(rng)).into_iter().collect(),
        code_mode: if rng.f64() < 0.2 { CodeMode::Only } else { CodeMode::On }.into(),
        policies: [("default".into(), policy(rng))].into(),
        hooks: (0..pick(rng, [0, 0, 0, 1, 1, 2])).map(|index| hook(rng, index)).collect(),
        input_guardrails: (rng.f64() < 0.05).then(|| guardrail.clone()).into_iter().collect(),
        output_guardrails: (rng.f64() < 0.05).then_some(guardrail).into_iter().collect(),
        output_schema_json: schema.unwrap_or_default(),
        limits: Some(limits(rng)),
        model: Some(ModelSettings { context_window: window(rng), ..Default::default() }),
        compaction: Some(Compaction {
            keep_tokens: pick(rng, [None, Some(0), Some(100), Some(500)]),
            model: (rng.f64() < 0.2).then(|| other_model(rng)),
            ..Default::default()
        }),
        fallback_models: (rng.f64() < 0.3).then(|| other_model(rng)).into_iter().collect(),
        learn_skills: rng.f64() < 0.2,
        memory: (rng.f64() < 0.15).then(|| memory(rng)),
        ..Default::default()
    }
}

pub fn environment() -> Environment {
    let network = Network { mode: NetworkMode::Open.into(), ..Default::default() };
    Environment { network: Some(network), ..Default::default() }
}

pub fn other_model(rng: &mut Rng) -> ModelSettings {
    let name = pick(rng, ["simulated/other", "simulated/third"]).into();
    ModelSettings { name, context_window: window(rng), ..Default::default() }
}

/// What the catalog says, which changes as the session goes on. It is sometimes silent.
pub fn facts(names: BTreeSet<String>, commands: usize) -> BTreeMap<String, ModelFacts> {
    let facts = match commands % 4 {
        0 => ModelFacts::default(),
        step => ModelFacts {
            context_window: Some(16_000 * step as i32),
            prices: Some(Prices { input: step as f64, ..Default::default() }),
            ..Default::default()
        },
    };
    names.into_iter().map(|name| (name, facts)).collect()
}

/// The tools and the system prompt take about 5,000 tokens.
fn window(rng: &mut Rng) -> Option<i32> {
    rng.bool().then(|| rng.i32(6_000..10_000))
}

fn memory(rng: &mut Rng) -> MemorySettings {
    let save = pick(rng, [SavePolicy::Completed, SavePolicy::Always, SavePolicy::Never]);
    MemorySettings { save: save.into(), ..Default::default() }
}

fn mcp_server(rng: &mut Rng) -> McpServer {
    let transports =
        [Transport::Url("http://crm.invalid".into()), Transport::Command("crm".into())];
    McpServer { name: "crm".into(), transport: Some(pick(rng, transports)), ..Default::default() }
}

/// Uses no wildcards or regular expressions, so that the audit can apply it without the machine.
fn policy(rng: &mut Rng) -> Policy {
    let rule = |tool: &str, pattern: &str, action: PolicyAction| PolicyRule {
        tool: tool.into(),
        pattern: pattern.into(),
        action: action.into(),
        ..Default::default()
    };
    let mut rules: Vec<PolicyRule> =
        ["bash", "python", "write", "read", "lookup", "crm__update", "spawn_agent"]
            .into_iter()
            .filter(|_| rng.f64() < 0.2)
            .map(|tool| rule(tool, "", PolicyAction::Ask))
            .collect();
    if rng.f64() < 0.15 {
        rules.extend([rule("", RISKY, PolicyAction::Ask), rule("", FORBIDDEN, PolicyAction::Deny)]);
    }
    Policy { rules, ..Default::default() }
}

fn hook(rng: &mut Rng, index: u32) -> Hook {
    Hook {
        name: format!("hook-{index}"),
        tool: pick(rng, ["", "", "bash", "python"]).into(),
        points: HOOK_POINTS.into_iter().filter(|_| rng.f64() < 0.4).map(Into::into).collect(),
        ..Default::default()
    }
}

fn limits(rng: &mut Rng) -> Limits {
    let millis = |count| std::time::Duration::from_millis(count).try_into().ok();
    Limits {
        max_steps: (rng.f64() < 0.1).then(|| rng.i32(1..4)),
        max_model_retries: (rng.f64() < 0.15).then(|| rng.i32(0..3)),
        max_tool_calls: (rng.f64() < 0.1).then(|| rng.i32(1..5)),
        turn_timeout: (rng.f64() < 0.1).then(|| rng.u64(1_000..20_000)).and_then(millis),
        max_tool_result_characters: (rng.f64() < 0.3).then(|| rng.i32(300..1_000)),
        cell_yield_time: rng.bool().then(|| rng.u64(100..2_000)).and_then(millis),
        ..Default::default()
    }
}
