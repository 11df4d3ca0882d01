//! Lists the scenario tests of the core and of each feature.

#[path = "features/compaction/tests.rs"]
mod compaction;
#[path = "core/tests/mod.rs"]
mod core;
#[path = "features/deliveries/tests.rs"]
mod deliveries;
#[path = "features/follow_up/tests.rs"]
mod follow_up;
#[path = "features/goals/tests.rs"]
mod goals;
#[path = "features/guardrails/tests.rs"]
mod guardrails;
#[path = "features/hooks/tests.rs"]
mod hooks;
#[path = "features/mcp/tests.rs"]
mod mcp;
#[path = "features/memory/tests.rs"]
mod memory;
#[path = "features/named_context/tests.rs"]
mod named_context;
#[path = "features/nudges/tests.rs"]
mod nudges;
#[path = "features/outcomes/tests.rs"]
mod outcomes;
#[path = "features/placeholders/tests.rs"]
mod placeholders;
#[path = "features/policy/tests.rs"]
mod policy;
#[path = "features/repeats/tests.rs"]
mod repeats;
#[path = "features/round_robin/tests.rs"]
mod round_robin;
#[path = "features/skills/tests.rs"]
mod skills;
#[path = "features/structured_output/tests.rs"]
mod structured_output;
#[path = "features/subagents/tests.rs"]
mod subagents;
#[path = "features/task_frame/tests.rs"]
mod task_frame;
#[path = "features/web/tests.rs"]
mod web;
