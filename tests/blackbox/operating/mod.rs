//! Tests what an operator configures and monitors.

mod backup;
pub mod collector;
mod configuration;
pub mod database;
mod full_disk;
mod serving;
mod telemetry;
mod transport;
