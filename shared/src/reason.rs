//! The error reasons from the sandbox service that the orchestrator branches on. Both sides use
//! these constants, so they cannot drift apart.

pub const BOOT_MISMATCH: &str = "BOOT_MISMATCH";
pub const DRAINING: &str = "DRAINING";
pub const ENGINE_UNAVAILABLE: &str = "ENGINE_UNAVAILABLE";
pub const FILES_LOST: &str = "FILES_LOST";
pub const FILES_UNREADABLE: &str = "FILES_UNREADABLE";
pub const OUTCOME_UNKNOWN: &str = "OUTCOME_UNKNOWN";
pub const SANDBOX_NOT_FOUND: &str = "SANDBOX_NOT_FOUND";
pub const SNAPSHOT_NOT_FOUND: &str = "SNAPSHOT_NOT_FOUND";
pub const SNAPSHOT_STORE_UNAVAILABLE: &str = "SNAPSHOT_STORE_UNAVAILABLE";
pub const STALE_LEASE: &str = "STALE_LEASE";
pub const TERMINAL_GONE: &str = "TERMINAL_GONE";
pub const TOO_MANY_CALLS: &str = "TOO_MANY_CALLS";

/// The remedy for `AT_CAPACITY` when parking another sandbox would free enough capacity.
pub const PARK_ANOTHER: &str = "PARK_ANOTHER";
