//! Parses `SKILL.md`: front matter between two `---` lines, then instructions.
//!
//! The front matter is meant to be YAML, but authors type it as prose, and in many published skills
//! it is not valid. So each field is parsed separately and only when it is needed, and a value goes
//! to the YAML parser only if it starts with a quote or a block indicator.

#[cfg(test)]
mod tests;

use berth_shared::id::{ClientId, MAX_LENGTH};
use saphyr_parser::{Event, Parser};

pub const MAX_BYTES: usize = 512 << 10;
/// Four times the format's own limit, which published skills exceed.
const MAX_DESCRIPTION_CHARACTERS: usize = 4_096;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct ManifestError {
    pub line: usize,
    pub problem: Problem,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Problem {
    #[error("this has a NUL or is not UTF-8; save the file as UTF-8")]
    NotText,
    #[error(
        "expected `---`; the file starts with `name:` and `description:` between two such lines"
    )]
    NoFrontMatter,
    #[error("this `---` is never closed; put another after the fields")]
    Unclosed,
    #[error("expected a field, such as `name: pdf`")]
    NotAField,
    #[error("the fields that start here have no {key}; add `{key}: {example}`")]
    Missing { key: &'static str, example: &'static str },
    #[error("`{0}` is set twice; keep one")]
    Duplicate(&'static str),
    #[error("`{0}` runs on below this line; start each field in the same column")]
    Multiline(&'static str),
    #[error(
        "`{key}` is not valid YAML ({cause}); write `{key}: >` and put the text, indented, below"
    )]
    InvalidYaml { key: String, cause: String },
    #[error("the skill cannot be named {0:?}; use 1 to {MAX_LENGTH} ASCII letters, digits and `-`")]
    InvalidName(String),
    #[error("the description is empty; say when to use the skill")]
    EmptyDescription,
    #[error("the description has {0} characters, and the limit is {MAX_DESCRIPTION_CHARACTERS}")]
    LongDescription(usize),
}

pub struct Manifest {
    fields: Vec<Field>,
    /// The line of the first `---`.
    opening: usize,
    pub instructions: String,
}

struct Field {
    key: String,
    line: usize,
    /// What follows the colon, and each line up to the next field.
    lines: Vec<String>,
}

