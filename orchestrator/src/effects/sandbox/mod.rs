//! The effects on a session's sandbox: its lifecycle, the built-in tools, checkpoints, surveys and
//! file deliveries.

mod checkpoints;
mod client;
mod deliveries;
mod lifecycle;
mod mounts;
mod repository;
mod survey;
mod tools;

pub use self::checkpoints::Checkpoints;
pub use self::client::{FreeCapacity, SandboxClient};
pub use self::deliveries::Deliveries;
pub use self::lifecycle::{Lifecycle, container_spec, wake_request};
pub use self::mounts::Mounts;
pub use self::survey::Surveys;
pub use self::tools::Tools;
