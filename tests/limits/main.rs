//! Tests each limit in `docs/reference/limits.md`, at its value and one past it.

#![allow(clippy::unwrap_used, reason = "the tests' helpers may fail as the tests do")]

mod attached;
mod cli;
mod client;
mod credentials;
mod definitions;
mod files;
mod grants;
mod http;
mod mcp;
mod memory;
mod memory_stores;
mod models;
mod rows;
mod sandboxes;
mod schedules;
mod secrets;
mod servers;
mod sessions;
mod skills;
mod stack;
mod tally;
mod web;
mod webhooks;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const DAY: usize = 86_400;
