//! Placeholders: what the model and the log have in place of a secret. The model and users know them
//! as "stand-ins".
//!
//! A placeholder is `[masked-secret:LABEL:TAG]`. The label names the vault's secret or the kind of
//! key, and the tag tells one value from another. A call that holds one would run with text that its
//! author did not mean, so it is refused, unless `write` or `edit` can put the value back.

#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::core::calls::OpenCall;
use crate::core::feature::{Sections, Verdict};
use crate::core::notice::notice_ahead;
use crate::core::tools::{SandboxTool, Tool, parse_arguments};
use crate::core::{Boundary, Feature, Ruling, State, Turn, text_of};

pub const TAG_DIGITS: usize = 12;
const EXPLANATION: &str = include_str!("explanation.txt");
const MARK: &str = "masked-secret:";
/// How [`EXPLANATION`] describes one.
const TEMPLATE: &str = "[masked-secret:NAME:TAG]";

/// Looser than what [`format`] makes, so that one that was copied badly is noticed too.
static SHAPE: LazyLock<Regex> = LazyLock::new(|| {
    let name = format!("{MARK}[A-Za-z0-9_-]{{1,64}}");
    Regex::new(&format!(r"\[?{name}:([0-9a-f]{{6,}})\]?|\[{name}(?::[A-Za-z0-9.…*]{{0,12}})?\]"))
        .expect("the pattern is valid")
});

/// One placeholder in a text.
pub struct Placeholder<'a> {
    pub range: Range<usize>,
    pub text: &'a str,
    /// Empty if it was left out.
    pub tag: &'a str,
}

pub fn format(label: &str, tag: &str) -> String {
    format!("[{MARK}{label}:{tag}]")
}

pub fn find(text: &str) -> impl Iterator<Item = Placeholder<'_>> {
    SHAPE.captures_iter(text).filter_map(|parts| {
        let (whole, tag) = (parts.get(0)?, parts.get(1).map_or("", |tag| tag.as_str()));
        let text = whole.as_str();
        (text != TEMPLATE).then(|| Placeholder { range: whole.range(), text, tag })
    })
}

impl Placeholder<'_> {
    /// Whether it has its tag and both brackets, so that it is clear what it means and covers.
    pub fn is_whole(&self) -> bool {
        self.tag.len() == TAG_DIGITS && self.text.starts_with('[') && self.text.ends_with(']')
    }
}

pub(crate) struct Placeholders;

impl Feature for Placeholders {
    fn rule(&self, at: Boundary, state: &State, turn: &Turn) -> Ruling {
        if at == Boundary::BeforeModelCall && !turn.catalog(state).offers_tools() {
            explain_once(state)
        } else {
            Ruling::Pass
        }
    }

    fn system_prompt(&self, state: &State, turn: &Turn, sections: &mut Sections) {
        if turn.catalog(state).offers_tools() {
            sections.main.push(EXPLANATION.into());
        }
    }

    fn gate(&self, state: &State, turn: &Turn, open: &OpenCall, arguments_json: &str) -> Verdict {
        match turn.catalog(state).get(&open.call.name) {
            // In prose for a reader, a placeholder means what it meant to the writer.
            Some(tool) if !tool.takes_masked_arguments && arguments_json.contains(MARK) => {
                judge(tool, arguments_json)
            }
            _ => Verdict::Allow,
        }
    }
}

fn judge(tool: &Tool, arguments_json: &str) -> Verdict {
    let mut arguments = parse_arguments(arguments_json).unwrap_or_default();
    // Their other arguments are checked against the file when the call runs.
    if let Some(SandboxTool::Write | SandboxTool::Edit) = tool.sandbox_tool() {
        arguments.retain(|name, _| name == "file_path");
    }
    let first = |value: &Value| find(&value.to_string()).next().map(|it| it.text.to_owned());
    let path = arguments.get("file_path").or_else(|| arguments.get("path"));
    if tool.sandbox_tool().is_some()
        && let Some(placeholder) = path.and_then(first)
    {
        return Verdict::Refuse(format!(
            "Not run: this path has a secret's value in it, and {placeholder} is only a stand-in for \
             that. Reach the file with bash: in its place put a glob such as *, or the secret's \
             environment variable if it has one."
        ));
    }
    match first(&Value::Object(arguments)) {
        Some(placeholder) => Verdict::Refuse(format!(
            "Not run: {placeholder} is a stand-in for a secret, not its value. Use the secret's \
             environment variable if it has one, or have a command read it from where it is. In \
             the name of a file or folder, a glob such as * can take its place."
        )),
        None => Verdict::Allow,
    }
}

/// The system prompt of an agent with no tools does not explain placeholders, so it is told when it
/// first meets one.
fn explain_once(state: &State) -> Ruling {
    let mut is_due = false;
    for message in state.conversation.messages() {
        let text = text_of(&message.content);
        if text.contains(EXPLANATION.trim()) {
            return Ruling::Pass;
        }
        is_due |= find(&text).next().is_some();
    }
    if is_due {
        Ruling::Emit(vec![notice_ahead("masking", EXPLANATION.trim())])
    } else {
        Ruling::Pass
    }
}
