//! Why a guest could not do what it was asked.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use prost::{Enumeration, Message};

use crate::StreamError;

const MAX_TEXT: usize = 8 << 10;

#[derive(Clone, PartialEq, Message)]
pub struct Fault {
    #[prost(enumeration = "Cause", tag = "1")]
    pub cause: i32,
    #[prost(string, tag = "2")]
    pub message: String,
    /// For [`Cause::Invalid`]: the field of the gRPC request that is wrong.
    #[prost(string, tag = "3")]
    pub field: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Enumeration)]
pub enum Cause {
    Internal = 0,
    Invalid = 1,
    NotFound = 2,
    Exists = 3,
    Denied = 4,
    /// The sandbox's current state does not allow this.
    Unready = 5,
    Exhausted = 6,
    /// The execution ran, but its result is no longer kept.
    Expired = 7,
    Cancelled = 8,
    Unsupported = 9,
}

impl Fault {
    pub fn new(cause: Cause, message: impl Display) -> Self {
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(MAX_TEXT));
        Self { cause: cause.into(), message, field: String::new() }
    }

    pub fn invalid(field: &str, message: impl Display) -> Self {
        Self { field: field.to_owned(), ..Self::new(Cause::Invalid, message) }
    }

    /// `subject` is the path or the action that failed.
    pub fn io(subject: impl Display, error: &io::Error) -> Self {
        let cause = match error.kind() {
            ErrorKind::NotFound => Cause::NotFound,
            ErrorKind::AlreadyExists => Cause::Exists,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Cause::Denied,
            ErrorKind::StorageFull
            | ErrorKind::QuotaExceeded
            | ErrorKind::FileTooLarge
            | ErrorKind::OutOfMemory
            | ErrorKind::WouldBlock => Cause::Exhausted,
            _ => Cause::Unready,
        };
        Self::new(cause, format_args!("{subject}: {error}"))
    }
}

impl From<StreamError> for Fault {
    fn from(error: StreamError) -> Self {
        Self::new(Cause::Internal, error)
    }
}
