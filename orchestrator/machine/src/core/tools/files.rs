//! The arguments of the file tools, as types.

use std::ops::RangeInclusive;

use serde::Deserialize;
use serde_json::Value;

use super::SandboxTool;
use super::arguments::{ArgumentError, typed};

const MAX_EDITS: usize = 100;
const MAX_CONTEXT_LINES: u32 = 1000;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FileCall {
    Read(Read),
    Write { file_path: String, content: String },
    Edit(Edit),
    Glob(Glob),
    Grep(Grep),
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "ReadArguments")]
pub struct Read {
    pub file_path: String,
    /// Counted from 1. It ends at `i64::MAX` to read to the end of the file.
    pub lines: RangeInclusive<i64>,
}

#[derive(Deserialize)]
struct ReadArguments {
    file_path: String,
    view_range: Option<[i64; 2]>,
    offset: Option<i64>,
    limit: Option<i64>,
}

impl TryFrom<ReadArguments> for Read {
    type Error = &'static str;

    fn try_from(arguments: ReadArguments) -> Result<Self, Self::Error> {
        let ReadArguments { file_path, view_range, offset, limit } = arguments;
        let counted = match (offset.unwrap_or(1), limit.unwrap_or(0)) {
            (..0, _) | (_, ..0) => {
                return Err("`offset` and `limit` cannot be negative; use tail for a file's end");
            }
            (first, 0) => first.max(1)..=i64::MAX,
            (first, count) => first.max(1)..=first.max(1).saturating_add(count - 1),
        };
        let lines = match view_range {
            None => counted.clone(),
            Some([first, ..=0]) => first.max(1)..=i64::MAX,
            Some([first, last]) if first <= last => first.max(1)..=last,
            Some(_) => return Err("`view_range` ends before it starts; give [first, last]"),
        };
        if lines != counted && counted != (1..=i64::MAX) {
            return Err("give either `view_range`, or `offset` and `limit`");
        }
        Ok(Self { file_path, lines })
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "EditArguments")]
pub struct Edit {
    pub file_path: String,
    /// At least one.
    pub edits: Vec<Replacement>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replacement {
    pub old_string: String,
    pub new_string: String,
    pub replace_all: Option<bool>,
}

#[derive(Deserialize)]
struct EditArguments {
    file_path: String,
    old_string: Option<String>,
    new_string: Option<String>,
    replace_all: Option<bool>,
    edits: Option<Vec<Replacement>>,
}

impl TryFrom<EditArguments> for Edit {
    type Error = String;

