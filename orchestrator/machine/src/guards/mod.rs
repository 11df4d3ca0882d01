//! Rules that keep a turn on track.

pub mod follow_up;
pub mod guardrails;
pub mod inbound;
pub mod nudges;
pub mod repeats;
