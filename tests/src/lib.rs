//! The harness and the scripted model that the black-box tests in `tests/blackbox` use.

mod harness;
pub mod model;

pub use harness::*;
