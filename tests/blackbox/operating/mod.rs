//! What an operator sets and sees.

mod backup;
pub mod collector;
mod configuration;
pub mod database;
mod full_disk;
mod serving;
mod telemetry;
mod transport;
