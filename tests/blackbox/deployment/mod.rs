//! Tests that each way to deploy Berth completes a task.

mod cluster;
mod compose;
mod engine;
mod install;
mod kubernetes;
mod pod;
mod vault;
