//! The operator's commands, one module each. The commands for clients are in `berth-cli`.

pub mod backup;
mod database;
mod dependencies;
pub mod doctor;
pub mod keys;
pub mod serve;
pub mod tenants;
mod time;
pub mod up;

pub use self::dependencies::DependencyArgs;
