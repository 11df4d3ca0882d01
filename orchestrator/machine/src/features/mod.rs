//! The features of a session, one folder each.
//!
//! A folder holds the feature's private state, tools, prompt text, effects and tests. It implements
//! the core's `Feature` trait and is listed in `session.rs`. Any feature may read the session's
//! configuration and events, but only three import another: `skills` uses `file_delivery`,
//! `subagents` uses `policy`, and `repair` uses `compaction`.

pub mod compaction;
pub mod date;
pub mod file_delivery;
pub mod follow_up;
pub mod goals;
pub mod guardrails;
pub mod hooks;
pub mod job_upkeep;
pub mod loop_detection;
pub mod mcp;
pub mod memory;
pub mod memory_stores;
pub mod named_context;
pub mod nudges;
pub mod outcomes;
pub mod placeholders;
pub mod policy;
pub mod repair;
pub mod resources;
pub mod round_robin;
pub mod session_budget;
pub mod skills;
pub mod structured_output;
pub mod subagents;
pub mod surroundings;
pub mod task_frame;
pub mod todo_list;
pub mod turn_status;
pub mod web;
