//! Reads the `--config` file, a TOML file of at most 1 MiB. Its top-level keys are flags, and each
//! value is checked by that flag's own parser.

use std::{
    error::Error,
    fs::File,
    io::Read,
    ops::Range,
    path::{Path, PathBuf},
};

use clap::{Arg, ArgAction, Command, builder::PossibleValue};
use serde::de::{DeserializeOwned, IntoDeserializer};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::error::{BadValue, ConfigError, Hint, Problem};

const MAX_BYTES: u64 = 1 << 20;

/// Empty when no file was named.
#[derive(Default)]
pub struct ConfigFile {
    path: PathBuf,
    text: String,
}

impl ConfigFile {
    pub(super) fn read(path: &Path) -> Result<Self, ConfigError> {
        let error =
            |problem| ConfigError { path: path.to_owned(), line: None, problem: Box::new(problem) };
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|cause| error(Problem::Unreadable(cause)))?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(error(Problem::TooLarge));
        }
        let text = String::from_utf8(bytes).map_err(|_| error(Problem::NotUtf8))?;
        if text.contains('\0') {
            return Err(error(Problem::NotUtf8));
        }
        Ok(Self { path: path.to_owned(), text })
    }

    pub fn path(&self) -> Option<&Path> {
        if self.path.as_os_str().is_empty() { None } else { Some(&self.path) }
    }

    /// The table `[name]`, or the default if the file has none.
    pub fn table<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, ConfigError> {
        let Some(table) = self.value(name)? else { return Ok(T::default()) };
        let whole = table.span();
        T::deserialize(table.into_deserializer()).map_err(|error| {
            // serde writes: unknown field `wrong`, expected one of `a`, `b`
            let mut quoted = error.message().split('`').skip(1).step_by(2);
            let hint = match quoted.next() {
                Some(wrong) if error.message().starts_with("unknown") => {
                    Hint::did_you_mean(wrong, quoted)
                }
                _ => None,
            };
            let hint = hint.unwrap_or(Hint::None);
            let problem = Problem::BadTable { message: error.message().into(), hint };
            self.error(error.span().unwrap_or(whole), problem)
        })
    }

    pub(super) fn check_keys(&self, keys: &[String], tables: &[&str]) -> Result<(), ConfigError> {
        let known = || keys.iter().map(String::as_str).chain(tables.iter().copied());
        let mut seen = Vec::new();
        for (key, value) in self.entries()? {
            let name = flag_name(key.get_ref());
            if seen.contains(&name) {
                return Err(self.error(key.span(), Problem::DuplicateKey(name)));
            }
            if !known().any(|known| known == name) {
                let hint = Hint::did_you_mean(&name, known()).unwrap_or(match value.get_ref() {
                    DeValue::Table(_) => Hint::KeysAreTopLevel,
                    _ => Hint::KeysAreFlags,
                });
                let problem = Problem::UnknownKey { key: key.to_string(), hint };
                return Err(self.error(key.span(), problem));
            }
            seen.push(name);
        }
        Ok(())
    }

    /// The file's values for a flag, in command-line form, checked by the flag's own parser.
    pub(super) fn values_for(&self, arg: &Arg) -> Result<Option<Vec<String>>, ConfigError> {
        let Some(name) = super::key(arg) else { return Ok(None) };
        let Some(value) = self.value(&name)? else { return Ok(None) };
        let items = match value.get_ref() {
            DeValue::Array(items) if matches!(arg.get_action(), ArgAction::Append) => &items[..],
            _ => std::slice::from_ref(&value),
        };
        let check = |item: &Spanned<DeValue>| {
            let bad_value =
                |why| self.error(item.span(), Problem::BadValue { key: name.clone(), why });
            let text = match item.get_ref() {
                DeValue::String(text) if text.starts_with("~/") => {
                    return Err(bad_value(BadValue::Tilde));
                }
                DeValue::String(text) => text.to_string(),
                DeValue::Integer(number) => number.to_string(),
                DeValue::Float(number) => number.to_string(),
                DeValue::Boolean(flag) => flag.to_string(),
                other => return Err(bad_value(BadValue::WrongType(other.type_str()))),
            };
            check_value(arg, &text).map_err(bad_value).map(|()| text)
        };
        items.iter().map(check).collect::<Result<_, _>>().map(Some)
    }

    fn entries(&self) -> Result<DeTable<'_>, ConfigError> {
        DeTable::parse(&self.text).map(Spanned::into_inner).map_err(|error| {
            let span = error.span().unwrap_or_default();
            // Text pasted from a web page has spaces and quotes that only look like TOML's.
            let lookalike =
                self.text.get(span.clone()).and_then(|t| t.chars().find(|c| !c.is_ascii()));
            let hint = lookalike.map_or(Hint::None, Hint::Retype);
            self.error(span, Problem::NotToml { message: error.message().into(), hint })
        })
    }

    fn value(&self, name: &str) -> Result<Option<Spanned<DeValue<'_>>>, ConfigError> {
        let mut entries = self.entries()?.into_iter();
        Ok(entries.find(|(key, _)| flag_name(key.get_ref()) == name).map(|(_, value)| value))
    }

    fn error(&self, span: Range<usize>, problem: Problem) -> ConfigError {
        let line = 1 + self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
        ConfigError { path: self.path.clone(), line: Some(line), problem: Box::new(problem) }
    }
}

/// `idle_timeout` and `idle-timeout` are the same key.
fn flag_name(key: &str) -> String {
    key.replace('_', "-")
}

fn check_value(arg: &Arg, text: &str) -> Result<(), BadValue> {
    let alone = Arg::new("value")
        .value_parser(arg.get_value_parser().clone())
        .value_delimiter(arg.get_value_delimiter());
    let Err(error) = Command::new("").arg(alone).try_get_matches_from(["", "--", text]) else {
        return Ok(());
    };
    let choices = arg.get_possible_values();
    if !choices.is_empty() {
        let names = choices.iter().map(PossibleValue::get_name);
        let hint = Hint::did_you_mean(text, names.clone()).unwrap_or(Hint::None);
        return Err(BadValue::NotAChoice { choices: names.map(Into::into).collect(), hint });
    }
    let cause = error.source().map_or_else(|| error.kind().to_string(), ToString::to_string);
    let hint = match (arg.get_default_values(), arg.get_value_names()) {
        ([default], _) => Hint::Default(format!("{default:?}")),
        (_, Some([form])) => Hint::Expected(form.to_string()),
        _ => Hint::None,
    };
    Err(BadValue::Rejected { cause, hint })
}
