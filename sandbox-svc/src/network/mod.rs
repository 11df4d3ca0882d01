//! The `limited` network mode. The container has no interface: the guest offers an HTTP proxy on
//! its loopback and passes each connection here, where the host list and the address guard apply.

mod proxy;

pub use berth_shared::egress::AddressGuard;
pub use proxy::Proxy;
