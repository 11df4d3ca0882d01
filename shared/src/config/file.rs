//! The `--config` file. Every error has its line, and none quotes the file, which may hold secrets.

use std::{
    error::Error,
    fs::File,
    io::Read,
    ops::Range,
    path::{Path, PathBuf},
};

use clap::{Arg, ArgAction, Command, error::ErrorKind};
use serde::de::{DeserializeOwned, IntoDeserializer};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl From<ConfigError> for clap::Error {
    fn from(error: ConfigError) -> Self {
        Self::raw(ErrorKind::ValueValidation, format!("{error}\n"))
    }
}

/// Empty when no file was named.
#[derive(Default)]
pub struct ConfigFile {
    path: PathBuf,
    text: String,
}

impl ConfigFile {
    pub(super) fn read(path: &Path) -> Result<Self, ConfigError> {
        let refuse = |fault: &str| ConfigError(format!("{}: {fault}", path.display()));
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| refuse(&format!("cannot read this --config file: {error}")))?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(refuse("is over 1 MiB, too large for a --config file"));
        }
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| refuse("is not UTF-8 text; save it as UTF-8"))?;
        Ok(Self { path: path.to_owned(), text })
    }

    /// The table `[name]`, or the default if the file has none.
    pub fn table<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T, ConfigError> {
        let Some(table) = self.value(name)? else { return Ok(T::default()) };
        let whole = table.span();
        T::deserialize(table.into_deserializer()).map_err(|error| {
            // serde writes: unknown field `wrong`, expected one of `a`, `b`
            let mut quoted = error.message().split('`').skip(1).step_by(2);
            let hint = match quoted.next() {
                Some(wrong) if error.message().starts_with("unknown") => suggest(wrong, quoted),
                _ => None,
            };
            let fault = format!("{}{}", error.message(), hint.unwrap_or_default());
            self.error(error.span().unwrap_or(whole), fault)
        })
    }

    pub(super) fn check_keys(&self, keys: &[String], tables: &[&str]) -> Result<(), ConfigError> {
        let known = || keys.iter().map(String::as_str).chain(tables.iter().copied());
        let mut seen = Vec::new();
        for (key, value) in self.entries()? {
            let name = flag_name(key.get_ref());
            if seen.contains(&name) {
                return Err(self.error(key.span(), format!("`{name}` is set twice; keep one")));
            }
            if !known().any(|known| known == name) {
                let hint = suggest(&name, known()).unwrap_or_else(|| match value.get_ref() {
                    DeValue::Table(_) => "; flags' names stand at the top, in no table".into(),
                    _ => "; the keys are the flags' names, which --help lists".into(),
                });
                return Err(self.error(key.span(), format!("unknown key `{key}`{hint}")));
            }
            seen.push(name);
        }
        Ok(())
    }

    /// What the file gives for a flag, as it would be typed, checked by the flag's own parser.
    pub(super) fn values_for(&self, arg: &Arg) -> Result<Option<Vec<String>>, ConfigError> {
        let Some(name) = super::key(arg) else { return Ok(None) };
        let Some(value) = self.value(&name)? else { return Ok(None) };
        let items = match value.get_ref() {
            DeValue::Array(items) if matches!(arg.get_action(), ArgAction::Append) => &items[..],
            _ => std::slice::from_ref(&value),
        };
        let check = |item: &Spanned<DeValue>| {
            let refuse =
                |fault| self.error(item.span(), format!("bad value for `{name}`: {fault}"));
            let text = match item.get_ref() {
                DeValue::String(text) if text.starts_with("~/") => {
                    return Err(refuse("no shell reads this file, so write `~` out".into()));
                }
                DeValue::String(text) => text.to_string(),
                DeValue::Integer(number) => number.to_string(),
                DeValue::Float(number) => number.to_string(),
                DeValue::Boolean(truth) => truth.to_string(),
                other => return Err(refuse(format!("it cannot be a TOML {}", other.type_str()))),
            };
            check_value(arg, &text).map_err(refuse).map(|()| text)
        };
        items.iter().map(check).collect::<Result<_, _>>().map(Some)
    }

    fn entries(&self) -> Result<DeTable<'_>, ConfigError> {
        DeTable::parse(&self.text).map(Spanned::into_inner).map_err(|error| {
            let place = error.span().unwrap_or_default();
            // Text pasted from a web page has spaces and quotes that only look like TOML's.
            let lookalike =
                self.text.get(place.clone()).and_then(|t| t.chars().find(|c| !c.is_ascii()));
            let hint = lookalike.map(|c| format!("; retype the character U+{:04X}", u32::from(c)));
            self.error(place, format!("not TOML: {}{}", error.message(), hint.unwrap_or_default()))
        })
    }

    fn value(&self, name: &str) -> Result<Option<Spanned<DeValue<'_>>>, ConfigError> {
        let mut entries = self.entries()?.into_iter();
        Ok(entries.find(|(key, _)| flag_name(key.get_ref()) == name).map(|(_, value)| value))
    }

    fn error(&self, place: Range<usize>, fault: String) -> ConfigError {
        let line = 1 + self.text.bytes().take(place.start).filter(|byte| *byte == b'\n').count();
        ConfigError(format!("{}:{line}: {fault}", self.path.display()))
    }
}

/// `idle_timeout` and `idle-timeout` are the same key.
fn flag_name(key: &str) -> String {
    key.replace('_', "-")
}

fn check_value(arg: &Arg, text: &str) -> Result<(), String> {
    let alone = Arg::new("value")
        .value_parser(arg.get_value_parser().clone())
        .value_delimiter(arg.get_value_delimiter());
    let Err(error) = Command::new("").arg(alone).try_get_matches_from(["", "--", text]) else {
        return Ok(());
    };
    let choices = arg.get_possible_values();
    let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
    if !choices.is_empty() {
        let hint = suggest(text, choices.iter().copied()).unwrap_or_default();
        return Err(format!("the choices are {}{hint}", choices.join(", ")));
    }
    let cause = error.source().map_or_else(|| error.kind().to_string(), ToString::to_string);
    Err(match (arg.get_default_values(), arg.get_value_names()) {
        ([default], _) => format!("{cause}; the default is {default:?}"),
        (_, Some([form])) => format!("{cause}; expected {form}"),
        _ => cause,
    })
}

fn suggest<'a>(wrong: &str, known: impl Iterator<Item = &'a str>) -> Option<String> {
    let wrong = wrong.to_lowercase();
    let scored = known.map(|name| (strsim::jaro_winkler(&wrong, name), name));
    let (score, nearest) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score > 0.8).then(|| format!("; did you mean `{nearest}`?"))
}
