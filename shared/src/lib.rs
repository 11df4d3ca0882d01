//! What both Berth services need to be gRPC servers and clients. No business logic.

pub mod auth;
pub mod client;
pub mod config;
pub mod duration;
pub mod egress;
pub mod id;
pub mod invalid;
pub mod oauth;
pub mod page;
mod pem;
pub mod reason;
pub mod repository;
pub mod server;
pub mod shutdown;
pub mod spec;
pub mod status;
pub mod suggest;
pub mod telemetry;
pub mod text;

/// The largest gRPC message that a service accepts. Files travel as streams of smaller ones.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// The header that ties together the log lines of one call, across services.
pub const REQUEST_ID_HEADER: &str = "x-request-id";

/// The header that scopes the ids in a call to the sandbox service.
pub const TENANT_HEADER: &str = "berth-tenant";

pub const USER_AGENT: &str = concat!("berth/", env!("CARGO_PKG_VERSION"));

// HTTP/2 flow control. The connection's window is many streams wide, so that a few stalled
// transfers cannot hold up the other calls that share it.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 256 << 20;

/// Chooses the process's TLS implementation. Must run before any HTTP client is built.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds without CMake")]
pub fn install_crypto_provider() {
    // The only error is that one is installed already.
    let _ = rustls::crypto::ring::default_provider().install_default();
}
