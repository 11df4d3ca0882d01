//! The `limited` network mode. The container has no interface: the guest offers an HTTP proxy on
//! its loopback and passes each connection here, where the host list and the address guard apply.

mod addresses;
mod proxy;

pub use addresses::AddressGuard;
pub use proxy::Proxy;
