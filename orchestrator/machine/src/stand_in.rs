//! Stand-ins: what the model and the log have in place of a secret.
//!
//! A stand-in is `[masked-secret:LABEL:TAG]`. The label names the vault's secret or the kind of
//! key, and the tag tells one value from another. A call that holds one would run with text that
//! its author did not mean, so it is refused, unless `write` or `edit` can put the value back.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::calls::OpenCall;
use crate::context::layers;
use crate::seams::{Ruling, Verdict, notice_ahead};
use crate::tools::{Builtin, Source, parse_arguments};
use crate::turn::Turn;
use crate::{State, text_of};

pub const TAG_DIGITS: usize = 12;
pub(crate) const EXPLANATION: &str = include_str!("context/masking.txt");
const MARK: &str = "masked-secret:";
/// How [`EXPLANATION`] describes one.
const TEMPLATE: &str = "[masked-secret:NAME:TAG]";

/// Looser than what [`format`] makes, so that one that was copied badly is noticed too.
static SHAPE: LazyLock<Regex> = LazyLock::new(|| {
    let name = format!("{MARK}[A-Za-z0-9_-]{{1,64}}");
    Regex::new(&format!(r"\[?{name}:([0-9a-f]{{6,}})\]?|\[{name}(?::[A-Za-z0-9.…*]{{0,12}})?\]"))
        .expect("the pattern is valid")
});

/// One stand-in in a text.
pub struct StandIn<'a> {
    pub range: Range<usize>,
    pub text: &'a str,
    /// Empty if it was left out.
    pub tag: &'a str,
}

pub fn format(label: &str, tag: &str) -> String {
    format!("[{MARK}{label}:{tag}]")
}

pub fn find(text: &str) -> impl Iterator<Item = StandIn<'_>> {
    SHAPE.captures_iter(text).filter_map(|parts| {
        let (whole, tag) = (parts.get(0)?, parts.get(1).map_or("", |tag| tag.as_str()));
        let text = whole.as_str();
        (text != TEMPLATE).then(|| StandIn { range: whole.range(), text, tag })
    })
}

impl StandIn<'_> {
    /// Whether it has its tag and both brackets, so that it is clear what it means and covers.
    pub fn is_whole(&self) -> bool {
        self.tag.len() == TAG_DIGITS && self.text.starts_with('[') && self.text.ends_with(']')
    }
}

pub(crate) fn gate(_: &State, turn: &Turn, open: &OpenCall, arguments_json: &str) -> Verdict {
    if !arguments_json.contains(MARK) {
        return Verdict::Allow;
    }
    let mut arguments = parse_arguments(arguments_json).unwrap_or_default();
    let source = turn.catalog.get(&open.call.name).map(|tool| &tool.source);
    match source {
        // These take words for a reader, in which a stand-in means what it did for the writer.
        Some(Source::Session(_)) => return Verdict::Allow,
        Some(Source::Client) if open.call.name == Builtin::AskUser.name() => return Verdict::Allow,
        // The rest is checked against the file when the call runs.
        Some(Source::Sandbox(Builtin::Write | Builtin::Edit)) => {
            arguments.retain(|name, _| name == "file_path")
        }
        _ => {}
    }
    let first = |value: &Value| find(&value.to_string()).next().map(|it| it.text.to_owned());
    let path = arguments.get("file_path").or_else(|| arguments.get("path"));
    if matches!(source, Some(Source::Sandbox(_)))
        && let Some(stand_in) = path.and_then(first)
    {
        return Verdict::Refuse(format!(
            "Not run: this path has a secret's value in it, and {stand_in} is only a stand-in for \
             that. Reach the file with bash: in its place put a glob such as *, or the secret's \
             environment variable if it has one."
        ));
    }
    match first(&Value::Object(arguments)) {
        Some(stand_in) => Verdict::Refuse(format!(
            "Not run: {stand_in} is a stand-in for a secret, not its value. Use the secret's \
             environment variable if it has one, or have a command read it from where it is. In \
             the name of a file or folder, a glob such as * can take its place."
        )),
        None => Verdict::Allow,
    }
}

/// An agent with no tools has nothing on stand-ins in its prompt, and is told when it meets one.
pub(crate) fn tell(state: &State, turn: &Turn) -> Ruling {
    if layers::has_tools(turn) {
        return Ruling::Pass;
    }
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
