//! What the black-box tests in `tests/blackbox` are written with.

mod harness;
pub mod model;

pub use harness::*;
