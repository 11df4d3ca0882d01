//! The protocols that clients speak.
//!
//! An edge translates a request into a call to [`crate::service`], and the result or error back. It
//! holds no rule, and has no access to the store or the runtime.

pub mod connect;
pub mod grpc;
pub mod managed;
