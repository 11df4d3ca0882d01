//! Black-box tests of the built binaries. Each topic is a module, and all are linked into one test
//! program.

#![allow(clippy::unwrap_used, reason = "the tests' helpers may fail as the tests do")]

mod attached;
mod cli;
mod clients;
mod control;
mod deployment;
mod file_tools;
mod files;
mod guest;
mod http;
mod long_work;
mod managed;
mod memory;
mod memory_stores;
mod models;
mod node;
mod one_task;
mod operating;
mod quickstart;
mod readme;
mod released;
mod schedules;
mod secrets;
mod sessions;
mod skills;
mod sources;
mod teams;
mod up;
mod webhooks;