fn error_at<T>(line: usize, problem: Problem) -> Result<T, ManifestError> {
    Err(ManifestError { line, problem })
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self, ManifestError> {
        let text = decode(bytes)?;
        let mut lines = (1..).zip(text.lines());
        let opening = match lines.find(|(_, line)| !line.trim().is_empty()) {
            Some((number, line)) if line.trim() == "---" => number,
            other => {
                return error_at(other.map_or(1, |(number, _)| number), Problem::NoFrontMatter);
            }
        };
        let (mut fields, mut margin) = (Vec::<Field>::new(), None);
        loop {
            let Some((number, line)) = lines.next() else {
                return error_at(opening, Problem::Unclosed);
            };
            let is_filler = line.trim().is_empty() || line.trim_start().starts_with('#');
            if margin.is_none() && is_filler {
                continue;
            }
            let margin = *margin.get_or_insert(&line[..line.len() - line.trim_start().len()]);
            let line = line.strip_prefix(margin).unwrap_or(line).trim_end();
            if line == "---" || line == "..." {
                break;
            }
            match (key_and_value(line), fields.last_mut()) {
                (Some((key, value)), _) => {
                    fields.push(Field { key, line: number, lines: vec![value.into()] })
                }
                (None, Some(field)) if line.starts_with('#') => field.lines.push(String::new()),
                (None, Some(field)) => field.lines.push(line.into()),
                (None, None) => return error_at(number, Problem::NotAField),
            }
        }
        let body = lines.map(|(_, line)| line).skip_while(|line| line.trim().is_empty());
        let instructions = Vec::from_iter(body).join("\n").trim_end().into();
        Ok(Self { fields, opening, instructions })
    }

    /// The skill's id. A title such as `PDF Tools` becomes `pdf-tools`. With no `name` field, the
    /// folder's name is used.
    pub fn name(&self, folder: Option<&str>) -> Result<String, ManifestError> {
        let (line, name) = match (self.short_value("name")?, folder) {
            (Some(found), _) => found,
            (None, Some(folder)) => (self.opening, folder.into()),
            (None, None) => return self.missing("name", "pdf-forms"),
        };
        if ClientId::parse("name", &name).is_ok() {
            return Ok(name);
        }
        let words = name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        let id = Vec::from_iter(words).join("-").to_lowercase();
        match ClientId::parse("name", &id) {
            Ok(id) => Ok(id.into()),
            Err(_) => error_at(line, Problem::InvalidName(name)),
        }
    }

    /// The description, joined into one line since it is shown in a list.
    pub fn description(&self) -> Result<String, ManifestError> {
        let Some(field) = self.field("description")? else {
            return self.missing("description", "what it does, and when to use it");
        };
        let text = field.yaml()?.unwrap_or_else(|| field.plain_lines().join(" "));
        let words = text.split(|c: char| c.is_whitespace() || c.is_control());
        let text = Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ");
        match text.chars().count() {
            0 => error_at(field.line, Problem::EmptyDescription),
            1..=MAX_DESCRIPTION_CHARACTERS => Ok(text),
            count => error_at(field.line, Problem::LongDescription(count)),
        }
    }

    /// The line number and text of a one-line value, which unlike prose may have a trailing
    /// comment.
    fn short_value(&self, key: &'static str) -> Result<Option<(usize, String)>, ManifestError> {
        let Some(field) = self.field(key)? else { return Ok(None) };
        let text = match (field.yaml()?, &field.plain_lines()[..]) {
            (Some(text), _) => text,
            (None, []) => return Ok(None),
            (None, [line]) => line.replace('\t', " ").split(" #").take(1).collect(),
            (None, _) => return error_at(field.line, Problem::Multiline(key)),
        };
        Ok(Some((field.line, text.trim().into())))
    }

    fn missing<T>(&self, key: &'static str, example: &'static str) -> Result<T, ManifestError> {
        error_at(self.opening, Problem::Missing { key, example })
    }

    fn field(&self, key: &'static str) -> Result<Option<&Field>, ManifestError> {
        let mut found = self.fields.iter().filter(|field| field.key == key);
        match (found.next(), found.next()) {
            (_, Some(second)) => error_at(second.line, Problem::Duplicate(key)),
            (first, None) => Ok(first),
        }
    }
}

impl Field {
    fn plain_lines(&self) -> Vec<&str> {
        let lines = self.lines.iter().map(|line| line.trim());
        lines.filter(|line| !line.is_empty() && *line != "#" && !line.starts_with("# ")).collect()
    }

    /// The value as a YAML string, or `None` if it should be read as plain text.
    fn yaml(&self) -> Result<Option<String>, ManifestError> {
        if !self.plain_lines().first().is_some_and(|line| line.starts_with(['"', '\'', '|', '>'])) {
            return Ok(None);
        }
        // Layout is never kept, so the lines can be re-indented as YAML requires.
        let lines = Vec::from_iter(self.lines.iter().map(|line| line.trim_start()));
        let source = format!("value: {}\n", lines.join("\n         "));
        let mut scalars = Vec::new();
        for event in Parser::new_from_str(&source) {
            match event {
                Ok((Event::Scalar(text, ..), _)) => scalars.push(text.into_owned()),
                Ok(_) => {}
                Err(error) => {
                    let offset = error.marker().line().clamp(1, lines.len()) - 1;
                    let cause = error.info().into();
                    let problem = Problem::InvalidYaml { key: self.key.clone(), cause };
                    return error_at(self.line + offset, problem);
                }
            }
        }
        // Any other count means valid YAML that is not a string: prose such as `"Fast": it says so`.
        Ok(<[String; 2]>::try_from(scalars).ok().map(|[_, value]| value))
    }
}

/// Decodes the file, and normalises its line endings to `\n`.
fn decode(bytes: &[u8]) -> Result<String, ManifestError> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let is_bad = |c: char| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER);
    match text.lines().position(|line| line.contains(is_bad)) {
        Some(index) => error_at(index + 1, Problem::NotText),
        None => Ok(text),
    }
}

fn key_and_value(line: &str) -> Option<(String, &str)> {
    let (key, value) = line.split_once(':')?;
    let key = key.trim_end().trim_matches(['"', '\'']).to_lowercase();
    let is_key = !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
    // `https://…` at the start of a wrapped line is not a field.
    (is_key && !value.starts_with("//")).then_some((key, value))
}
