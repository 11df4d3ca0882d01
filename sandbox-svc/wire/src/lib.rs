//! The protocol between the sandbox service and a guest, over the container's stdin and stdout.
//!
//! - [`greeting`] starts a connection, wherever in the byte stream the previous one stopped.
//! - [`Connection`] carries many [`Stream`]s at once, each with its own flow control.
//! - [`message`] defines what the streams carry. Only the service opens streams, and the first
//!   message of each is a [`message::Request`].
//!
//! Neither end trusts the other: the connection is closed if the peer breaks a rule or a limit.

mod connection;
mod frame;
pub mod greeting;
pub mod message;
mod stream;

pub use connection::{Broken, Connection};
pub use frame::MAX_PAYLOAD;
pub use stream::{MAX_BULK, Receiver, Sender, Stream, StreamError};

/// The work folder of a sandbox that names none.
pub const DEFAULT_WORKDIR: &str = "/workspace";
/// The home of the default user, and of any user that has none.
pub const DEFAULT_HOME: &str = "/home/user";
/// Where a guest offers its HTTP proxy.
pub const PROXY_ADDRESS: &str = "127.0.0.1:3128";
/// The argument that starts a guest for an environment's setup, where it only offers the proxy.
pub const SET_UP_ARGUMENT: &str = "set-up";

/// The variables that send programs to the guest's proxy.
pub fn proxy_variables() -> impl Iterator<Item = (&'static str, String)> {
    let proxies = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"]
        .map(|name| (name, format!("http://{PROXY_ADDRESS}")));
    // Servers often print their address as 0.0.0.0, and `sandbox` is the container's host name.
    let own_names = "localhost,127.0.0.1,::1,0.0.0.0,sandbox";
    let exceptions = ["NO_PROXY", "no_proxy"].map(|name| (name, own_names.into()));
    proxies.into_iter().chain(exceptions)
}
