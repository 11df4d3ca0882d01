//! The error for a field of a request that is not acceptable.

use std::fmt::Display;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{field}: {problem}")]
pub struct Invalid {
    /// Its path in the request, such as `agent.hooks[0].url`.
    pub field: String,
    /// What is wrong with it, and what to do.
    pub problem: String,
}

pub fn invalid(field: impl Display, problem: impl Display) -> Invalid {
    Invalid { field: field.to_string(), problem: problem.to_string() }
}

impl From<Invalid> for tonic::Status {
    fn from(Invalid { field, problem }: Invalid) -> Self {
        crate::status::invalid(field, problem)
    }
}
