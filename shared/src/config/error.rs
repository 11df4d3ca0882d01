//! Errors in the `--config` file. Each names the file and, where there is one, the line. None
//! prints a line of the file, which may hold secrets.

use std::{io, path::PathBuf};

use clap::error::ErrorKind;

#[derive(Debug, thiserror::Error)]
#[error("{}{}: {problem}", .path.display(), .line.map(|n| format!(":{n}")).unwrap_or_default())]
pub struct ConfigError {
    pub(super) path: PathBuf,
    pub(super) line: Option<usize>,
    pub(super) problem: Box<Problem>,
}

impl From<ConfigError> for clap::Error {
    fn from(error: ConfigError) -> Self {
        Self::raw(ErrorKind::ValueValidation, format!("{error}\n"))
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error("cannot read this --config file: {0}")]
    Unreadable(io::Error),
    #[error("is over 1 MiB, too large for a --config file")]
    TooLarge,
    #[error("is not UTF-8 text; save it as UTF-8")]
    NotUtf8,
    #[error("not TOML: {message}{hint}")]
    NotToml { message: String, hint: Hint },
    #[error("`{0}` is set twice; keep one")]
    DuplicateKey(String),
    #[error("unknown key `{key}`{hint}")]
    UnknownKey { key: String, hint: Hint },
    #[error("bad value for `{key}`: {why}")]
    BadValue { key: String, why: BadValue },
    /// A table does not deserialize. `message` is serde's.
    #[error("{message}{hint}")]
    BadTable { message: String, hint: Hint },
}

#[derive(Debug, thiserror::Error)]
pub(super) enum BadValue {
    #[error("no shell reads this file, so write `~` out")]
    Tilde,
    #[error("it cannot be a TOML {0}")]
    WrongType(&'static str),
    #[error("the choices are {}{hint}", .choices.join(", "))]
    NotAChoice { choices: Vec<String>, hint: Hint },
    /// The flag's own parser rejected the value.
    #[error("{cause}{hint}")]
    Rejected { cause: String, hint: Hint },
}

/// Advice that is appended to an error message.
#[derive(Debug, thiserror::Error)]
pub(super) enum Hint {
    #[error("")]
    None,
    #[error("; did you mean `{0}`?")]
    DidYouMean(String),
    #[error("; flags' names stand at the top, in no table")]
    KeysAreTopLevel,
    #[error("; the keys are the flags' names, which --help lists")]
    KeysAreFlags,
    #[error("; retype the character U+{:04X}", u32::from(*.0))]
    Retype(char),
    #[error("; the default is {0}")]
    Default(String),
    #[error("; expected {0}")]
    Expected(String),
}

impl Hint {
    pub(super) fn did_you_mean<'a>(
        wrong: &str,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Option<Self> {
        crate::suggest::closest(wrong, known).map(|name| Self::DidYouMean(name.into()))
    }
}