    fn try_from(arguments: EditArguments) -> Result<Self, Self::Error> {
        let EditArguments { file_path, old_string, new_string, replace_all, edits } = arguments;
        let mut edits = edits.unwrap_or_default();
        if edits.is_empty() {
            let old_string = old_string.ok_or("missing field `old_string`, or `edits`")?;
            let new_string = new_string.ok_or("missing field `new_string`")?;
            edits.push(Replacement { old_string, new_string, replace_all });
        } else if old_string.iter().chain(&new_string).any(|text| !text.is_empty()) {
            return Err("give either `edits`, or `old_string` and `new_string`".into());
        } else if edits.len() > MAX_EDITS {
            return Err(format!("`edits` may have {MAX_EDITS} entries; split it over more calls"));
        }
        for edit in &mut edits {
            if edit.old_string.is_empty() {
                return Err("`old_string` is empty. To add text, replace a line beside it; to \
                            create a file, use write"
                    .into());
            }
            // The outer one may be pinned, so an entry cannot override it.
            if replace_all.zip(edit.replace_all).is_some_and(|(outer, own)| outer != own) {
                return Err("`replace_all` in `edits` contradicts the one for the whole call; \
                            leave one out"
                    .into());
            }
            edit.replace_all = edit.replace_all.or(replace_all);
        }
        Ok(Self { file_path, edits })
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Glob {
    pub pattern: String,
    pub path: Option<String>,
    pub no_ignore: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Grep {
    pub pattern: String,
    pub path: Option<String>,
    pub glob: Option<String>,
    #[serde(rename = "type")]
    pub file_type: Option<String>,
    pub output_mode: Option<OutputMode>,
    #[serde(rename = "-i")]
    pub ignore_case: Option<bool>,
    #[serde(rename = "-n")]
    pub line_numbers: Option<bool>,
    #[serde(rename = "-B")]
    before: Option<u32>,
    #[serde(rename = "-A")]
    after: Option<u32>,
    #[serde(rename = "-C")]
    around: Option<u32>,
    context: Option<u32>,
    pub head_limit: Option<u32>,
    pub no_ignore: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputMode {
    #[default]
    Content,
    FilesWithMatches,
    Count,
}

impl Grep {
    /// How many lines to show before and after each match. Of several counts, the largest wins.
    pub fn context_lines(&self) -> [u32; 2] {
        [self.before, self.after].map(|side| side.max(self.around).max(self.context).unwrap_or(0))
    }
}

impl FileCall {
    pub(super) fn parse(tool: SandboxTool, arguments: &Value) -> Result<Self, ArgumentError> {
        match typed(tool.name(), arguments)? {
            Self::Grep(grep) if grep.context_lines().iter().any(|n| *n > MAX_CONTEXT_LINES) => {
                Err(ArgumentError::Rule("grep: context may be 1,000 lines; use read for more"))
            }
            call => Ok(call),
        }
    }

    pub(super) fn tool(&self) -> SandboxTool {
        match self {
            Self::Read(_) => SandboxTool::Read,
            Self::Write { .. } => SandboxTool::Write,
            Self::Edit(_) => SandboxTool::Edit,
            Self::Glob(_) => SandboxTool::Glob,
            Self::Grep(_) => SandboxTool::Grep,
        }
    }

    /// The file or folder that the call names.
    pub fn path(&self) -> Option<&str> {
        match self {
            Self::Read(Read { file_path, .. })
            | Self::Write { file_path, .. }
            | Self::Edit(Edit { file_path, .. }) => Some(file_path),
            Self::Glob(Glob { path, .. }) | Self::Grep(Grep { path, .. }) => path.as_deref(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(tool: SandboxTool, mut arguments: Value) -> Result<FileCall, String> {
        arguments[if tool == SandboxTool::Grep { "pattern" } else { "file_path" }] = json!("f");
        FileCall::parse(tool, &arguments).map_err(|error| error.to_string())
    }

    #[test]
    fn a_range_of_lines_can_be_given_in_two_ways() {
        for (arguments, lines) in [
            (json!({}), 1..=i64::MAX),
            (json!({ "offset": 0, "limit": 2 }), 1..=2),
            (json!({ "offset": 3, "limit": 2, "view_range": [3, 4] }), 3..=4),
            (json!({ "offset": 3, "limit": i64::MAX }), 3..=i64::MAX),
            (json!({ "view_range": [5, -1], "offset": null }), 5..=i64::MAX),
        ] {
            let expected = FileCall::Read(Read { file_path: "f".into(), lines });
            assert_eq!(parse(SandboxTool::Read, arguments), Ok(expected));
        }
    }

    #[test]
    fn arguments_that_cannot_all_be_obeyed_are_refused() {
        use SandboxTool::{Edit, Grep, Read};
        let one = json!({ "old_string": "a", "new_string": "b", "replace_all": true });
        let elsewhere = json!({ "old_string": "a", "new_string": "b", "file_path": "g" });
        for (tool, arguments, words) in [
            (Read, json!({ "offset": 2, "view_range": [3, 4] }), "either `view_range`"),
            (Read, json!({ "offset": -5 }), "negative"),
            (Read, json!({ "view_range": [4, 3] }), "ends before"),
            (Edit, json!({ "edits": [] }), "`old_string`, or `edits`"),
            (Edit, json!({ "old_string": "a" }), "`new_string`"),
            (Edit, json!({ "old_string": "", "new_string": "b" }), "use write"),
            (Edit, json!({ "edits": [one], "new_string": "c" }), "either `edits`"),
            (Edit, json!({ "edits": [one], "replace_all": false }), "contradicts"),
            (Edit, json!({ "edits": [elsewhere] }), "unknown field `file_path`"),
            (Edit, json!({ "edits": vec![&one; 101] }), "100 entries"),
            (Grep, json!({ "-A": 1001 }), "1,000 lines"),
            (Grep, json!({ "output_mode": "lines" }), "files_with_matches"),
        ] {
            let error = parse(tool, arguments).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
        assert!(parse(Edit, json!({ "edits": vec![&one; 100] })).is_ok());
        assert!(parse(Grep, json!({ "-A": 1000 })).is_ok());
    }
}
