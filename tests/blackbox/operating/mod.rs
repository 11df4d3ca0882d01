//! What an operator sets and sees.

pub mod collector;
mod configuration;
mod serving;
mod telemetry;
mod transport;
