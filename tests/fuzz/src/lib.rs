//! Lightweight replacements for the fuzzed files' imports from crates that are slow to build.
//!
//! A target compiles the product's own files by `#[path]`, and gives this crate the names
//! `berth_api`, `berth_shared` and `reqwest`.

extern crate self as berth_api;
extern crate self as tonic;

pub use http::header;
pub use shared::{egress, id, invalid, spec};
pub use url::Url;

#[allow(clippy::all, reason = "prost writes it")]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/berth.v1.rs"));
}

#[allow(clippy::all, reason = "prost writes it")]
pub mod sandbox {
    pub mod v1 {
        include!(concat!(env!("OUT_DIR"), "/berth.sandbox.v1.rs"));
    }
}

#[path = "../../../shared/src"]
mod shared {
    pub mod egress;
    pub mod id;
    pub mod invalid;
    pub mod spec {
        pub mod hosts;
    }
}

/// Replaces `tonic::Status`.
pub struct Status;

mod status {
    pub fn invalid(_field: String, _description: String) -> crate::Status {
        crate::Status
    }
}

/// Replaces `reqwest::Error`.
#[derive(Debug, thiserror::Error)]
#[error("no transport")]
pub struct Error;

impl Error {
    pub fn without_url(self) -> Self {
        self
    }

    pub fn is_connect(&self) -> bool {
        false
    }

    pub fn is_timeout(&self) -> bool {
        false
    }
}
