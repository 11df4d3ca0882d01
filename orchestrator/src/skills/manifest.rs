//! Reads `SKILL.md`: fields between two `---` lines, then instructions.
//!
//! The fields are meant to be YAML, but are typed as prose, and many that are published are not.
//! So each is read by itself and only when it is asked for, and YAML's rules apply only to a value
//! that opens with a quote or as a block.

#[cfg(test)]
mod tests;

use berth_shared::id::{ClientId, MAX_LENGTH};
use saphyr_parser::{Event, Parser};

pub const MAX_BYTES: usize = 512 << 10;
/// Four times what the format allows, which published skills go past.
const MAX_DESCRIPTION_CHARACTERS: usize = 4_096;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct Mistake {
    pub line: usize,
    pub problem: String,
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

fn mistake<T>(line: usize, problem: impl Into<String>) -> Result<T, Mistake> {
    Err(Mistake { line, problem: problem.into() })
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self, Mistake> {
        let text = decode(bytes)?;
        let mut lines = (1..).zip(text.lines());
        let opening = match lines.find(|(_, line)| !line.trim().is_empty()) {
            Some((number, line)) if line.trim() == "---" => number,
            other => {
                return mistake(
                    other.map_or(1, |(number, _)| number),
                    "expected `---`; the file starts with `name:` and `description:` between two such lines",
                );
            }
        };
        let (mut fields, mut margin) = (Vec::<Field>::new(), None);
        loop {
            let Some((number, line)) = lines.next() else {
                return mistake(
                    opening,
                    "this `---` is never closed; put another after the fields",
                );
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
                (None, None) => return mistake(number, "expected a field, such as `name: pdf`"),
            }
        }
        let body = lines.map(|(_, line)| line).skip_while(|line| line.trim().is_empty());
        let instructions = Vec::from_iter(body).join("\n").trim_end().into();
        Ok(Self { fields, opening, instructions })
    }

    /// A title such as `PDF Tools` gives `pdf-tools`. With no name, that of the folder is used.
    pub fn name(&self, folder: Option<&str>) -> Result<String, Mistake> {
        let (line, name) = match (self.word("name")?, folder) {
            (Some(found), _) => found,
            (None, Some(folder)) => (self.opening, folder.into()),
            (None, None) => return self.missing("name", "pdf-forms"),
        };
        if ClientId::parse("name", &name).is_ok() {
            return Ok(name);
        }
        let words = name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
        let id = Vec::from_iter(words).join("-").to_lowercase();
        ClientId::parse("name", &id).map(Into::into).or_else(|_| {
            let rule = format!("use 1 to {MAX_LENGTH} ASCII letters, digits and `-`");
            mistake(line, format!("the skill cannot be named {name:?}; {rule}"))
        })
    }

    /// On one line, since it is shown in a list.
    pub fn description(&self) -> Result<String, Mistake> {
        let Some(field) = self.field("description")? else {
            return self.missing("description", "what it does, and when to use it");
        };
        let text = field.yaml()?.unwrap_or_else(|| field.plain_lines().join(" "));
        let words = text.split(|c: char| c.is_whitespace() || c.is_control());
        let text = Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ");
        match text.chars().count() {
            0 => mistake(field.line, "the description is empty; say when to use the skill"),
            1..=MAX_DESCRIPTION_CHARACTERS => Ok(text),
            count => mistake(
                field.line,
                format!(
                    "the description has {count} characters, and the limit is {MAX_DESCRIPTION_CHARACTERS}"
                ),
            ),
        }
    }

    /// The line and text of a short value, which unlike prose can have a comment after it.
    fn word(&self, key: &str) -> Result<Option<(usize, String)>, Mistake> {
        let Some(field) = self.field(key)? else { return Ok(None) };
        let text = match (field.yaml()?, &field.plain_lines()[..]) {
            (Some(text), _) => text,
            (None, []) => return Ok(None),
            (None, [line]) => line.replace('\t', " ").split(" #").take(1).collect(),
            (None, _) => {
                let problem =
                    format!("`{key}` runs on below this line; start each field in the same column");
                return mistake(field.line, problem);
            }
        };
        Ok(Some((field.line, text.trim().into())))
    }

    fn missing<T>(&self, key: &str, example: &str) -> Result<T, Mistake> {
        mistake(
            self.opening,
            format!("the fields that start here have no {key}; add `{key}: {example}`"),
        )
    }

    fn field(&self, key: &str) -> Result<Option<&Field>, Mistake> {
        let mut found = self.fields.iter().filter(|field| field.key == key);
        match (found.next(), found.next()) {
            (_, Some(second)) => mistake(second.line, format!("`{key}` is set twice; keep one")),
            (first, None) => Ok(first),
        }
    }
}

impl Field {
    fn plain_lines(&self) -> Vec<&str> {
        let lines = self.lines.iter().map(|line| line.trim());
        lines.filter(|line| !line.is_empty() && *line != "#" && !line.starts_with("# ")).collect()
    }

    /// `None` for plain text.
    fn yaml(&self) -> Result<Option<String>, Mistake> {
        if !self.plain_lines().first().is_some_and(|line| line.starts_with(['"', '\'', '|', '>'])) {
            return Ok(None);
        }
        // No value keeps its layout, so the indentation can be made what YAML wants.
        let lines = Vec::from_iter(self.lines.iter().map(|line| line.trim_start()));
        let source = format!("value: {}\n", lines.join("\n         "));
        let mut scalars = Vec::new();
        for event in Parser::new_from_str(&source) {
            match event {
                Ok((Event::Scalar(text, ..), _)) => scalars.push(text.into_owned()),
                Ok(_) => {}
                Err(error) => {
                    let below = error.marker().line().clamp(1, lines.len()) - 1;
                    let problem = format!(
                        "`{0}` is not valid YAML ({1}); write `{0}: >` and put the text, indented, below",
                        self.key,
                        error.info()
                    );
                    return mistake(self.line + below, problem);
                }
            }
        }
        Ok(<[String; 2]>::try_from(scalars).ok().map(|[_, value]| value))
    }
}

/// Text with plain line ends.
fn decode(bytes: &[u8]) -> Result<String, Mistake> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let is_bad = |c: char| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER);
    match text.lines().position(|line| line.contains(is_bad)) {
        Some(index) => mistake(index + 1, "this has a NUL or is not UTF-8; save the file as UTF-8"),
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
