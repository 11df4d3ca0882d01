//! What an operator sets and sees.

mod collector;
mod configuration;
mod serving;
mod telemetry;
mod transport;
