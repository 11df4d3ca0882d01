//! Ids that a client may choose. A [`ClientId`] has always been validated.

use std::{fmt, ops::Deref};

use crate::invalid::{Invalid, invalid};

pub const MAX_LENGTH: usize = 64;

/// One to 64 ASCII letters, digits, `-` and `_`: safe in a path, a label or a log line.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ClientId(String);

impl ClientId {
    /// Validates a required field. The error names `field`.
    pub fn parse(field: &str, value: &str) -> Result<Self, Invalid> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        let problem = if value.is_empty() {
            "is empty".to_owned()
        } else if let Some(c) = value.chars().find(|c| !allowed(*c)) {
            format!("contains {c:?}")
        } else if value.len() > MAX_LENGTH {
            format!("is {} characters long", value.len())
        } else {
            return Ok(Self(value.to_owned()));
        };
        let rule = format!("use 1 to {MAX_LENGTH} letters, digits, '-' and '_'");
        Err(invalid(field, format!("{problem}; {rule}")))
    }

    /// Checks the value of a field that may be left empty.
    pub fn optional(field: &str, value: &str) -> Result<Option<Self>, Invalid> {
        (!value.is_empty()).then(|| Self::parse(field, value)).transpose()
    }

    /// Generates a unique id. Generated ids sort by creation time.
    pub fn generate() -> Self {
        Self(uuid::Uuid::now_v7().simple().to_string())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Deref for ClientId {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl From<ClientId> for String {
    fn from(id: ClientId) -> Self {
        id.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chosen_and_generated_ids_are_valid() {
        for id in ["a", "Run-7_b", &"x".repeat(64), &ClientId::generate()] {
            assert_eq!(ClientId::parse("id", id).unwrap().as_str(), id);
        }
        assert_eq!(ClientId::optional("id", "").unwrap(), None);
    }

    #[test]
    fn an_error_names_the_field_and_the_problem() {
        let long = "x".repeat(65);
        for (id, problem) in [
            ("", "is empty"),
            ("../etc", "contains '.'"),
            ("a\n", "contains '\\n'"),
            ("é", "contains 'é'"),
            (&long, "is 65 characters long"),
        ] {
            let error = ClientId::parse("session_id", id).unwrap_err();
            assert!(error.to_string().starts_with(&format!("session_id: {problem};")), "{error}");
            assert_eq!(error.field, "session_id");
        }
    }
}
