//! What can be wrong in a file given to `berth apply`. Every error has a line number, and an error
//! in a field also has the field's path.

use super::yaml::{MAX_DEPTH, MAX_EXPANDED_BYTES};

#[derive(Debug)]
pub struct FileError {
    pub line: usize,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    /// Holds the parser's message.
    #[error(
        "not YAML: {0}; indent with spaces, and quote text that has `: ` in it or starts with \
         punctuation"
    )]
    Syntax(String),
    #[error("nested deeper than the limit of {MAX_DEPTH} levels")]
    TooDeep,
    #[error("the file expands past the limit of {} MiB", MAX_EXPANDED_BYTES >> 20)]
    TooLarge,
    #[error("this alias is inside its anchor")]
    RecursiveAlias,
    #[error("the tag !{0} means nothing here; quote it as text")]
    UnknownTag(String),
    #[error("a key must be text; quote anything that has {{{{ }}}} in it")]
    KeyNotText,
    #[error("`{0}` is set twice; keep one, or put --- between two definitions")]
    DuplicateKey(String),
    #[error("`<<` takes a mapping or a list of them")]
    BadMerge,
    #[error("a definition needs `agent_id: NAME` or `environment_id: NAME` or `pack_id: NAME`")]
    NoId,
    #[error("{path}: {problem}")]
    Field { path: String, problem: FieldProblem },
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum FieldProblem {
    #[error("unknown field; {0}")]
    UnknownField(Hint),
    #[error("is set twice; keep one")]
    Duplicate,
    /// Another field of the same `oneof` is set.
    #[error("cannot be set beside `{0}`; keep one")]
    Conflict(String),
    #[error("expected a mapping with some of: {}", .fields.join(", "))]
    NotAMessage { fields: Vec<String> },
    #[error("expected a mapping, as in NAME: value")]
    NotAMap,
    #[error("expected a list, as in [one, two]")]
    NotAList,
    #[error("expected one value; quote text that starts with [ or {{ or has `: `")]
    NotAScalar,
    #[error("has no value; write \"\" for empty text")]
    NoValue,
    #[error("expected {expected}, not `{found}`")]
    BadScalar { expected: &'static str, found: String },
    #[error("`{found}` is unknown; {hint}")]
    UnknownChoice { found: String, hint: Hint },
    #[error("cannot be set from a file")]
    UnsupportedType,
}

impl FieldProblem {
    pub fn at(self, line: usize, path: &str) -> FileError {
        FileError { line, problem: Problem::Field { path: path.into(), problem: self } }
    }
}

/// What to write in place of an unknown name.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Hint {
    #[error("it belongs under `{0}`")]
    BelongsUnder(String),
    #[error("did you mean `{0}`?")]
    DidYouMean(String),
    #[error("the choices are {}", .0.join(", "))]
    Choices(Vec<String>),
}

impl Hint {
    /// Suggests the closest of the known names, or lists them all if none is close.
    pub fn for_name(wrong: &str, known: Vec<String>) -> Self {
        let wrong = crate::view::one_line(wrong, 60);
        match berth_shared::suggest::closest(&wrong, known.iter().map(String::as_str)) {
            Some(name) => Self::DidYouMean(name.into()),
            None => Self::Choices(known),
        }
    }
}
